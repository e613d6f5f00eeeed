"""Run as a script, since Triton's interpreter must be chosen before its language is imported."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from despina_backends.llm.block_pool import NO_PAGE, blocks_for
from despina_backends.llm.runners.base import MultimodalChunk
from despina_backends.llm.runners.device import kernels
from despina_backends.llm.runners.device.attention import plain_attention
from despina_backends.llm.runners.device.packing import PackedBatch
from despina_backends.llm.runners.device_pages import DevicePages, KVLayer, PageLayout

DECODE, PREFILL = [(600, 1), (0, 1), (31, 6)], [(70, 1), (45, 67)]
"""Each chunk's start and length."""
CASES = {
    "decode": {"spans": DECODE},
    "prefill": {"spans": PREFILL},
    "window": {"spans": DECODE, "window": 21},
    "windowed prefill": {"spans": PREFILL, "window": 9, "has_sinks": True},
    "cap and sinks": {"spans": DECODE, "cap": 2.0, "has_sinks": True},
    "image": {"spans": PREFILL, "window": 30, "image": (5, 40)},
    "odd sizes": {"spans": DECODE[1:], "heads": 6, "sizes": (24, 10)},
    "a group in parts": {"spans": PREFILL, "heads": 7, "kv_heads": 1},
    "half": {"spans": DECODE, "dtype": torch.float16},
}
MODELS = {
    "qwen3": {"heads": 32, "kv_heads": 8, "sizes": (128, 128)},
    "gpt_oss": {"heads": 64, "kv_heads": 8, "sizes": (64, 64), "window": 128, "has_sinks": True},
    "gemma2": {"heads": 16, "kv_heads": 8, "sizes": (256, 256), "cap": 50.0},
    "gemma4": {"heads": 16, "kv_heads": 2, "sizes": (512, 512)},
    "deepseek": {"heads": 16, "kv_heads": 16, "sizes": (192, 128)},
}


def arguments(spans, heads=4, kv_heads=2, sizes=(32, 32), window=0, cap=0.0, has_sinks=False, image=None, dtype=None):
    """Pages are shuffled, and all that attention must not read is NaN."""
    torch.manual_seed(0)
    dtype = dtype or torch.float32
    layout = PageLayout([KVLayer(kv_heads, *sizes, window)] * 2, dtype)
    pages = DevicePages(layout, 80 * layout.page_bytes, 3, 1200, torch.device("cpu"))
    (store,), layer, order, chunks = pages.stores, pages.layers[1], iter(torch.randperm(80).tolist()), []
    for page in range(80):
        store.place(page, 0, 0)
    for part in (layer.keys, layer.values):
        part.fill_(torch.nan)
    for slot, (start, count) in enumerate(spans):
        first = max(0, start + 1 - window) if window else 0
        table = [next(order) if block >= first // 16 else NO_PAGE for block in range(blocks_for(start + count))]
        for part in (layer.keys, layer.values):
            for at in range(first, start):
                part[store.frames[table[at // 16]], :, at % 16].normal_()
        runs = ((image[0], np.zeros((image[1], 1))),) if image and count > 1 else ()
        chunks.append(MultimodalChunk(slot, start, [0] * count, 1, pages=[table], embeddings=runs))
    num_tokens = 2 + sum(count for _, count in spans)
    step = torch.from_numpy(PackedBatch(chunks, pages.load_tables(chunks), num_tokens).rows)
    shapes = (heads, sizes[0]), (kv_heads, sizes[0]), (kv_heads, sizes[1])
    new = [torch.randn(num_tokens, *shape).to(dtype) for shape in shapes]
    for each in new:
        each[-1] = each[-2]  # Padding is one token, repeated.
    sinks = torch.randn(heads).to(dtype) + 3 if has_sinks else None
    by_head = new[0].transpose(0, 1).contiguous(), new[1].transpose(0, 1), new[2].transpose(0, 1)
    return *by_head, layer.keys, layer.values, layer.table, step, sinks, 0.3, cap, window, bool(image)


def interpret():
    """Each case's largest error."""
    errors = {}
    for name, case in CASES.items():
        ours, theirs = arguments(**case), arguments(**case)
        errors[name] = float((kernels.paged_attention(*ours) - plain_attention(*theirs)).abs().max())
        for found, expected in zip(ours[3:5], theirs[3:5], strict=True):
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    return errors


def compile_for(capability, dtype, names):
    """Each model's most shared memory. The launches go as far as a binary for that GPU, and stop there."""
    target = GPUTarget("cuda", int(capability), 32)
    stated = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**stated))
    run, shared = triton.JITFunction.run, {}

    def build(*arguments, **settings):
        binary = run(*arguments, **settings | {"warmup": True})
        assert binary.asm["cubin"]
        shared[name] = max(shared.get(name, 0), binary.metadata.shared)

    triton.JITFunction.run = build
    for name in names:
        for spans in (DECODE[1:], PREFILL):
            kernels.paged_attention(*arguments(spans, dtype=getattr(torch, dtype), **MODELS[name]))
    return shared


if __name__ == "__main__":
    print(json.dumps(compile_for(*sys.argv[1:3], sys.argv[3:]) if sys.argv[1:] else interpret()))
