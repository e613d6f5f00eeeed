"""An omni model's last stage: turns its talker's codes into sound, while they are written."""

from despina_backends.omni.vocoder.engine import VocodeEngine
from despina_backends.omni.vocoder.spec import VocodeOptions
from despina_backends.stages.speech import SpeechStage


class VocodeStage(SpeechStage[VocodeOptions]):
    options_type = VocodeOptions
    follows_answer = True
    load_engine = VocodeEngine
