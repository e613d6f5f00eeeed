"""What a thinker tells its talker. Each batch of its events is led by `SpokenReply`, which names the reply."""

from despina_backends.llm.task import Tile
from despina_wire.base import BaseEvent, Record
from despina_wire.packing import Blob


class TalkerPrompt(BaseEvent, tag="talkerprompt"):
    """It comes with `Accepted`."""

    token_ids: list[int]
    tiles: list[Tile]
    """Without their embeddings."""
    cache_salt: str
    seed: int | None
    priority: int


class PromptStates(Record, tag_field="job", tag="states"):
    """More of the prompt's hidden states, before the first `SpokenTokens`. They are too large to be an event."""

    reply: str
    rows: Blob
    """[positions, hidden] in float32."""


class SpokenTokens(BaseEvent, tag="spokentokens"):
    """More of one choice's answer."""

    choice: int
    token_ids: list[int] = []
    states: bytes = b""
    """[tokens, hidden] in float32, if the talker reads them."""
    is_last: bool = False
