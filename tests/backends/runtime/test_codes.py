"""A quantized checkpoint's codes are multiplied as they are."""

from dataclasses import replace

import numpy as np
import pytest

from despina_backends.runtime.cpu import open_session
from despina_backends.runtime.emit.matmul import matmul_for
from despina_backends.runtime.emit.matrix import dequantized, joined
from despina_backends.runtime.emit.writer import write_graph
from despina_backends.runtime.kernels import available_levels, find_kernels
from despina_backends.runtime.spec import WEIGHTS_FILE
from matrices import FORMS, random_matrix

KEPT = [name for name in FORMS if name != "FP8"]


@pytest.fixture(params=[*available_levels(), "off"])
def level(request, monkeypatch):
    monkeypatch.setenv("DESPINA_KERNELS", request.param)
    return request.param


def multiplier(folder, weight, precision="int4"):
    kernels = find_kernels()[0]
    with write_graph(folder / "graph.onnx") as graph:
        x = graph.input("x", np.float32, ["rows", weight.shape[1]])
        graph.output(matmul_for(precision, bool(kernels))(graph, x, weight), "y", ["rows", len(weight)])
    session = open_session(folder / "graph.onnx", 2, kernels)
    return lambda x: session.run(None, {"x": np.float32(x)})[0]


def errors(y, x, weight):
    exact = x @ dequantized(weight).T.astype(float)
    return np.linalg.norm(y - exact, axis=1) / (np.linalg.norm(exact, axis=1) + 1e-30)


@pytest.mark.parametrize("name", KEPT)
def test_every_weight_is_the_checkpoints_own(level, tmp_path, name):
    """A row with one input is rounded exactly, so the identity reads the weights back."""
    weight = random_matrix(name, 45, 768)
    found = multiplier(tmp_path, weight)(np.eye(768)).T
    np.testing.assert_allclose(found, dequantized(weight), rtol=0, atol=2e-6 * np.abs(dequantized(weight)).max())


@pytest.mark.parametrize("name", FORMS)
def test_a_row_is_within_rounding_whatever_the_other_rows_are(level, tmp_path, name):
    block_size = FORMS[name][1] or 7
    weight, rng = random_matrix(name, 97, 11 * block_size), np.random.default_rng(0)
    x = rng.normal(size=(139, weight.shape[1]))
    x[11, 3], x[2], x[12] = 5000, 0, x[12] * 1e25
    multiply = multiplier(tmp_path, weight)
    whole = multiply(x)
    assert errors(whole, x, weight).max() < 0.03
    for rows in range(0 if level == "off" else 18):
        np.testing.assert_array_equal(multiply(x[:rows]), whole[:rows])


@pytest.mark.parametrize("name", KEPT)
def test_sums_do_not_overflow_at_the_highest_level(level, tmp_path, name):
    weight, rng = random_matrix(name, 32, 768), np.random.default_rng(0)
    weight.codes[:] = (1 << weight.bits) - 1 if weight.levels is None else weight.levels.argmax()
    x = (rng.random((200, 768)) < rng.random((200, 1))) * rng.uniform(rng.random((200, 1)) ** 0.1, 1, (200, 768))
    x = np.concatenate([np.ones((1, 768)), x, -x])
    assert errors(multiplier(tmp_path, weight)(x), x, weight).max() < 0.03


@pytest.mark.skipif(not available_levels(), reason="the kernels need AVX2")
@pytest.mark.parametrize(
    ("name", "bits"),
    {"Q4_K": 4.625, "Q6_K": 6.5625, "Q4_0": 4.5, "Q5_0": 5.5, "Q8_0": 8.5, "MXFP4": 4.25, "GPTQ": 4.1875}.items(),
)
def test_a_weight_takes_about_the_bits_that_it_had(tmp_path, name, bits):
    weight = random_matrix(name, 256, 2048)
    tiny = np.float32(2**-127 if name == "MXFP4" else 0)  # As a block of zeros has.
    weight.scales[0, 0] = tiny
    if weight.minimums is not None:
        weight.minimums[0, 0] = 0
    multiplier(tmp_path, weight)
    assert (tmp_path / WEIGHTS_FILE).stat().st_size * 8 / weight.codes.size == pytest.approx(bits, abs=0.01)


def test_fp32_multiplies_by_the_dequantized_weight(tmp_path):
    weight, x = random_matrix("GPTQ, sorted", 45, 64), np.random.default_rng(0).normal(size=(3, 64))
    assert errors(multiplier(tmp_path, weight, "fp32")(x), x, weight).max() < 1e-6


def test_only_neighbours_of_one_form_and_order_are_joined():
    names = ["Q4_K", "Q4_K", "Q6_K", "Q4_K", "Q4_1", "GPTQ, sorted", "GPTQ, sorted", "MXFP4", "IQ4_XS"]
    matrices = [random_matrix(name, 3, 256, seed) for seed, name in enumerate(names)]
    matrices.insert(7, replace(matrices[5], order=matrices[6].order.copy()))
    matrices += [dequantized(matrices[0]), dequantized(matrices[1])]
    stacks = joined(matrices)
    assert [len(stack) for stack in stacks] == [6, 3, 3, 3, 3, 6, 3, 3, 6]
    np.testing.assert_array_equal(*(np.concatenate(list(map(dequantized, each))) for each in (stacks, matrices)))
