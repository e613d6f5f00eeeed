"""The `parameters` of a language model's stages."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from despina_backends.core.options import DeviceOptions, Positive
from despina_backends.llm.models.shapes import MAX_PREFILL_WIDTH, MAX_ROWS
from despina_wire.base import Record

ContextLength = Annotated[int, Meta(ge=2)]

STEP_TOKENS = 128
"""The default on a CPU."""
_HOST_SEQUENCES = 32


class PromptOptions(Record, kw_only=True):
    """The `parameters` of the prompt stage."""

    checkpoint: str
    context_length: ContextLength | None = None
    trust_request_chat_template: bool = False
    exclude_tools_when_tool_choice_none: bool = True
    engine_url: str = ""


class EngineOptions(DeviceOptions, kw_only=True):
    """The `parameters` of the generate stage."""

    context_length: ContextLength | None = None
    max_sequences: Positive | None = None
    max_queued: Annotated[int, Meta(ge=0)] = 256
    global_priority: bool = False
    """Whether `priority` also puts one owner's work before another's."""
    step_tokens: Positive | None = None
    draft_tokens: Annotated[int, Meta(ge=0, le=64)] = 15
    draft_model: str = ""
    """The checkpoint of a small model that proposes them."""
    kv_cache_mb: Positive | None = None
    prefix_cache_mb: Annotated[int, Meta(ge=0)] | None = None
    lora: str = ""
    """Adapters, one NAME=PATH on each line."""
    default_mm_loras: str = ""
    """One MODALITY=NAME on each line: the adapter for a prompt with an image, a video or audio, if it names none."""
    engine_url: str = ""
    """A vLLM server that gives the tokens, so that no weights are loaded here."""
    engine_model: str = ""
    """The model's name there, if it serves several."""

    @property
    def num_sequences(self) -> int:
        return self.max_sequences or _HOST_SEQUENCES

    def for_device(self) -> "EngineOptions":
        """With a device's defaults."""
        num_sequences, step_tokens = self.max_sequences or MAX_ROWS, self.step_tokens or MAX_PREFILL_WIDTH
        return replace(self, max_sequences=num_sequences, step_tokens=step_tokens)
