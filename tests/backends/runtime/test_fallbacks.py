"""The TensorRT executor, and what happens when an engine does not load, is wrong, or lacks a shape."""

import inspect

import numpy as np
import pytest
import torch

from despina_backends import registry
from despina_backends.asr.build import DecoderExporter
from despina_backends.asr.features import log_mel
from despina_backends.asr.kind import whisper_specs
from despina_backends.asr.model import Decoder, Whisper
from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.disk_cache import CHECKSUMS_FILE, write_checksums
from despina_backends.llm import loading
from despina_backends.llm.runners.device import exported
from despina_backends.runtime import accelerated, exports
from despina_backends.runtime.exports import REFERENCE_FILE, Export
from despina_backends.runtime.graph import deferred_compiling, open_export, open_graph, prepare_export
from despina_backends.runtime.placement import Compiler, Placement, find_compilers, find_driver
from despina_backends.selftest.checkpoints import write_whisper
from despina_wire.errors import RequestError, SetupError
from support.checkpoints import load_reference, reference_greedy
from support.engines import Run, running_engine

real = pytest.importorskip("tensorrt_rtx")
from support import stand_in_tensorrt  # noqa: E402

pytestmark = pytest.mark.slow


def placed(runner="auto", **fields):
    """With TensorRT, and its buffers on the CPU."""
    return Placement(runner=runner, compiler=find_compilers()[-1], **fields)


@pytest.fixture
def spec(tiny_embedder):
    return registry.graph_specs(str(tiny_embedder("bert")[0]), None)[0]


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    """Gives a placement whose engines it runs."""
    compiled = []

    def compile_plan(export, compiler, gpu, plan):
        plan.write_text(str(len(compiled)))
        compiled.append(export)

    def use(runner="auto", gain=1, **fields):
        monkeypatch.setattr(exports, "compile_plan", compile_plan)
        monkeypatch.setattr(accelerated, "import_module", lambda _: stand_in_tensorrt.stand_in(compiled, gain))
        return placed(runner, engines=str(tmp_path), **fields)

    return use


def texts(count, length=5):
    return {"token_ids": torch.arange(count * length).view(count, length), "mask": torch.ones(count, length)}


def test_the_stand_in_has_only_what_tensorrt_has():
    for kind in (
        stand_in_tensorrt.IExecutionContext,
        stand_in_tensorrt.ICudaEngine,
        stand_in_tensorrt.stand_in([]).Runtime,
    ):
        for name, method in ((name, each) for name, each in vars(kind).items() if not name.startswith("_")):
            documented = getattr(getattr(real, kind.__name__), name).__doc__
            assert all(f"{each}:" in documented for each in inspect.signature(method).parameters), name


def test_the_executor_drives_the_engine_to_the_same_tokens(stand_in, monkeypatch, tiny):
    monkeypatch.setattr(loading, "place", lambda _: stand_in("tensorrt", precision="fp32"))
    monkeypatch.setattr(exported, "recorder_for", lambda _: lambda work: work() or work)  # A replay runs it again.
    prompts, model = [[5], list(range(300, 350)), [9, 8, 7]], load_reference(tiny("qwen2"))
    with running_engine(tiny("qwen2"), context_length=100, max_sequences=4) as engine:
        assert engine.describe().runner == "tensorrt-rtx+graphs"
        run = Run(engine, *prompts, max_tokens=12, ignore_eos=True)
        assert [run.token_ids(index) for index in range(3)] == [reference_greedy(model, ids, 12) for ids in prompts]
        graphs = engine._runner.graphs._graphs.values()
        contexts = [context for *_, function in graphs for context in function.args[0].__self__._contexts.values()]
        assert len(set(contexts)) == len(contexts) == len(graphs) > 1


def test_tensorrts_attention_reads_the_kv_cache_where_it_lies_and_knows_its_lengths(tiny):
    export = Export(registry.graph_specs(str(tiny("qwen3")), None)[0], "fp16", "")
    log = exports.error_log(real)
    network = real.Builder(log).create_network(1 << int(real.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = real.OnnxParser(network, log)
    assert parser.parse(exports._with_static_dimensions(export), str(export.graph))
    exports.adjust_attention(real, network, export)
    layers = [layer for layer in network if layer.type == real.LayerType.ATTENTION_INPUT]
    assert [layer.get_input(part).name for layer in layers for part in (1, 2)] == list(export.manifest.in_place)
    for layer in layers:
        layer.__class__ = real.IAttentionInputLayer
        assert layer.attention.key_value_lengths is not None


@pytest.mark.parametrize("runner", ["tensorrt-rtx", "onnxruntime"])
def test_whispers_decoder_runs_on_the_executor_or_else_on_the_cpu(stand_in, monkeypatch, tmp_path, runner):
    write_whisper(folder := tmp_path / "whisper")
    if runner == "onnxruntime":
        monkeypatch.setattr(DecoderExporter, "export", lambda *_: 1 / 0)
    specs, logits = whisper_specs(Checkpoint(folder)), []
    for placement in (Placement(cpu_precision="fp32"), stand_in(cpu_precision="fp32")):
        whisper = Whisper(*specs, placement)
        decoder = Decoder(whisper, whisper.encode(log_mel(np.sin(np.arange(9000.0)), whisper.mel_filters)))
        logits.append([decoder.logits_after(each) for each in ([5, 6, 7], [8], [9])])
    encoder, decoder = whisper.description.runs_on
    assert (encoder.runner, decoder.runner.partition("+")[0]) == ("tensorrt-rtx", runner)
    assert ("division by zero" in decoder.note) == (runner == "onnxruntime")
    np.testing.assert_allclose(*logits, atol=0.02)


@pytest.mark.skipif(bool(find_driver().gpus), reason="with a GPU, the engine would load")
def test_a_real_engine_that_cannot_load_falls_back_unless_demanded(spec):
    report = open_graph(spec, placed()).report("embed")
    assert report.runner == "onnxruntime"
    assert "failed on tensorrt" in report.note and ".plan does not load" in report.note
    with pytest.raises(SetupError, match=r"TensorRT was demanded, but the embedder failed .* does not load"):
        open_graph(spec, placed("tensorrt"))


@pytest.mark.parametrize(("gain", "cause"), [(1.2, "differs from the reference by 20%"), (np.nan, "is not finite")])
def test_an_engine_with_wrong_results_falls_back_unless_demanded(stand_in, spec, gain, cause):
    report = open_graph(spec, stand_in(gain=gain)).report("embed")
    assert report.runner == "onnxruntime" and cause in report.note
    with pytest.raises(SetupError, match=f"TensorRT was demanded, but .*{cause}"):
        open_graph(spec, stand_in("tensorrt", gain=gain))


def double_reference(export):
    file = export.folder / REFERENCE_FILE
    np.savez(file, **{name: value * (2 if "/out/" in name else 1) for name, value in np.load(file).items()})
    (export.folder / CHECKSUMS_FILE).unlink()
    write_checksums(export.folder)


def test_half_precision_that_is_wrong_on_every_runner_gives_way_to_fp32(stand_in, spec):
    placement = stand_in()
    double_reference(Export(spec, "fp16", placement.engines))
    report = open_graph(spec, placement).report("embed")
    assert (report.runner, report.precision) == ("tensorrt-rtx", "fp32") and "by 50% in fp16" in report.note


def test_a_decoder_that_is_wrong_on_every_runner_gives_way_to_torch(tiny, tmp_path):
    double_reference(Export(registry.graph_specs(str(tiny("qwen3")), None)[0], "fp16", str(tmp_path)))
    with running_engine(tiny("qwen3"), precision="fp16", engines=str(tmp_path)) as engine:
        (report,) = engine.describe().runs_on
        assert report.runner == "torch" and "failed on onnxruntime" in report.note
        assert Run(engine, [5, 6], max_tokens=3).usage.completion_tokens == 3


def test_a_shape_outside_the_profile_falls_back_and_says_so_once(stand_in, spec, capsys):
    graph = open_export(spec, stand_in())
    (inside,) = graph.run_tensors(texts(256)).values()
    assert "not compiled for" not in capsys.readouterr().err
    for _ in range(2):
        (outside,) = graph.run_tensors(texts(257)).values()
        torch.testing.assert_close(outside[:256], inside, atol=0.02, rtol=0)
    assert capsys.readouterr().err.count("not compiled for 'token_ids' of shape [257, 5]") == 1
    with pytest.raises(RequestError, match="runs only on TensorRT"):
        open_export(spec, stand_in("tensorrt")).run_tensors(texts(257))


def test_a_failed_compilation_is_told_and_leaves_no_engine(monkeypatch, spec, tmp_path):
    attempts = []

    def fail(export, compiler, gpu, plan):
        attempts.append(plan.write_bytes(b"half of it"))
        raise RuntimeError("out of memory")

    monkeypatch.setattr(exports, "compile_plan", fail)
    prepare_export(spec, placed(engines=str(tmp_path)))
    assert "out of memory" in open_graph(spec, placed(engines=str(tmp_path))).report("embed").note
    assert len(attempts) == 1 and not [*tmp_path.rglob("*.plan"), *tmp_path.rglob("*.partial")]
    with pytest.raises(SetupError, match=r"demanded, but .*out of memory"):
        prepare_export(spec, placed("tensorrt", engines=str(tmp_path)))


def test_only_an_engine_that_is_missing_is_left_until_the_gpu_has_room(monkeypatch, spec, tmp_path):
    monkeypatch.setattr(exports, "compile_plan", lambda export, compiler, gpu, plan: plan.write_bytes(b"engine"))
    placement = Placement(compiler=Compiler("tensorrt", "11.0"), engines=str(tmp_path))
    for expected in (["embedder"], []):
        with deferred_compiling() as deferred:
            assert prepare_export(spec, placement)
        assert deferred == expected and bool([*tmp_path.rglob("*.plan")]) != bool(deferred)
        prepare_export(spec, placement)
