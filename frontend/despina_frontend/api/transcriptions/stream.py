"""Collect a transcript window by window, and write it as events, JSON, text or subtitles."""

import html
import math
from typing import NotRequired

from typing_extensions import TypedDict

from despina_frontend.api.transcriptions.schema import TranscriptionForm
from despina_frontend.http.body import Body
from despina_wire.asr import Segment, TokenLogprob, Transcribed
from despina_wire.events import Usage

TEXT_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
"""The response formats that are not JSON."""

_SEGMENT_FIELDS = [name for name in Segment.__struct_fields__ if name not in ("words", "logprobs")]


class TranscriptionReply(TypedDict):
    """`verbose_json` adds the fields after `usage`."""

    text: str
    usage: Body
    language: NotRequired[str]
    duration: NotRequired[float]
    segments: NotRequired[list[Body]]
    words: NotRequired[list[Body]]


class Transcript:
    def __init__(self, form: TranscriptionForm) -> None:
        self._form = form
        self._segments: list[Segment] = []
        self._latest = Transcribed(0.0)

    def add(self, window: Transcribed) -> list[Body]:
        """Returns its deltas, which join to the whole text."""
        self._latest, deltas = window, []
        for segment in window.segments:
            text = segment.text.rstrip() if self._segments else segment.text.strip()
            deltas.append({"type": "transcript.text.delta", "delta": text} | self._logprobs([segment]))
            self._segments.append(segment)
        return deltas

    def last_body(self, tokens: Usage | None) -> Body:
        """A stream's last event, or the whole reply. A format that is not JSON is in its `text`.

        `tokens` are given for a model that reads sound as tokens.
        """
        counts = _token_counts(tokens) if tokens else {"type": "duration"}
        usage = {"usage": counts | {"seconds": math.ceil(self._latest.seconds)}}
        if self._form.stream:
            return {"type": "transcript.text.done"} | self._plain() | (usage if tokens else {})
        match self._form.response_format:
            case "json":
                return self._plain() | usage
            case "verbose_json":
                return self._verbose() | usage
            case "text":
                return {"text": f"{self._text()}\n"}
            case "srt":
                return {"text": "".join(f"{n}\n{_cue(each, ',')}" for n, each in enumerate(self._segments, 1))}
            case "vtt":
                return {"text": "WEBVTT\n\n" + "".join(_cue(each, ".", is_markup=True) for each in self._segments)}

    def _plain(self) -> Body:
        body: Body = {"text": self._text()} | self._logprobs(self._segments)
        if not self._form.translates:
            body["languages"] = [{"code": self._latest.language}] if self._latest.language else []
        return body

    def _text(self) -> str:
        return "".join(segment.text.rstrip() for segment in self._segments).strip()

    def _logprobs(self, segments: list[Segment]) -> Body:
        tokens = [token for segment in segments for token in segment.logprobs]
        return {"logprobs": [_logprob(token) for token in tokens]} if self._form.include else {}

    def _verbose(self) -> Body:
        body: Body = {
            "task": "translate" if self._form.translates else "transcribe",
            "language": "english" if self._form.translates else self._latest.language_name or "unknown",
            "duration": self._latest.seconds,
            "text": self._text(),
            "segments": [
                {"id": index} | {name: getattr(segment, name) for name in _SEGMENT_FIELDS}
                for index, segment in enumerate(self._segments)
            ],
        }
        if self._form.with_words:
            body["words"] = [word for segment in self._segments for word in segment.words]
        return body


def _token_counts(usage: Usage) -> Body:
    audio_tokens = usage.prompt_audio_tokens
    return {
        "type": "tokens",
        "input_tokens": usage.prompt_tokens,
        "input_token_details": {"text_tokens": usage.prompt_tokens - audio_tokens, "audio_tokens": audio_tokens},
        "output_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _logprob(token: TokenLogprob) -> Body:
    return {"token": token.utf8.decode(errors="replace"), "logprob": token.logprob, "bytes": list(token.utf8)}


def _cue(segment: Segment, decimal_mark: str, *, is_markup: bool = False) -> str:
    """A blank line or an arrow in its text would start another cue."""
    text = " ".join(segment.text.split())
    text = html.escape(text, quote=False) if is_markup else text.replace("-->", "\u2192")
    return f"{_timestamp(segment.start, decimal_mark)} --> {_timestamp(segment.end, decimal_mark)}\n{text}\n\n"


def _timestamp(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"
