"""Transcribe one recording, window by window."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from despina_backends.asr.alignment import UNSPACED_LANGUAGES, timed_words, token_times
from despina_backends.asr.decoding import DecodingResult, DecodingTask, has_words, logsumexp
from despina_backends.asr.features import (
    FRAME_SAMPLES,
    FRAMES_PER_POSITION,
    FRAMES_PER_SECOND,
    WINDOW_SAMPLES,
    Features,
    first_activity,
    log_mel,
    pauses,
)
from despina_backends.asr.model import Decoder, Encoded, Whisper
from despina_backends.asr.window import Span, Window, split_at_timestamps
from despina_backends.media.audio import SAMPLE_RATE, Samples
from despina_wire.asr import Segment, TokenLogprob, Transcribed, TranscriptionParams
from despina_wire.errors import RequestError

_MARGIN_FRAMES = FRAMES_PER_SECOND // 2
_MAX_LEAD_FRAMES = FRAMES_PER_SECOND
"""Whisper's first timestamp cannot be later, so a longer pause is skipped before the window is decoded."""
_OVERHANG_FRAMES = FRAMES_PER_SECOND // 5
"""How far a segment's last word may reach into the next."""
_OVERLAP_FRAMES = 3 * FRAMES_PER_SECOND
"""The end of a window without speech is decoded again, as it may hold too little of a first word to tell."""
_PART_FRAMES = 10 * FRAMES_PER_SECOND
"""The length of the parts that a window is split into, if it must be decoded again."""


class Transcriber:
    def __init__(self, whisper: Whisper, params: TranscriptionParams, check_cancelled: Callable[[], None]) -> None:
        """Refuse what this model cannot do. `check_cancelled` is called between passes, and raises to end the work."""
        self._whisper, self._tokenizer, self._params = whisper, whisper.tokenizer, params
        if params.translate and not self._tokenizer.is_multilingual:
            raise RequestError("This model knows only English, so it cannot translate.", "model")
        if params.with_words and not whisper.shape.can_align:
            message = "'timestamp_granularities' cannot hold 'word': this checkpoint names no alignment heads."
            raise RequestError(message, "timestamp_granularities")
        self._candidates = self._tokenizer.candidate_languages(params)
        self._language = self._candidates[0] if len(self._candidates) == 1 else ""
        self._prompt_tokens = self._tokenizer.prompt_tokens(params)
        # At temperature 0 the fallbacks are seeded too, so a recording always gives one transcript.
        seed = 0 if params.seed is None and not params.temperature else params.seed
        random = np.random.default_rng(None if seed is None else seed % 2**64)
        self._task = DecodingTask(whisper, params.temperature, random, check_cancelled)
        self._seek = 0
        """Where the window starts, in frames."""
        self._cuts: list[int] = []
        """The frames at which the coming windows must end, the nearest last."""
        self._open_at: int | None = None
        """The frame at which a window left a segment open, since its own end cut that off."""

    def windows(self, audio: Iterator[Samples]) -> Iterator[tuple[Transcribed, bool]]:
        """Yield each window's event, and whether it is the last. No state of the model is kept between windows."""
        buffer: Samples = np.zeros(0, np.float32)
        is_done = False
        while not is_done:
            while len(buffer) <= WINDOW_SAMPLES and (more := next(audio, None)) is not None:
                buffer = np.concatenate([buffer, more])
            while self._cuts and self._cuts[-1] <= self._seek:
                self._cuts.pop()
            size = (self._cuts[-1] - self._seek) * FRAME_SAMPLES if self._cuts else WINDOW_SAMPLES
            is_whole = bool(self._cuts) or len(buffer) <= size
            segments, num_frames = self._transcribe_window(buffer[:size], is_whole)
            num_samples = min(num_frames * FRAME_SAMPLES, len(buffer))
            seconds = (self._seek * FRAME_SAMPLES + num_samples) / SAMPLE_RATE
            buffer, is_done = buffer[num_samples:], num_samples == len(buffer)
            self._seek += num_frames
            name = self._tokenizer.language_names.get(self._language, "")
            yield Transcribed(seconds, segments, self._language, name), is_done

    def _transcribe_window(self, samples: Samples, is_whole: bool) -> tuple[list[Segment], int]:
        """Return its segments, and how many frames to advance. `is_whole` says that its end cuts no speech off."""
        features, num_frames = log_mel(samples, self._whisper.mel_filters), math.ceil(len(samples) / FRAME_SAMPLES)
        nothing: tuple[list[Segment], int] = [], num_frames if is_whole else num_frames - _OVERLAP_FRAMES
        if (lead := first_activity(features[:num_frames])) is None:
            return nothing
        if lead > _MAX_LEAD_FRAMES:
            return [], lead - _MARGIN_FRAMES
        encoded = self._whisper.encode(features, self._params.pool_padding)
        language, no_speech_prob = self._detect_language(encoded)
        sot_sequence = self._tokenizer.sot_sequence(language, self._params.translate)
        is_mid_speech = self._open_at == self._seek
        window = Window(self._task, samples, features[:num_frames], encoded, is_mid_speech)
        result = window.decode(self._prompt_tokens, sot_sequence, no_speech_prob)
        if isinstance(result, str):
            return nothing if result == "silence" else self._split(window.features)
        spans, advance = split_at_timestamps(result.token_ids, self._tokenizer.first_timestamp, num_frames, is_whole)
        if not is_whole and spans[-1].tokens.stop < len(result.token_ids):
            self._open_at = self._seek + advance
        spans = self._drop_silent(result, spans, window.features)
        segments = [self._segment(result, span, no_speech_prob) for span in spans]
        segments = [each for each in segments if has_words(each.text)]
        if segments:
            self._language = language
            if self._params.with_words:
                self._add_words(segments, encoded, sot_sequence, num_frames)
        return segments, advance

    def _split(self, features: Features) -> tuple[list[Segment], int]:
        """Advance by nothing, and make the next windows end at this one's pauses."""
        cuts = pauses(features, max(2, round(len(features) / _PART_FRAMES)))
        self._cuts += [self._seek + each for each in reversed(cuts)]
        return [], 0

    def _drop_silent(self, result: DecodingResult, spans: list[Span], features: Features) -> list[Span]:
        """Drop spans in silence, unless only their times are wrong: they are new, likely, and audio follows."""
        trimmed = [_trimmed_to_activity(features, span) for span in spans]
        texts = [self._tokenizer.text(result.token_ids[span.tokens]) for span in spans]
        return [
            trimmed[index] or span
            for index, span in enumerate(spans)
            if trimmed[index]
            or (any(trimmed[index:]) and texts.count(texts[index]) == 1 and result.is_sure_of(span.tokens))
        ]

    def _detect_language(self, encoded: Encoded) -> tuple[str, float]:
        """Return the language and the probability of no speech. The prompt is left out, as it would sway both."""
        tokenizer = self._tokenizer
        logits = Decoder(self._whisper, encoded).logits_after([tokenizer.start])
        language = self._language or max(self._candidates, key=lambda code: float(logits[tokenizer.languages[code]]))
        return language, math.exp(logits[tokenizer.no_speech] - logsumexp(logits))

    def _segment(self, result: DecodingResult, span: Span, no_speech_prob: float) -> Segment:
        tokenizer, token_ids = self._tokenizer, result.token_ids[span.tokens]
        scored = zip(token_ids, result.logprobs[span.tokens], strict=True) if self._params.with_logprobs else ()
        return Segment(
            seek=self._seek,
            start=(self._seek + span.start) / FRAMES_PER_SECOND,
            end=(self._seek + span.end) / FRAMES_PER_SECOND,
            text=tokenizer.text(token_ids),
            tokens=token_ids,
            temperature=result.temperature,
            avg_logprob=result.avg_logprob,
            compression_ratio=result.compression_ratio,
            no_speech_prob=no_speech_prob,
            logprobs=[
                TokenLogprob(tokenizer.bytes_of(each), logprob) for each, logprob in scored if each < tokenizer.end
            ],
        )

    def _add_words(self, segments: list[Segment], encoded: Encoded, sot_sequence: list[int], num_frames: int) -> None:
        tokenizer = self._tokenizer
        texts = [[each for each in segment.tokens if each < tokenizer.end] for segment in segments]
        read = [*sot_sequence, tokenizer.no_timestamps, *(each for text in texts for each in text)]
        alignment = Decoder(self._whisper, encoded).alignment(read)
        times = token_times(alignment[:, len(sot_sequence) :, : num_frames // FRAMES_PER_POSITION])
        times += self._seek / FRAMES_PER_SECOND
        is_spaced = self._params.translate or self._language not in UNSPACED_LANGUAGES
        for segment, text in zip(segments, texts, strict=True):
            own, times = times[: len(text) + 1].clip(segment.start, segment.end), times[len(text) :]
            segment.words = timed_words([tokenizer.bytes_of(each) for each in text], own, is_spaced)


def _trimmed_to_activity(features: Features, span: Span) -> Span | None:
    """Whisper may go on writing into silence, and may start a segment where the pause before it starts."""
    if first_activity(features[max(0, span.start - _MARGIN_FRAMES) : span.end + _MARGIN_FRAMES]) is None:
        return None
    start = span.start + _OVERHANG_FRAMES
    lead = first_activity(features[start : span.end]) or 0
    return replace(span, start=start + lead - _MARGIN_FRAMES) if lead > _MAX_LEAD_FRAMES else span
