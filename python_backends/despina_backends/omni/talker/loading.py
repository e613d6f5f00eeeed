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
from despina_backends.runtime.placement import Placement, place
from despina_backends.runtime.spec import GraphSpec
from despina_wire.base import RunsOn


def load_talker(own: TalkOptions) -> TalkerEngine:
    checkpoint, placement = find_checkpoint(own.checkpoint), place(own)
    family, specs = talker_family(checkpoint)(checkpoint), talker_specs(checkpoint, own.context_length)
    shared = {name: value for name, value in structs.asdict(own).items() if name in EngineOptions.__struct_fields__}
    options, context = (
        EngineOptions(**shared | {"context_length": None, "draft_tokens": 0}),
        talker_context(checkpoint, own.context_length),
    )
    talker = _open(specs[0], placement, options, structs.replace(options, kv_cache_mb=own.device_cache_mb), context)
    runs_on, predictor = [talker.report("talk", placement)], None
    for spec in specs[1:]:
        options = structs.replace(options, max_sequences=talker.runner.num_slots, prefix_cache_mb=0)
        opened = _open(spec, placement := place(own), options, options, PREDICTOR_CONTEXT)
        predictor = CodePredictor(opened.runner, family.codes)
        runs_on.append(opened.report("talk.predictor", placement))
    speakers = json.loads((talker.folder / SPEAKER_IDS_FILE).read_bytes())
    return TalkerEngine(talker.runner, predictor, family, speakers, talker.options, talker.setup, runs_on)


@dataclass(frozen=True)
class _Decoder:
    runner: Runner
    setup: EngineSetup
    options: EngineOptions
    folder: Path
    device: str

    def report(self, name: str, placement: Placement) -> RunsOn:
        return placement.report(name, self.runner.name, self.runner.precision, self.device)


def _open(
    spec: GraphSpec, placement: Placement, on_host: EngineOptions, on_device: EngineOptions, device_context: int
) -> _Decoder:
    """Its export, or else its CPU graph."""
    if placement.can_run_exports():
        from despina_backends.llm.runners.device.loading import exported_runner  # It imports torch.

        options = on_device.for_device()
        if (loaded := exported_runner(spec, placement, options, device_context)) and loaded.folder:
            return _Decoder(
                loaded.runner, device_setup(loaded.runner, loaded.budget), options, loaded.folder, placement.device
            )
    graph = find_cpu_graph(spec, placement.cpu_precision)
    runner = graph_runner(graph, on_host)
    return _Decoder(runner, host_setup(runner, None, on_host), on_host, graph.folder, "cpu")
