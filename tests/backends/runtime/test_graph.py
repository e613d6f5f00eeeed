"""A network that the runtime has never heard of gets its cache and its fallbacks from one spec."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from despina_backends.core.options import DeviceOptions
from despina_backends.runtime.emit.matmul import matmul_for
from despina_backends.runtime.emit.standard import finish_export, write_standard_graph
from despina_backends.runtime.emit.writer import write_graph
from despina_backends.runtime.graph import TORCH_BYTES, open_graph, prepare_graph
from despina_backends.runtime.placement import place
from despina_backends.runtime.spec import GRAPH_FILE, CpuSettings, GraphSpec

WEIGHT, X = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)


class Linear:
    def __init__(self):
        self.written = []
        self.can_export = True

    def build(self, precision, with_kernels, folder):
        with write_graph(folder / GRAPH_FILE) as graph:
            self.emit(graph, precision)
        self.written.append(f"cpu {precision}")

    def export(self, precision, folder):
        if not self.can_export:
            raise ValueError("it has an odd operator")
        with write_standard_graph(folder, precision) as graph:
            self.emit(graph, "fp32")
        finish_export(folder, [({"rows": (1, 8, 64)}, {"x": X})])
        self.written.append(f"export {precision}")

    def emit(self, graph, precision):
        x = graph.input("x", np.float32, ["rows", 64])
        graph.output(matmul_for(precision)(graph, x, WEIGHT), "y", ["rows", 64])


@pytest.fixture
def linear():
    return Linear()


@pytest.fixture
def spec(linear, tmp_path, monkeypatch):
    monkeypatch.setenv("DESPINA_CACHE", str(tmp_path / "cache"))
    save_file({"weight": WEIGHT}, weights := tmp_path / "model.safetensors")
    cpu = CpuSettings(precisions=("fp32", "int8"))
    return GraphSpec(
        name="linear", format=1, source=tmp_path, config={}, weights=[weights], builder=lambda: linear, cpu=cpu
    )


def placed(precision=None):
    """On the CPU, half precision takes a GPU's path."""
    return place(DeviceOptions(checkpoint="", device="cpu", precision=precision))


def assert_multiplies(graph):
    np.testing.assert_allclose(graph.run({"x": X})["y"], X @ WEIGHT.T, atol=0.5)


@pytest.mark.parametrize(
    ("requested", "written"), [(None, "cpu fp32"), ("int8", "cpu int8"), ("int4", "cpu fp32"), ("fp16", "export fp16")]
)
def test_preparing_builds_all_that_opening_needs(spec, linear, requested, written):
    prepare_graph(spec, placed(requested))
    assert linear.written == [written]
    graph = open_graph(spec, placed(requested))
    assert_multiplies(graph)
    form, precision = written.split()
    assert (graph.is_export, graph.report("rank").precision) == (form == "export", precision)
    assert linear.written == [written]


def test_a_failed_export_gives_way_to_the_cpu_graph_which_says_why(spec, linear):
    linear.can_export = False
    assert prepare_graph(spec, placed("fp16")).weight_bytes < TORCH_BYTES
    assert linear.written == ["cpu fp32"]
    graph = open_graph(spec, placed("fp16"))
    assert_multiplies(graph)
    assert graph.report("rank").note == "Cannot build the linear's graph: it has an odd operator"


def test_preparing_counts_the_weights_as_they_will_be_held(spec):
    assert prepare_graph(spec, placed()).weight_bytes == pytest.approx(WEIGHT.nbytes, rel=0.1)
    assert prepare_graph(spec, placed("fp16")).weight_bytes == TORCH_BYTES + WEIGHT.nbytes // 2
    assert prepare_graph(spec, placed("fp16"), prefix="other.").weight_bytes == TORCH_BYTES


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_new_format_config_or_weight_gets_a_new_graph(spec, precision):
    specs = [spec, replace(spec, format=2), replace(spec, config={"bias": True})]
    folders = {open_graph(each, placed(precision)).folder for each in specs}
    save_file({"weight": WEIGHT[1:]}, spec.weights[0])
    assert len({*folders, open_graph(spec, placed(precision)).folder}) == 4
