"""Our own operators: right against NumPy, and the same to the bit however tokens are grouped."""

import ctypes
import shutil
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.llm.loading import load_runner
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.runners.base import run_alone
from despina_backends.llm.runners.chunk import Chunk
from despina_backends.runtime import kernels
from despina_backends.runtime.cpu import open_session
from despina_backends.runtime.emit.attention import AttentionLayer, PagedAttention
from despina_backends.runtime.emit.matmul import matmul_for
from despina_backends.runtime.emit.writer import write_graph
from despina_backends.runtime.kernels import available_levels, find_kernels
from despina_wire.errors import SetupError
from quality import PROSE
from support.checkpoints import write_tiny
from support.engines import Run, running_engine

pytestmark = pytest.mark.skipif(
    not (available_levels() and shutil.which("gcc")), reason="the kernels need AVX2 and gcc"
)


def runner_at(monkeypatch, level, folder, precision="int8"):
    monkeypatch.setenv("DESPINA_KERNELS", level)
    runner = load_runner(find_checkpoint(str(folder)), EngineOptions(checkpoint="", precision=precision))
    assert runner.name.endswith("+kernels") == (level != "off")
    return runner


@pytest.fixture(params=available_levels())
def level(request, monkeypatch):
    monkeypatch.setenv("DESPINA_KERNELS", request.param)


def operator(folder, width, emit, library=None):
    """The function that a graph of one input computes."""
    with write_graph(folder / "graph.onnx") as graph:
        graph.output(emit(graph, graph.input("x", np.float32, ["rows", width])), "y", ["rows", "outputs"])
    session = open_session(folder / "graph.onnx", 2, library or find_kernels()[0])
    return lambda x: session.run(None, {"x": x})[0]


@pytest.fixture
def multiplier(level, tmp_path):
    """Gives the function that multiplies by a weight, and checks that each row's result is within rounding."""

    def make(weight, precision="int8"):
        run = operator(tmp_path, weight.shape[1], lambda graph, x: matmul_for(precision, True)(graph, x, weight))

        def multiply(x):
            y, exact, tolerance = run(x), x @ weight.T.astype(float), {"int8": 0.025, "int4": 0.14}[precision]
            bound = np.outer(np.linalg.norm(x.astype(float), axis=1), np.linalg.norm(weight, axis=1))
            assert (np.abs(y - exact) <= tolerance * bound).all()
            assert (np.linalg.norm(y - exact, axis=1) <= tolerance * np.linalg.norm(exact, axis=1)).all()
            return y

        return multiply

    return make


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 32), (7, 45), (200, 97), (960, 160)])
def test_a_matmul_is_within_rounding_for_any_shape_even_with_outliers(multiplier, inputs, outputs, precision):
    rng = np.random.default_rng(0)
    multiply = multiplier(rng.normal(size=(outputs, inputs)).astype(np.float32), precision)
    x = rng.normal(size=(43, inputs)).astype(np.float32)
    x[11, 3], x[2], x[12] = 5000, 0, x[12] * 1e25
    whole = multiply(x)
    for rows in range(10):
        np.testing.assert_array_equal(multiply(x[:rows]), whole[:rows])


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_knowing_which_inputs_are_large_lowers_the_error(tmp_path, precision):
    rng, sizes = np.random.default_rng(0), ([30] + [1] * 31) * 8
    weight, x = rng.normal(size=(64, 256)).astype(np.float32), (rng.normal(size=(40, 256)) * sizes).astype(np.float32)
    blind, told = (
        operator(tmp_path, 256, lambda graph, x, power=power: matmul_for(precision, True)(graph, x, weight, power))(x)
        for power in (None, np.square(sizes, dtype=np.float32))
    )
    assert np.linalg.norm(told - x @ weight.T) < 0.5 * np.linalg.norm(blind - x @ weight.T)


@pytest.mark.slow
@pytest.mark.skipif("avx512" not in available_levels(), reason="the rest of AMX's level is AVX-512")
def test_the_code_for_amx_gives_the_bits_of_the_vector_code_on_a_model_of_its_instructions(monkeypatch, tmp_path):
    monkeypatch.setenv("DESPINA_KERNELS", "avx512")
    flags = [*kernels._FLAGS, *(f"-m{name}" for name in kernels._INSTRUCTIONS["avx512"])]
    kernels._compile([*flags, "-include", str(Path(__file__).with_name("amx_model.h"))], tmp_path)
    library, rng = tmp_path / "kernels.so", np.random.default_rng(0)
    weight, x = (rng.normal(size=(rows, 200)).astype(np.float32) for rows in (97, 139))
    found, expected = (
        operator(tmp_path, 200, lambda graph, x: matmul_for("int8", True)(graph, x, weight), each)
        for each in (library, None)
    )
    assert ctypes.CDLL(library).has_amx()
    products = ctypes.c_long.in_dll(ctypes.CDLL(library), "amx_products")
    for rows in (32, 37, 64, 139):
        before = products.value
        np.testing.assert_array_equal(found(x[:rows]), expected(x[:rows]))
        assert products.value > before


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "number_bytes"),
    [(2, 2, 64, 0, 2), (8, 2, 128, 0, 2), (7, 1, 80, 300, 2), (3, 3, 16, 5, 4), (40, 20, 32, 0, 4)],
)
def test_attention_over_scattered_pages_is_torchs_however_it_is_cut(
    level, tmp_path, heads, kv_heads, size, window, number_bytes
):
    length, rng = 700, np.random.default_rng(0)
    with write_graph(tmp_path / "graph.onnx") as graph:
        layer = AttentionLayer(0, heads, kv_heads, size, 0.2, window)
        attended = PagedAttention(graph, 16, number_bytes).emit(
            graph.input("x", np.float32, ["tokens", "width"]), layer
        )
        graph.output(attended, "y", ["tokens", "outputs"])
    session = open_session(tmp_path / "graph.onnx", 2, find_kernels()[0])
    x = rng.normal(size=(length, heads + 2 * kv_heads, size)).astype(np.float32)

    def attend(cuts):
        pages = np.full((50, 32 * kv_heads * size * number_bytes), 255, np.uint8)  # Not numbers, in either type.
        inputs = {f"pages.{window}": pages, f"tables.{window}": rng.permutation(50).astype(np.int32)[None]}
        parts = zip(np.split(x.reshape(length, -1), cuts), np.split(np.arange(length), cuts), strict=True)
        rows = [
            session.run(None, inputs | {"x": part, "places": np.int32([0 * at, at, at]).T.copy()})[0]
            for part, at in parts
        ]
        return np.concatenate(rows)

    queries, keys, values = torch.tensor(x).transpose(0, 1).split([heads, kv_heads, kv_heads])
    if number_bytes == 2:
        keys, values = keys.half().float(), values.half().float()
    ages = torch.arange(length)[:, None] - torch.arange(length)
    seen = (ages >= 0) & (ages < (window or length))
    exact = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, seen, scale=0.2, enable_gqa=True)
    np.testing.assert_allclose(whole := attend([]), exact.transpose(0, 1).flatten(1), atol=2e-5)
    np.testing.assert_array_equal(attend([1, 18, 250, 255, 256, 259, 510, 515, 690, 691, 693, 699]), whole)


def test_sums_do_not_overflow_when_the_inputs_line_up_with_the_weights(multiplier):
    """Once rotated, these rows are flat, or have all their length in one pair or one run."""
    rng = np.random.default_rng(0)
    rotated = [np.ones(64), np.eye(64)[0], np.eye(64)[:2].sum(0), *(rng.random((300, 64)) < rng.random((300, 1)))]
    signs = [[-1 if 0x9E3779B97F4A7C15 >> bit & 1 else 1] for bit in range(64)]  # As in matmul.h.
    rotation = signs * reduce(np.kron, [[[1, 1], [1, -1]]] * 6)
    weight = (np.array([*rotated, *rng.normal(size=(300, 64))]) @ rotation.T).astype(np.float32)
    multiplier(weight)(np.concatenate([weight, -weight]))


@pytest.mark.parametrize("shape", [{"head_dim": 16}, {"head_dim": 80, "num_key_value_heads": 1}, {"head_dim": 128}])
def test_attention_agrees_with_onnx_runtimes_for_other_head_shapes(monkeypatch, tmp_path, shape):
    folder = write_tiny("gemma2", tmp_path, **shape)
    expected, *others = (
        run_alone(runner_at(monkeypatch, level, folder, "fp32"), 0, list(range(45)), 45)
        for level in ("off", *available_levels())
    )
    for found in others:
        np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("precision", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
def test_logits_have_the_same_bits_whole_chunked_batched_and_at_every_level(monkeypatch, small, tokenizer, precision):
    token_ids, expected = tokenizer.encode(PROSE.read_text()).ids[:50], None
    for level in available_levels():
        runner = runner_at(monkeypatch, level, small.folder, precision)
        whole = run_alone(runner, 0, token_ids, 50)
        rows = []
        for start, stop in [(0, 1), (1, 20), (20, 49), (49, 50)]:
            neighbour = Chunk(2, start, token_ids[: stop - start], 0, pages=[[9, 4, 7, 6]])
            own = Chunk(5, start, token_ids[start:stop], stop - start, pages=[[8, 5, 11, 10]])
            rows.append(runner.run([neighbour, own])[1])
        expected = whole if expected is None else expected
        np.testing.assert_array_equal(np.concatenate(rows), expected)
        np.testing.assert_array_equal(whole, expected)


def test_in_eight_bits_a_seed_gives_one_reply_cold_cached_or_in_a_crowd(small, tokenizer):
    prompt, sampling = (
        tokenizer.encode("Tell me a story about the number 3.").ids,
        {"temperature": 1, "seed": 3, "max_tokens": 30},
    )
    with running_engine(small.folder) as engine:
        cold = Run(engine, prompt, **sampling).token_ids()
        crowd = [Run(engine, prompt[:length], **sampling) for length in (3, 5, len(prompt))]
        assert crowd[-1].token_ids() == cold and crowd[-1].usage.cached_tokens


def test_with_no_compiler_the_reason_is_given(monkeypatch, tmp_path):
    monkeypatch.setenv("DESPINA_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_kernels() == (None, "gcc is not installed")


def test_a_level_that_this_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("DESPINA_KERNELS", "neon")
    with pytest.raises(SetupError, match="DESPINA_KERNELS"):
        find_kernels()
