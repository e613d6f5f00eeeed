"""The matmul of a mixture of experts, in each of its forms."""

import numpy as np
import pytest

from despina_backends.runtime.cpu import open_session
from despina_backends.runtime.emit.experts import expert_matmul_for
from despina_backends.runtime.emit.matrix import dequantized
from despina_backends.runtime.emit.standard import write_standard_graph
from despina_backends.runtime.emit.writer import write_graph
from despina_backends.runtime.kernels import find_kernels
from matrices import random_matrix

EXPERTS, K, INPUTS, OUTPUTS = 7, 3, 160, 45
TOLERANCES = {"fp32": 1e-5, "fp16": 2e-3, "int8": 0.025, "int4": 0.16}


def floats(inputs=INPUTS):
    return list(np.random.default_rng(0).normal(size=(EXPERTS, OUTPUTS, inputs)).astype(np.float32))


def experts_of(folder, weights, precision, form):
    """The function of x and the chosen experts. The form is `kernels`, `plain` or `export`."""
    kernels = find_kernels()[0] if form == "kernels" else None
    if form == "kernels" and not kernels:
        pytest.skip("the kernels need AVX2 and gcc")
    with write_standard_graph(folder, precision) if form == "export" else write_graph(folder / "graph.onnx") as graph:
        x = graph.input("x", np.float32, ["tokens", "slots", weights[0].shape[1]])
        matmul = expert_matmul_for("fp32" if form == "export" else precision, form == "kernels")
        y = matmul(graph, x, graph.input("chosen", np.int64, ["tokens", K]), weights)
        graph.output(y, "y", ["tokens", K, OUTPUTS])
    session = open_session(folder / "graph.onnx", 2, kernels)
    return lambda x, chosen: session.run(None, {"x": x, "chosen": chosen})[0]


def check(run, weights, tolerance, form):
    rng, stack = np.random.default_rng(1), np.array([dequantized(each) for each in weights], float)
    for slots in (1, K):
        x = rng.normal(size=(150, slots, stack.shape[2])).astype(np.float32)
        # Expert 0 gets nearly every token, and the last gets none.
        chosen = np.argsort(rng.random((150, EXPERTS)) * [0.1, 1, 1, 1, 1, 3, 0] + np.eye(EXPERTS)[-1] * 9)[:, :K]
        exact, whole = (stack[chosen] @ x[..., None])[..., 0], run(x, chosen)
        for count in (150, 11, 2, 1, *([] if form == "export" else [0])):
            y = run(x[:count], chosen[:count])
            assert y.shape == (count, K, OUTPUTS)
            assert (np.linalg.norm(y - exact[:count], axis=2) < tolerance * np.linalg.norm(exact[:count], axis=2)).all()
            if form == "kernels":
                np.testing.assert_array_equal(y, whole[:count])


@pytest.mark.parametrize(
    ("precision", "form"),
    [
        *((precision, "plain") for precision in ("fp32", "int8", "int4")),
        *((precision, "kernels") for precision in ("int8", "int4")),
        *((precision, "export") for precision in ("fp32", "fp16")),
    ],
)
def test_each_row_meets_its_own_expert_whatever_the_other_rows_are(tmp_path, precision, form):
    check(experts_of(tmp_path, floats(), precision, form), floats(), TOLERANCES[precision], form)


@pytest.mark.parametrize("form", ["plain", "kernels"])
@pytest.mark.parametrize(
    "names",
    [["MXFP4"], ["Q6_K"], ["GPTQ, sorted"], ["FP8"], ["Q4_0", "Q4_K", "Q4_1"], ["Q4_0", "Q8_0"]],
    ids=" and ".join,
)
def test_quantized_experts_are_not_rounded_to_fewer_bits_even_if_their_forms_differ(tmp_path, names, form):
    weights = [random_matrix(names[expert % len(names)], OUTPUTS, INPUTS, expert) for expert in range(EXPERTS)]
    check(experts_of(tmp_path, weights, "int4", form), weights, TOLERANCES["int8"], form)
