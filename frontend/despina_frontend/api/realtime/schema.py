"""What a client sends: a session's settings, a response's, conversation items, and the events that carry them."""

from typing import Annotated, Literal, Self

import msgspec
from pydantic import BeforeValidator, Field, model_validator

from despina_frontend.api.generation import TOOL_NAME_PATTERN, ReasoningEffort, ToolChoiceMode, ToolParameters
from despina_frontend.api.schema import Count, FieldError, Items, JsonObject, Schema, one_of, parse, unsupported_field
from despina_frontend.http.body import Body
from despina_wire.asr import TranscriptionParams
from despina_wire.errors import RequestError
from despina_wire.requests import MAX_TOOLS, Tool

DEFAULT_INSTRUCTIONS = "You are a helpful voice assistant. Answer in one to three short sentences, in plain words."
MAX_SETTINGS_BYTES = 1 << 20
"""As JSON. They are read again at each pause in speech."""

Id = Annotated[str, Field(min_length=1, max_length=128)]
_Name = Annotated[str, Field(max_length=256)]
_Language = Annotated[str, Field(max_length=64)]
_ToolName = Annotated[str, Field(pattern=TOOL_NAME_PATTERN)]
_Voice = Annotated[_Name, BeforeValidator(lambda given: given.get("id") if isinstance(given, dict) else given)]


class AudioFormat(Schema):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None

    @model_validator(mode="after")
    def _check_rate(self) -> Self:
        if self.rate not in (None, self.sample_rate):
            raise FieldError(f"must be {self.sample_rate} for {self.type}", "rate")
        self.rate = self.sample_rate if self.type == "audio/pcm" else None
        return self

    @property
    def sample_rate(self) -> int:
        return 24_000 if self.type == "audio/pcm" else 8_000


class Transcription(Schema):
    model: _Name = ""
    language: _Language | None = None
    languages: Annotated[Items[_Language], Field(max_length=128)] | None = None
    prompt: str | None = None
    keywords: Annotated[Items[_Name], Field(max_length=256)] | None = None

    def to_wire(self, with_logprobs: bool) -> TranscriptionParams:
        return TranscriptionParams(
            language=self.language or "",
            languages=self.languages or [],
            prompt=self.prompt or "",
            keywords=self.keywords or [],
            with_logprobs=with_logprobs,
            pool_padding=True,
        )


class ServerVad(Schema):
    type: Literal["server_vad"] = "server_vad"
    create_response: bool = True
    interrupt_response: bool = True
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5
    prefix_padding_ms: Annotated[int, Field(ge=0, le=10_000)] = 300
    silence_duration_ms: Annotated[int, Field(ge=0, le=60_000)] = 500
    idle_timeout_ms: Annotated[int, Field(ge=1000, le=600_000)] | None = None


class SemanticVad(Schema):
    type: Literal["semantic_vad"]
    create_response: bool = True
    interrupt_response: bool = True
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"


TurnDetection = Annotated[
    ServerVad | SemanticVad, one_of(lambda given: SemanticVad if given.get("type") == "semantic_vad" else ServerVad)
]


class AudioInput(Schema):
    format: AudioFormat = AudioFormat()
    transcription: Transcription | None = None
    turn_detection: TurnDetection | None = None


class AudioOutput(Schema):
    format: AudioFormat = AudioFormat()
    voice: _Voice = "alloy"
    speed: Annotated[float, Field(ge=0.25, le=4)] = 1.0


class AudioSettings(Schema):
    input: AudioInput = AudioInput()
    output: AudioOutput = AudioOutput()


class _NoMcp(Schema):
    type: Literal["function"] = "function"

    @model_validator(mode="before")
    @classmethod
    def _refuse_mcp(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("type") == "mcp":
            raise unsupported_field("calling MCP servers", "type")
        return given


class FunctionTool(_NoMcp):
    name: _ToolName
    description: str = ""
    parameters: ToolParameters = {}

    def to_wire(self) -> Tool:
        return Tool(name=self.name, description=self.description, parameters=self.parameters)


class NamedFunction(_NoMcp):
    name: str


class Reasoning(Schema):
    effort: ReasoningEffort | None = None


class ReplySettings(Schema):
    # What a session sets for every response, and a response may set for itself.
    instructions: str = DEFAULT_INSTRUCTIONS
    output_modalities: Annotated[Items[Literal["text", "audio"]], Field(min_length=1, max_length=2)] = ["audio"]
    max_output_tokens: Annotated[Count, Field(ge=1)] | Literal["inf"] = "inf"
    tools: Annotated[Items[FunctionTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoiceMode | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning | None = None
    """Without it a model does not reason, since the listener would wait for that."""
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    audio: AudioSettings = AudioSettings()

    @property
    def is_spoken(self) -> bool:
        return "audio" in self.output_modalities

    @property
    def num_bytes(self) -> int:
        return len(self.model_dump_json())


class TokenLimits(Schema):
    post_instructions: Count | None = None


class RetentionRatio(Schema):
    type: Literal["retention_ratio"]
    retention_ratio: Annotated[float, Field(ge=0, le=1)]
    token_limits: TokenLimits = TokenLimits()


class SessionSettings(ReplySettings):
    table = "realtime_session"

    type: Literal["realtime", "transcription"] = "realtime"
    model: _Name = ""
    include: Items[Literal["item.input_audio_transcription.logprobs"]] = []
    truncation: Literal["auto", "disabled"] | RetentionRatio = "auto"
    return_stage_metrics: bool = False
    """Adds `metrics` and `timings` to each `response.done` event."""

    def updated(self, changes: Body) -> "SessionSettings":
        merged = _merged(self.model_dump(), changes)
        _check_size(merged, "session")
        return parse(SessionSettings, merged, "session")

    def body(self, default_model: str) -> Body:
        shown = self.model_dump(exclude_none=True, exclude=set() if self.return_stage_metrics else _UNASKED)
        shown["audio"]["input"] = dict.fromkeys(_NULL_IS_OFF) | shown["audio"]["input"]
        if self.type == "realtime":
            return shown | {"object": "realtime.session", "model": self.model or default_model}
        audio = {"input": shown["audio"]["input"]}
        return {"type": self.type, "object": "realtime.transcription_session", "audio": audio, "include": self.include}


_UNASKED = {"return_stage_metrics"}
_NULL_IS_OFF = ("transcription", "turn_detection")
_NULL_CLEARS = (*_NULL_IS_OFF, "temperature", "reasoning")


def _check_size(settings: Body, param: str) -> None:
    if len(msgspec.json.encode(settings)) > MAX_SETTINGS_BYTES:
        raise RequestError(
            f"The settings in '{param}' are larger than {MAX_SETTINGS_BYTES >> 20} MiB.", param, status=413
        )


def _merged(current: Body, changes: Body) -> Body:
    """`audio` and its two halves change field by field. Any other value is replaced whole."""
    merged = dict(current)
    for name, value in changes.items():
        if name in ("audio", "input", "output") and isinstance(value, dict) and name in current:
            merged[name] = _merged(current[name], value)
        elif value is not None or name in _NULL_CLEARS:
            merged[name] = value
    return merged


class ContentPart(Schema):
    type: Literal["input_text", "input_audio", "input_image", "output_text", "output_audio", "text"]
    text: str | None = None
    audio: str | None = None
    transcript: str | None = None
    image_url: str | None = None
    detail: Literal["auto", "low", "high"] = "auto"

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        needed = {"input_image": "image_url", "input_audio": "audio", "output_audio": "transcript"}.get(
            self.type, "text"
        )
        if getattr(self, needed) is None and not (self.type == "input_audio" and self.transcript is not None):
            raise FieldError("is required", needed)
        return self

    def body(self) -> Body:
        """Without its file."""
        kept = {"input_image": "detail", "input_audio": "transcript", "output_audio": "transcript"}.get(
            self.type, "text"
        )
        return self.model_dump(include={"type", kept})


class MessageItem(Schema):
    type: Literal["message"] = "message"
    id: Id | None = None
    role: Literal["system", "user", "assistant"]
    content: Annotated[Items[ContentPart], Field(max_length=64)]

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        prefix = {"system": "input_text", "user": "input_", "assistant": "output_"}[self.role]
        for index, part in enumerate(self.content):
            if part.type == "text":
                part.type = "output_text" if self.role == "assistant" else "input_text"
            if not part.type.startswith(prefix):
                raise FieldError(f"cannot be {part.type} where the role is {self.role}", f"content[{index}].type")
        return self


class FunctionCallItem(Schema):
    type: Literal["function_call"]
    id: Id | None = None
    call_id: Id | None = None
    name: _ToolName
    arguments: str


class FunctionOutputItem(Schema):
    type: Literal["function_call_output"]
    id: Id | None = None
    call_id: Id
    output: str


class ItemReference(Schema):
    type: Literal["item_reference"]
    id: Id


def _item_schema(given: JsonObject) -> type[Schema]:
    kind = given.get("type")
    if str(kind).startswith("mcp_"):
        raise unsupported_field("calling MCP servers", "type")
    if kind == "function_call":
        return FunctionCallItem
    return FunctionOutputItem if kind == "function_call_output" else MessageItem


NewItem = MessageItem | FunctionCallItem | FunctionOutputItem
_InputItem = Annotated[
    NewItem | ItemReference,
    one_of(lambda given: ItemReference if given.get("type") == "item_reference" else _item_schema(given)),
]


class ResponseSettings(ReplySettings):
    table = "realtime_response"

    conversation: Literal["auto", "none"] = "auto"
    input: Annotated[Items[_InputItem], Field(max_length=1024)] | None = None
    metadata: Annotated[dict[str, Annotated[str, Field(max_length=512)]], Field(max_length=16)] | None = None

    @staticmethod
    def of(session: SessionSettings, changes: Body) -> "ResponseSettings":
        inherited = session.model_dump(include=set(ReplySettings.model_fields))
        merged = _merged(inherited, changes)
        if isinstance(audio := changes.get("audio"), dict) and audio.get("input") is not None:
            raise RequestError("'response.audio.input' can only be set for the session.", "response.audio.input")
        if changes:
            _check_size(merged | {"input": None}, "response")
        return parse(ResponseSettings, merged, "response")


class ClientEvent(Schema):
    type: str
    event_id: Annotated[str, Field(max_length=512)] | None = None


class SessionUpdate(Schema):
    session: JsonObject


class AudioAppend(Schema):
    audio: str


class ItemCreate(Schema):
    item: Annotated[NewItem, one_of(_item_schema)]
    previous_item_id: Id | None = None


class ItemEvent(Schema):
    item_id: Id


class ItemTruncate(ItemEvent):
    content_index: Literal[0] = 0
    audio_end_ms: Count


class ResponseCreate(Schema):
    response: JsonObject = {}


class ResponseCancel(Schema):
    response_id: Id | None = None


class ExpiresAfter(Schema):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Field(ge=10, le=7200)] = 600


class ClientSecretRequest(Schema):
    expires_after: ExpiresAfter = ExpiresAfter()
    session: JsonObject = {}
    """The settings that its sessions start with, as in a `session.update` event."""
