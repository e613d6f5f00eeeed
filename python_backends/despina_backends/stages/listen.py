"""The stage that runs an omni model's audio encoder, between `prompt` and `see`."""

from despina_backends.omni.audio.engine import ListenEngine
from despina_backends.omni.audio.spec import ListenOptions
from despina_backends.stages.adapter import EngineStage


class ListenStage(EngineStage[ListenOptions]):
    options_type = ListenOptions
    is_last = False
    load_engine = ListenEngine
