"""Choose one of a checkpoint's speakers by its own name, or by one of OpenAI's."""

from collections.abc import Collection

from despina_wire.errors import RequestError
from despina_wire.tts import HIGH_VOICES, LOW_VOICES

_HIGH_SPEAKERS, _LOW_SPEAKERS = ("chelsie",), ("ethan", "aiden")
"""The published ones."""


def find_speaker(voice: str, speakers: Collection[str], default: str) -> str:
    """As the checkpoint spells it."""
    own, wanted = {name.lower(): name for name in speakers}, voice.lower()
    if wanted in own:
        return own[wanted]
    for names, fitting in ((("", "default"), (default,)), (HIGH_VOICES, _HIGH_SPEAKERS), (LOW_VOICES, _LOW_SPEAKERS)):
        if wanted in names:
            choices = [own[name] for name in fitting if name in own] or list(speakers)
            return choices[names.index(wanted) % len(choices)]
    message = f"The model has no voice '{voice}'; use {', '.join(speakers)}, or one of OpenAI's names."
    raise RequestError(message, "audio.voice")
