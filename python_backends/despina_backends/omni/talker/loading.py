"""Open a talker's graphs on its device, and start an engine on them."""

import json
from pathlib import Path

from msgspec import structs

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.llm.batching import EngineSetup
from despina_backends.llm.loading import graph_runner, host_setup
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.runners.base import Runner
from despina_backends.omni.talker.engine import TalkerEngine
from despina_backends.omni.talker.families import talker_family
from despina_backends.omni.talker.predictor import CodePredictor
from despina_backends.omni.talker.spec import SPEAKERS_FILE, TalkOptions, talker_specs
from despina_backends.runtime.cpu import find_cpu_graph
from despina_backends.runtime.placement import Placement, place
from despina_backends.runtime.spec import GraphSpec


def load_talker(own: TalkOptions) -> TalkerEngine:
    checkpoint, placement = find_checkpoint(own.checkpoint), place(own)
    options = EngineOptions(**structs.asdict(own) | {"context_length": None, "draft_tokens": 0})
    family, (spec, *others) = talker_family(checkpoint)(checkpoint), talker_specs(checkpoint, own.context_length)
    runner, setup, folder = _open(spec, placement, options)
    runs_on, predictor = [placement.report("talk", runner.name, runner.precision)], None
    for each in others:
        predictor = CodePredictor(_open(each, placement, options)[0], family.codes)
    speakers = json.loads((folder / SPEAKERS_FILE).read_bytes())
    return TalkerEngine(runner, predictor, family, speakers, options, setup, runs_on)


def _open(spec: GraphSpec, placement: Placement, options: EngineOptions) -> tuple[Runner, EngineSetup, Path]:
    graph = find_cpu_graph(spec, placement.cpu_precision)
    runner = graph_runner(graph, options)
    return runner, host_setup(runner, None, options), graph.folder
