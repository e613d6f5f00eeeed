"""Every export, against the kernels that ONNX Runtime's CUDA provider has."""

import numpy as np
import pytest

from despina_backends import registry
from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.runtime.emit.standard import finish_export, write_standard_graph
from despina_backends.vision.kind import vision_encoder_spec
from support.asr import TINY_WHISPER
from support.checkpoints import ON_GRAPH
from support.classifiers import CLASSIFIERS, write_causal_reranker, write_classifier
from support.cuda_provider import assert_runs_on_cuda, cuda_faults
from support.embedders import ENCODERS
from support.omni_checkpoints import FAMILIES
from support.vision_checkpoints import VLMS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("maker", "kind"),
    [
        *(("tiny", kind) for kind in ON_GRAPH),
        *(("tiny_vlm", kind) for kind in VLMS if kind != "llava"),
        *(("mute_omni", kind) for kind in ("qwen2_5_omni", "qwen3_omni_moe")),
        *(("tiny_embedder", kind) for kind in ENCODERS),
        *(("tiny_pipeline", kind) for kind in ("lcm", "sdxl")),
        *(("tiny_omni", kind) for kind in FAMILIES),
        ("", TINY_WHISPER),
    ],
)
def test_the_provider_can_run_every_node(request, maker, kind):
    model = request.getfixturevalue(maker)(kind) if maker else kind
    source = str(model[0] if isinstance(model, tuple) else model)
    is_torch = kind.startswith(("qwen3_5", "gemma3", "gemma4", "lfm2")) and maker == "tiny_vlm"  # Their decoders are.
    specs = [vision_encoder_spec(find_checkpoint(source))] if is_torch else registry.graph_specs(source, None)
    assert specs
    for spec in specs:
        assert_runs_on_cuda(spec, spec.export.precisions[0])


@pytest.mark.parametrize("kind", [*(kind for kind in CLASSIFIERS if kind != "bart"), "yes or no"])
def test_the_provider_can_run_every_node_of_a_classifier(tmp_path, kind):
    write_classifier(tmp_path, kind) if kind in CLASSIFIERS else write_causal_reranker(tmp_path)
    (spec,) = registry.graph_specs(str(tmp_path), None)
    assert_runs_on_cuda(spec)


def ones(graph, *shape):
    return graph.constant(np.ones(shape, np.float32))


@pytest.mark.parametrize(
    ("emit", "fault"),
    [
        (lambda graph, x: graph.op("LayerNormalization", x, ones(graph, 1)), "a scale or bias of [1] for rows of [8]"),
        (lambda graph, x: graph.op("InstanceNormalization", x, ones(graph, 2), ones(graph, 2)), "for its version 22"),
        (lambda graph, x: graph.op("Cast", graph.op("Relu", graph.op("Cast", x, to=3)), to=1), "tensor(int8)"),
    ],
)
def test_what_only_the_cpu_can_run_is_found(tmp_path, emit, fault):
    with write_standard_graph(tmp_path, "fp32") as graph:
        graph.output(emit(graph, graph.input("x", np.float32, [1, 2, 8])), "y", [1, 2, 8])
    finish_export(tmp_path, [({}, {"x": np.arange(16).reshape(1, 2, 8)})])
    (found,) = cuda_faults(tmp_path)
    assert fault in found
