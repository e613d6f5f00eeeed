"""The vocoders' operators against torch, at each level that this CPU runs."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import (
    Qwen2_5OmniAntiAliasedActivation1d,
    Qwen2_5OmniSnakeBeta,
)

from despina_backends.omni.vocoder.layers import Affine, KernelLayers
from despina_backends.runtime.cpu import open_session
from despina_backends.runtime.emit.writer import write_graph
from despina_backends.runtime.kernels import available_levels, find_kernels
from support.programs import program


@pytest.fixture(params=available_levels())
def run(request, monkeypatch, tmp_path):
    program("gcc")
    monkeypatch.setenv("DESPINA_KERNELS", request.param)
    torch.manual_seed(0)

    def run_graph(x, emit, weights=None):
        """`x` is channels first."""
        with write_graph(path := tmp_path / "graph.onnx") as graph:
            layers = KernelLayers(graph, SimpleNamespace(weight=(weights or {}).get))
            graph.output(emit(layers, graph.input("x", np.float32, list("rc"))), "y", list("so"))
        assert [node.domain for node in onnx.load(path, load_external_data=False).graph.node] == ["despina"]
        return torch.from_numpy(open_session(path, 2, find_kernels()[0]).run(None, {"x": x.T.numpy().copy()})[0]).T

    return run_graph


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "taps", "dilation", "padding"),
    [
        (1, 24, 24, 11, 5, 25),
        (3, 64, 7, 1, 1, 0),
        (2500, 96, 96, 7, 3, 9),
        (301, 130, 130, 1, 1, 0),
        (99, 700, 40, 7, 9, 0),
    ],
)
def test_a_convolution(run, rows, inputs, outputs, taps, dilation, padding):
    x, bias = torch.randn(inputs, rows), torch.randn(outputs)
    weight, is_residual = torch.randn(outputs, inputs, taps) / (inputs * taps) ** 0.5, inputs == outputs
    affine = Affine(weight.numpy(), bias.numpy())
    found = run(x, lambda layers, name: layers.convolve(name, affine, dilation, padding, name if is_residual else ""))
    expected = functional.conv1d(x, weight, bias, padding=padding, dilation=dilation) + (x if is_residual else 0)
    assert found.shape == expected.shape and (found - expected).abs().max() < 0.07


@pytest.mark.parametrize("is_filtered", [False, True])
@pytest.mark.parametrize(("rows", "channels"), [(1, 16), (7, 27), (200, 48)])
@torch.no_grad()
def test_a_snake(run, rows, channels, is_filtered):
    x, snake = 10 * torch.randn(channels, rows), Qwen2_5OmniSnakeBeta(channels)
    weights = {f"act.{name}": value.normal_(std=0.5).numpy() for name, value in snake.state_dict().items()}
    filtered = Qwen2_5OmniAntiAliasedActivation1d(snake)
    lowpass = filtered.upsample.filter.numpy().ravel() if is_filtered else None
    found = run(x, lambda layers, name: layers.snake(name, "act", lowpass), weights)
    torch.testing.assert_close(found, (filtered if is_filtered else snake)(x[None])[0], atol=1e-4, rtol=0)
