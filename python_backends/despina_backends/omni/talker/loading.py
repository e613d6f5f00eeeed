"""Open a talker's graphs on its device, and start an engine on them."""

import json
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.llm.batching import EngineSetup
from despina_backends.llm.loading import device_setup, graph_runner, host_setup
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.runners.base import Runner
from despina_backends.omni.talker import PREDICTOR_CONTEXT, SPEAKER_IDS_FILE
from despina_backends.omni.talker.engine import TalkerEngine
from despina_backends.omni.talker.families import talker_family
from despina_backends.omni.talker.predictor import CodePredictor
from despina_backends.omni.talker.spec import TalkOptions, talker_context, talker_specs
from despina_backends.runtime.cpu import find_cpu_graph
from despina_backends.runtime.placement import place
from despina_backends.runtime.spec import GraphSpec
from despina_wire.base import RunsOn


@dataclass(frozen=True)
class Decoder:
    runner: Runner
    setup: EngineSetup
    options: EngineOptions
    folder: Path
    runs_on: RunsOn


def load_talker(options: TalkOptions) -> TalkerEngine:
    checkpoint, decoders = find_checkpoint(options.checkpoint), open_decoders(options)
    family, talker = talker_family(checkpoint)(checkpoint), decoders[0]
    predictor = CodePredictor(decoders[1].runner, family.codes) if decoders[1:] else None
    speakers, runs_on = json.loads((talker.folder / SPEAKER_IDS_FILE).read_bytes()), [each.runs_on for each in decoders]
    return TalkerEngine(talker.runner, predictor, family, speakers, talker.options, talker.setup, runs_on)


def open_decoders(own: TalkOptions) -> list[Decoder]:
    """The talker's, and its code predictor's if it has one."""
    checkpoint = find_checkpoint(own.checkpoint)
    spec, *others = talker_specs(checkpoint, own.context_length)
    shared = {name: value for name, value in structs.asdict(own).items() if name in EngineOptions.__struct_fields__}
    options = structs.replace(EngineOptions(**shared), context_length=None, draft_tokens=0)
    context = talker_context(checkpoint, own.context_length)
    talker = _open("talk", spec, options, context, own.device_cache_mb)
    options = structs.replace(options, max_sequences=talker.runner.num_slots, prefix_cache_mb=0)
    return [talker, *(_open("talk.predictor", each, options, PREDICTOR_CONTEXT) for each in others)]


def _open(
    name: str, spec: GraphSpec, options: EngineOptions, device_context: int, device_cache_mb: int | None = None
) -> Decoder:
    """Its export, or else its CPU graph."""
    placement = place(options)
    if placement.can_run_exports():
        from despina_backends.llm.runners.device.loading import exported_runner  # It imports torch.

        on_device = structs.replace(options, kv_cache_mb=device_cache_mb).for_device()
        if (loaded := exported_runner(spec, placement, on_device, device_context)) and loaded.folder:
            runs_on = placement.report(name, loaded.runner.name, loaded.runner.precision)
            return Decoder(loaded.runner, device_setup(loaded.runner, loaded.budget), on_device, loaded.folder, runs_on)
    graph = find_cpu_graph(spec, placement.cpu_precision)
    runner, runs_on = graph_runner(graph, options), placement.report(name, graph.runner, graph.precision, "cpu")
    return Decoder(runner, host_setup(runner, None, options), options, graph.folder, runs_on)
