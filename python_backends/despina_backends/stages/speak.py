"""The TTS stage: speaks a whole text, or a chat's reply while it is written."""

from despina_backends.stages.speech import SpeechStage
from despina_backends.tts.engine import TTSEngine
from despina_backends.tts.kind import SpeakOptions


class SpeakStage(SpeechStage[SpeakOptions]):
    options_type = SpeakOptions
    load_engine = TTSEngine
