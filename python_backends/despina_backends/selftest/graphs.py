"""Hold networks that run as graphs, opened as their stages open them, against fp32 on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from despina_backends.asr.engine import load_whisper
from despina_backends.asr.features import WINDOW_SAMPLES, log_mel
from despina_backends.asr.kind import HearOptions
from despina_backends.asr.model import Decoder, Whisper
from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.options import DeviceOptions
from despina_backends.embedding.config import load_embedding_config
from despina_backends.embedding.kind import embedder_spec
from despina_backends.llm.loading import load_runner
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.runners.device.loading import DeviceLoader
from despina_backends.llm.runners.device.trial import decode
from despina_backends.omni.audio.spec import audio_encoder_spec
from despina_backends.omni.talker.loading import Decoder as TalkerDecoder
from despina_backends.omni.talker.loading import open_decoders
from despina_backends.omni.talker.spec import TalkOptions
from despina_backends.omni.vocoder.spec import vocoder_specs
from despina_backends.runtime.exports import REFERENCE_FILE, Export, thinned
from despina_backends.runtime.graph import open_graph
from despina_backends.runtime.placement import find_driver, place, why_no_gpu
from despina_backends.runtime.spec import GraphSpec
from despina_backends.selftest import checkpoints
from despina_backends.selftest.comparison import TOLERANCES, Comparison, Target, milliseconds, relative_error
from despina_backends.selftest.decoders import CONTEXT_LENGTH, NUM_SEQUENCES, compare_decoder, random_decoder
from despina_backends.selftest.omni_checkpoints import write_tiny_omni
from despina_backends.vision.kind import vision_encoder_spec
from despina_wire.base import RunsOn

Arrays = list[NDArray[Any]]

_WHISPER_STEPS = 16
_OMNI_FAMILIES = {"qwen3-omni": "qwen3_omni_moe", "qwen2.5-omni": "qwen2_5_omni"}


def survey_runners(device: str) -> tuple[str, dict[str, str]]:
    """A line on the driver, and why each runner that cannot run on this device cannot."""
    driver, placement = find_driver(), place(DeviceOptions(checkpoint="", device=device))
    told = [f"for CUDA {driver.cuda[0]}.{driver.cuda[1]}" if driver.cuda else "", why_no_gpu(driver)]
    skips = {
        "tensorrt": "no TensorRT for this GPU is installed" if placement.gpu else "it needs a GPU",
        "onnxruntime": "onnxruntime-gpu is not installed",
    }
    return "; ".join(filter(None, told)), {name: skips[name] for name in skips.keys() - set(placement.export_runners)}


def compare(
    target: Target, parts: Sequence[RunsOn], run: Callable[[], Arrays], expected: Arrays, work: str
) -> Comparison:
    """A part that has fallen back to another runner or device is a fault, whatever its results."""
    wanted = "" if target.runner == "cpu" else target.runner
    strays = [part for part in parts if not part.runner.startswith(wanted) or part.device != target.device]
    return Comparison(
        ran_on="; ".join(dict.fromkeys(f"{part.runner}, {part.precision}" for part in parts)),
        error=relative_error(run(), expected),
        tolerance=max(TOLERANCES[part.precision] for part in parts),
        milliseconds=milliseconds(run),
        work=work,
        fault="; ".join(f"{part.name} fell back to {part.runner} ({part.device}): {part.note}" for part in strays),
    )


def compare_graphs(target: Target, specs: Sequence[GraphSpec], work: str) -> Comparison:
    """On their exports' samples. A graph's inputs must be the same in both its forms."""
    parts, runs, expected = [], [], []
    for spec in specs:
        graph, exact = open_graph(spec, place(DeviceOptions(**target.options))), Export(spec, "fp32", "")
        parts.append(graph.report(spec.name))
        with np.load(exact.folder / REFERENCE_FILE) as saved:
            for index in range(len(exact.profiles)):
                inputs = {name: saved[f"{index}/in/{name}"] for name in exact.manifest.inputs}
                runs.append(partial(graph.run, inputs))
                expected += [saved[f"{index}/out/{name}"] for name in exact.manifest.outputs]
    return compare(target, parts, lambda: [thinned(each) for run in runs for each in run().values()], expected, work)


def decoder(target: Target) -> Comparison:
    model = random_decoder(target.path)
    model.save_pretrained(target.folder)
    checkpoints.byte_tokenizer().save_pretrained(target.folder)  # The CPU graph is calibrated on a text.
    options = EngineOptions(**target.options, context_length=CONTEXT_LENGTH, max_sequences=NUM_SEQUENCES)
    checkpoint, placement = Checkpoint(target.folder), place(options)
    if target.runner == "cpu":
        return compare_decoder(load_runner(checkpoint, options), model)
    loader = DeviceLoader(checkpoint, options, placement)
    if not (loaded := loader.in_torch() if target.runner == "torch" else loader.exported()):
        raise RuntimeError("; ".join(placement.notes))
    return compare_decoder(loaded.runner, model)


def vision_encoder(target: Target) -> Comparison:
    checkpoints.write_vision_model(target.folder)
    return compare_graphs(target, [vision_encoder_spec(Checkpoint(target.folder))], "a small image")


def embedder(target: Target) -> Comparison:
    checkpoints.write_embedder(target.folder)
    return compare_graphs(target, [embedder_spec(load_embedding_config(str(target.folder)))], "3 texts")


def reranker(target: Target) -> Comparison:
    checkpoints.write_reranker(target.folder)
    return compare_graphs(target, [embedder_spec(load_embedding_config(str(target.folder)))], "3 pairs")


def omni(target: Target) -> Comparison:
    """Its thinker and its vision encoder are like any other model's."""
    checkpoint = Checkpoint(write_tiny_omni(_OMNI_FAMILIES[target.path], target.folder))
    specs = [audio_encoder_spec(checkpoint), *vocoder_specs(checkpoint)]
    return compare_graphs(target, specs, "a pass of the audio encoder, and one of the vocoder")


def talker(target: Target) -> Comparison:
    write_tiny_omni(_OMNI_FAMILIES[target.path.replace("talker", "omni")], target.folder)
    exact, own = (
        open_decoders(TalkOptions(**options, context_length=CONTEXT_LENGTH, max_sequences=NUM_SEQUENCES))
        for options in (target.reference_options, target.options)
    )

    def run(decoders: list[TalkerDecoder]) -> Arrays:
        logits: Arrays = []
        for each in decoders:
            decode(each.runner, [list(range(length)) for length in (2, 15, 40)], 1, logits)
        return logits

    return compare(target, [each.runs_on for each in own], partial(run, own), run(exact), "a prefill of 3 sequences")


def whisper(target: Target) -> Comparison:
    checkpoints.write_whisper(target.folder)
    random = np.random.default_rng(0)
    samples, token_ids = (
        random.uniform(-1, 1, WINDOW_SAMPLES).astype(np.float32),
        random.integers(256, size=200).tolist(),
    )

    def run(model: Whisper) -> Arrays:
        encoded = model.encode(log_mel(samples, model.mel_filters))
        sequence, passes = Decoder(model, encoded), [token_ids, *([each] for each in token_ids[:_WHISPER_STEPS])]
        return [*map(sequence.logits_after, passes), Decoder(model, encoded).alignment(token_ids[:20])]

    exact, own = (load_whisper(HearOptions(**options)) for options in (target.reference_options, target.options))
    work = f"a window, {_WHISPER_STEPS} decode steps and an alignment"
    return compare(target, own.description.runs_on, partial(run, own), run(exact), work)
