"""How near a model's passes come to the machine's limits: bandwidth for decode, and 8-bit arithmetic for prefill.

python benchmarks/limits.py [MODEL] [--precision int8]

Each pass takes turns with a loop that only reads as many bytes, or only multiplies as many. A prefill's count has its
attention, which runs in float32 at a quarter of that rate at best. AMX's limit is not measured. Of a mixture of
experts, only single tokens are timed, since more read an unknown number of experts.
"""

import argparse
import ctypes
import mmap
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.core.machine import usable_cores
from despina_backends.llm.block_pool import PageStore, blocks_for
from despina_backends.llm.loading import load_runner
from despina_backends.llm.models.families import expert_share
from despina_backends.llm.models.graph import find_graph
from despina_backends.llm.models.tables import DecoderTables
from despina_backends.llm.options import STEP_TOKENS, EngineOptions
from despina_backends.llm.runners.base import run_alone
from despina_backends.llm.runners.pages import reserve
from despina_backends.runtime import kernels
from despina_backends.runtime.spec import GRAPH_FILE

DEPTH, ROUNDS = 3000, 9
MEMORY_BYTES = 1 << 30


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


class Limits:
    """Each method gives a rate for all cores."""

    def __init__(self) -> None:
        with tempfile.NamedTemporaryFile() as file:
            flags = ["-O2", "-march=native", "-shared", "-fPIC", f"-I{Path(kernels.__file__).parent}"]
            subprocess.run(["gcc", *flags, Path(__file__).with_suffix(".c"), "-o", file.name], check=True)
            self._library = ctypes.CDLL(file.name)
        self._pool = ThreadPoolExecutor(usable_cores())
        memory = np.frombuffer(reserve(MEMORY_BYTES, mmap.MADV_HUGEPAGE), np.uint8)
        memory.fill(1)
        self._parts = np.array_split(memory, usable_cores())

    def bytes_read(self) -> float:
        def read(part: np.ndarray) -> None:
            self._library.read_memory(part.ctypes, ctypes.c_long(len(part) // 256 * 256))

        return MEMORY_BYTES / seconds(lambda: list(self._pool.map(read, self._parts)))

    def multiplications(self) -> float:
        counts = [ctypes.c_long(10**11)] * usable_cores()
        return 10**11 * len(counts) / seconds(lambda: list(self._pool.map(self._library.multiply_bytes, counts)))


def bytes_per_token(folder: Path, used_share: float) -> float:
    """Of the weights. Tables of which a token reads a few rows are left out."""
    graph = onnx.load(folder / GRAPH_FILE, load_external_data=False).graph
    sizes = {each.name: ExternalDataInfo(each).length or 0 for each in graph.initializer}
    return sum(
        sizes.get(name, 0) * (used_share if node.op_type.startswith("Experts") else node.op_type != "Gather")
        for node in graph.node
        for name in node.input
    )


def cached_bytes(store: PageStore, depth: int) -> int:
    return store.page_bytes * (1 if store.is_recurrent else blocks_for(min(depth, store.window or depth)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--precision", default="int8")
    asked = parser.parse_args()
    checkpoint, limits = find_checkpoint(asked.model), Limits()
    runner = load_runner(checkpoint, EngineOptions(checkpoint="", precision=asked.precision))
    folder = find_graph(checkpoint, asked.precision).folder
    shape, used_share = DecoderTables(folder).shape, expert_share(checkpoint.read("config.json"))
    weight_bytes = bytes_per_token(folder, used_share)
    projections = [each for matmul in shape.matmuls for each in matmul]
    per_token = sum(each.inputs * each.outputs for each in projections)
    per_key = 2 * sum(each.outputs for each in projections if each.name.endswith("q_proj"))
    for store in runner.stores:
        # Untouched memory would be one page of zeros.
        store.pages[: 1 if store.is_recurrent else blocks_for(DEPTH + STEP_TOKENS)] = 0
    passes = [(1, 0), (8, 0), (1, DEPTH), (STEP_TOKENS, 0), (STEP_TOKENS, DEPTH)]
    for rows, depth in [each for each in passes if each[0] == 1 or used_share == 1]:
        if is_decode := rows <= 8:
            work, limit = weight_bytes + sum(cached_bytes(each, depth) for each in runner.stores), limits.bytes_read
        else:
            work, limit = rows * (per_token + per_key * (depth + rows / 2)), limits.multiplications
        run = partial(run_alone, runner, depth, list(range(100, 100 + rows)), rows if is_decode else 1)
        rounds = [(seconds(run), limit()) for _ in range(ROUNDS)]
        taken, rate = map(statistics.median, zip(*rounds, strict=True))
        share = statistics.median(work / each / rate for each, rate in rounds)
        unit = "GB/s" if is_decode else "billion multiplications/s"
        print(f"{rows} rows, {depth} deep: {taken * 1e3:.1f} ms, {share:.0%} of {rate / 1e9:.0f} {unit}", flush=True)


if __name__ == "__main__":
    main()
