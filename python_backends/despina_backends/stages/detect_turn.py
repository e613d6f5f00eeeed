"""The stage that detects speech, and the end of a speaker's turn."""

from despina_backends.stages.adapter import EngineStage
from despina_backends.turn.engine import TurnEngine
from despina_backends.turn.kind import DetectTurnOptions


class DetectTurnStage(EngineStage[DetectTurnOptions]):
    options_type = DetectTurnOptions
    load_engine = TurnEngine
