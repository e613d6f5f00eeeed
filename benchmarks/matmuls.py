"""The speed of our matmuls for each form of weight, dense and with experts, on random weights.

python benchmarks/matmuls.py [FORM ...] [--shape dense qwen3-moe gpt-oss] [--rows 1 8 128] [--threads N]

Each pass reads about 300 MB, so weights come from memory, and takes turns with a loop that only reads. With one thread,
times are that thread's CPU time, which other programs disturb less. The limit is always that of all cores.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from despina_backends.core.machine import usable_cores
from despina_backends.runtime.cpu import open_session, read_weights
from despina_backends.runtime.emit.matmul import kernel_inputs
from despina_backends.runtime.emit.writer import write_graph
from despina_backends.runtime.kernels import DOMAIN, find_kernels
from limits import Limits
from matrices import random_matrix

# Experts, how many a token uses, outputs and inputs.
SHAPES = {"dense": (1, 1, 8192, 2048), "qwen3-moe": (128, 8, 1536, 2048), "qwen3-moe-down": (128, 8, 2048, 768)}
SHAPES |= {"gpt-oss": (32, 4, 2880, 2880)}
PASS_BYTES, ROUNDS = 300 << 20, 5


def measure(form: str, shape: str, folder: Path, asked: argparse.Namespace, limits: Limits) -> None:
    num_experts, k, outputs, inputs = SHAPES[shape]
    rng, clock = np.random.default_rng(0), time.thread_time if asked.threads == 1 else time.perf_counter
    is_ours = form in ("int8", "int4")
    weight = rng.standard_normal((outputs, inputs), np.float32) if is_ours else random_matrix(form, outputs, inputs)
    started = time.process_time()
    kernel, (codes, scales, *rest), _ = kernel_inputs([weight], form, None)
    packing, expert_bytes = time.process_time() - started, codes.nbytes + scales.nbytes
    print(f"{form}, {shape}: {8 * expert_bytes / outputs / inputs:.2f} bits;", end=" ")
    print(f"a core packs {outputs * inputs / packing / 1e6:.0f} million weights/s")
    operands = [codes.repeat(num_experts, 0), scales.repeat(num_experts, 0), *rest]
    operator, calls = ("Experts" if k > 1 else "MatMul") + kernel, PASS_BYTES // expert_bytes // k
    with write_graph(folder / "graph.onnx") as graph:
        x = graph.input("x", np.float32, ["rows", *[1] * (k > 1), inputs])
        layers = [list(map(graph.constant, operands)) for _ in range(-(-calls * k // num_experts))]
        for call in range(calls):
            chosen = [graph.input(f"chosen.{call}", np.int64, ["rows", k])] if k > 1 else []
            y = graph.op(operator, x, *layers[call % len(layers)], *chosen, domain=DOMAIN)
            graph.output(graph.op("Shape", y), f"y.{call}", [2 + len(chosen)], np.int64)
    session = open_session(folder / "graph.onnx", asked.threads, find_kernels()[0], read_weights(folder / "graph.onnx"))
    for rows in asked.rows:
        # The calls of one layer take turns through its experts, so none is found in a cache.
        orders = rng.random((len(layers), rows, num_experts)).argsort()
        choices = [np.roll(orders[call % len(layers)], -k * (call // len(layers)), 1)[:, :k] for call in range(calls)]
        feed = {"x": rng.standard_normal((rows, *[1] * (k > 1), inputs), np.float32)}
        feed |= {f"chosen.{call}": chosen for call, chosen in enumerate(choices) if k > 1}
        read, times, shares = expert_bytes * sum(len(np.unique(chosen)) for chosen in choices), [], []
        for _ in range(ROUNDS):
            started = clock()
            session.run(None, feed)
            times.append(clock() - started)
            shares.append(read / times[-1] / limits.bytes_read())
        taken, share, products = (
            statistics.median(times),
            statistics.median(shares),
            calls * rows * k * outputs * inputs,
        )
        print(f"  {rows:4} rows: {read / taken / 1e9:5.1f} GB/s, {share:4.0%} of the limit,", end=" ")
        print(f"{products / taken / 1e9:5.1f} billion multiplications/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("forms", nargs="*", default=["int8", "int4", "Q4_K", "Q6_K", "Q8_0", "MXFP4", "GPTQ"])
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=["dense"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 128])
    parser.add_argument("--threads", type=int, default=usable_cores())
    asked = parser.parse_args()
    limits = Limits()
    for shape in asked.shape:
        for form in asked.forms:
            with tempfile.TemporaryDirectory() as folder:
                measure(form, shape, Path(folder), asked, limits)


if __name__ == "__main__":
    main()
