"""The `turn_detection` kind of model: Silero VAD, and Smart Turn if a checkpoint of it is named."""

from pathlib import Path
from typing import Never

from despina_backends.core.checkpoint import find_config
from despina_backends.core.kind import ModelKind, Prepared, StageSpec
from despina_wire.base import Record
from despina_wire.errors import SetupError

SILERO = "silero-vad"
"""As a checkpoint, it stands for the VAD alone, whose weights come in the package of this name."""
SMART_TURN_FILE = "smart-turn-v3.2-cpu.onnx"

_VAD_BYTES = 2 << 20


class DetectTurnOptions(Record, kw_only=True):
    checkpoint: str = SILERO


def find_smart_turn(source: str) -> Path | None:
    return None if source == SILERO else find_config(source, [SMART_TURN_FILE]).folder / SMART_TURN_FILE


def _prepare(source: str, _parameters: dict[str, str]) -> Prepared:
    if graph := find_smart_turn(source):
        return Prepared(str(graph.parent), _VAD_BYTES + graph.stat().st_size)
    return Prepared(source, _VAD_BYTES)


def _graph_specs(_source: str, _context_length: int | None) -> list[Never]:
    raise SetupError("A turn detector has no graph to export: it comes as one, and runs on the CPU.")


TURN_DETECTION = ModelKind(
    name="turn_detection",
    description="Smart Turn",
    matches=lambda checkpoint: (checkpoint.folder / SMART_TURN_FILE).is_file(),
    marker_files=(SMART_TURN_FILE,),
    stages=(
        StageSpec(
            "detect_turn", "despina_backends.stages.detect_turn:DetectTurnStage", DetectTurnOptions, is_probed=False
        ),
    ),
    jobs=("turn_detection",),
    optional_jobs=("end_of_turn",),
    prepare=_prepare,
    graph_specs=_graph_specs,
    gpu_estimate_bytes=0,
)
