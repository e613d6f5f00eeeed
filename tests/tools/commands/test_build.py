"""`despina build`. TensorRT-RTX compiles with no GPU, so these engines are real, though nothing here can run them."""

import shutil
import subprocess
from pathlib import Path

import onnx
import pytest

from despina_backends import registry
from despina_backends.runtime.exports import Export, plan_path
from despina_backends.runtime.placement import Compiler, Gpu, find_compilers
from despina_tools.commands.build import build
from despina_wire.errors import SetupError
from support.asr import TINY_WHISPER
from support.classifiers import RERANKER
from support.servers import DESPINA
from support.tts import write_sine_voice

pytestmark = pytest.mark.slow

needs_rtx = pytest.mark.skipif(
    not any(each.target == "tensorrt-rtx" for each in find_compilers()), reason="TensorRT-RTX is only for x86"
)


@pytest.fixture
def built(capsys):
    def run(model, target, *flags):
        capsys.readouterr()
        build([str(word) for word in (model, "--target", target, *flags)])
        return [Path(line) for line in capsys.readouterr().out.splitlines()]

    return run


@needs_rtx
@pytest.mark.parametrize(
    ("maker", "kind", "names"),
    [
        ("tiny", "llama", ["decoder"]),
        ("tiny", "gemma2", ["decoder"]),
        ("tiny", "gpt_oss", ["decoder"]),
        ("tiny_vlm", "mistral3", ["vision_encoder", "decoder"]),
        ("tiny_vlm", "smolvlm", ["vision_encoder", "decoder"]),
        ("tiny_vlm", "qwen2_5_vl", ["vision_encoder", "decoder"]),
        ("tiny_vlm", "qwen3_vl", ["vision_encoder", "decoder"]),
        ("mute_omni", "qwen2_5_omni", ["audio_encoder", "vision_encoder", "decoder"]),
        ("mute_omni", "qwen3_omni_moe", ["audio_encoder", "vision_encoder", "decoder"]),
        ("", TINY_WHISPER, ["encoder", "decoder"]),
        ("tiny_embedder", "bert", ["embedder"]),
        ("tiny_embedder", "qwen3", ["embedder"]),
        ("", RERANKER, ["classifier"]),
        ("tiny_pipeline", "lcm", ["text_encoder", "unet", "vae_encoder", "vae_decoder"]),
    ],
)
def test_tensorrt_rtx_compiles_every_graph(request, built, maker, kind, names):
    model = request.getfixturevalue(maker)(kind) if maker else kind
    plans = built(model[0] if isinstance(model, tuple) else model, "tensorrt-rtx")
    assert [plan.parents[1].name.split("-")[:2] for plan in plans] == [[name, "fp16"] for name in names]
    for plan in plans:
        graph = onnx.load(plan.parents[1] / "graph.onnx", load_external_data=False).graph
        assert {node.domain for node in graph.node} == {""}
        content = plan.read_bytes()
        assert plan.suffix == ".plan" and all(value.name.encode() in content for value in graph.output)


@needs_rtx
def test_the_command_writes_once_to_a_folder_that_may_move(tiny, tmp_path, built):
    command = [DESPINA, "build", tiny("qwen3"), "--target", "tensorrt-rtx", "--out", "made", "--context-length", "64"]
    plan = Path(subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout.strip())
    assert plan.is_relative_to(tmp_path / "made")
    written = plan.stat().st_mtime_ns
    moved, model = (tmp_path / "made").rename(tmp_path / "moved"), shutil.copytree(tiny("qwen3"), tmp_path / "model")
    (found,) = built(model, "tensorrt-rtx", "--out", moved, "--context-length", 64)
    assert (found.parent.name, found.stat().st_mtime_ns) == (plan.parent.name, written)


def test_an_engines_name_tells_its_gpu_version_and_shapes_apart(tiny):
    def name(compiler=("tensorrt", "11.0"), gpu=("NVIDIA H100", (9, 0)), context=64):
        (spec,) = registry.graph_specs(str(tiny("qwen3")), context)
        return plan_path(Export(spec, "fp16", ""), Compiler(*compiler), Gpu(0, *gpu, 1)).parent.name

    assert name().startswith("tensorrt-11_0-NVIDIA_H100-sm90-")
    others = [name(("tensorrt", "11.1")), name(("tensorrt-rtx", "11.0")), name(gpu=("NVIDIA H200", (9, 0)))]
    assert len({name(), name(context=128), *others}) == 5


def test_target_onnx_only_exports(tiny, tmp_path, built):
    (graph,) = built(tiny("mistral"), "onnx", "--out", tmp_path)
    onnx.checker.check_model(graph)
    assert not list(tmp_path.rglob("*.plan"))


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("gpt2", ["onnx"], "'gpt2' model has no graph"),
        ("voice", ["onnx"], "A voice has no graph"),
        ("flux", ["onnx"], "FluxPipeline has no graph"),
        ("qwen3", ["onnx", "--gpu", 0], "--gpu has no effect"),
        ("qwen3", ["tensorrt"], "pip install 'tensorrt-cu13"),
        pytest.param("qwen3", ["tensorrt-rtx", "--gpu", 99], "Cannot compile for GPU 99", marks=needs_rtx),
        pytest.param("qwen3", ["tensorrt-rtx", "--context-length", 513], "the model's 512", marks=needs_rtx),
        pytest.param("sd1", ["tensorrt-rtx", "--context-length", 64], "generates text", marks=needs_rtx),
        ("qwen3", ["onnx", "--out", "/dev/null/engines"], "Not a directory"),
    ],
)
def test_what_cannot_be_built_is_refused(tiny, tiny_pipeline, tmp_path, built, model, flags, cause):
    write_sine_voice(tmp_path / "hum.onnx")
    folder = tmp_path if model == "voice" else tiny_pipeline(model) if model in ("flux", "sd1") else tiny(model)
    with pytest.raises(SetupError, match=cause):
        built(folder, *flags)
