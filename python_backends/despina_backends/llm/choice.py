"""One choice of a request: from a row of logits to a token, its text, and perhaps the end of the reply."""

from despina_backends.llm.detokenizer import Detokenizer, StopChecker, ends_in_a_loop
from despina_backends.llm.models.config import TextModel
from despina_backends.llm.runners.base import LogitsRow, on_host
from despina_backends.llm.sampler import Sampler, TokenBans, token_logprobs
from despina_backends.llm.structured_output import StructuredOutput
from despina_wire.events import Delta, FinishReason, Token
from despina_wire.sampling import Sampling


class BaseChoice:
    """`add` takes a token, wherever it was sampled, and returns what the reply gains by it."""

    def __init__(
        self,
        index: int,
        sampling: Sampling,
        model: TextModel,
        room: int,
        starts_text: bool,
        structured: StructuredOutput | None,
        drops_space: bool,
    ) -> None:
        """`room` is how many tokens the context has left."""
        self.index = index
        self._sampling = sampling
        self._vocabulary = model.vocabulary
        self.structured = structured
        self.max_tokens = room if sampling.max_tokens is None else min(room, sampling.max_tokens)
        self.end_ids = end_token_ids(sampling, model)
        shown = structured.marker_ids if structured else frozenset()
        if not sampling.skip_special_tokens:
            shown = model.vocabulary.special_ids
        self._detokenizer = Detokenizer(model.vocabulary, starts_text=starts_text, shown=shown, drops_space=drops_space)
        self._stops = StopChecker(sampling.stop, sampling.include_stop_str_in_output)
        self.token_ids: list[int] = []

    def add(self, token_id: int, scored: Token | None) -> Delta:
        """`scored` is the token with its logprobs, if `_reports_logprobs` says so."""
        delta = Delta(self.index)
        if scored or self._sampling.return_token_ids:
            delta.tokens = [scored or Token(token_id)]
        self._append(token_id, delta)
        self._settle_text(token_id, delta)
        return delta

    def finish(self, reason: FinishReason) -> Delta:
        """End the reply with no further token."""
        delta = Delta(self.index, finish_reason=reason)
        self._settle_text(None, delta)
        return delta

    def _append(self, token_id: int, delta: Delta) -> None:
        self.token_ids.append(token_id)
        if token_id in self.end_ids:
            delta.finish_reason = "stop"
            delta.stop_reason = token_id if token_id in self._sampling.stop_token_ids else None
            return
        text = self._detokenizer.add(token_id)
        if self.structured is None:
            delta.text = text
        else:
            self.structured.add(token_id, text, delta)
            delta.tokens = [] if self.structured.hides_last_token else delta.tokens
        if self.structured and self.structured.is_complete:
            delta.finish_reason = "stop"
        elif len(self.token_ids) >= self.max_tokens:
            delta.finish_reason = "length"
        elif self._is_looping():
            delta.finish_reason, delta.stop_reason = "length", "repetition_detected"

    def _settle_text(self, token_id: int | None, delta: Delta) -> None:
        """Release what was held back if the reply ends here, and cut the answer at a stop string."""
        if delta.finish_reason and self.structured:
            self.structured.finish(self._detokenizer.flush(), delta)
        elif delta.finish_reason:
            delta.text += self._detokenizer.flush()
        if len(self.token_ids) > self._sampling.min_tokens:
            delta.text = self._stops.add(delta.text)
            if token_id is not None and not self._stops.matched and delta.finish_reason != "tool_calls":
                delta.text += self._add_hidden_token(token_id)
        if self._stops.matched:
            delta.finish_reason, delta.stop_reason, delta.calls = "stop", self._stops.matched, []
        elif delta.finish_reason or delta.calls:
            delta.text += self._stops.flush()

    def _add_hidden_token(self, token_id: int) -> str:
        """A token that gave no text may still be a part of a stop string, and a stop token may be asked for."""
        is_hidden = self._detokenizer.hides(token_id)
        if not is_hidden and token_id not in self.end_ids:
            return ""
        if not is_hidden and self._sampling.include_stop_str_in_output:
            return self._stops.add(self._detokenizer.add(token_id) + self._detokenizer.flush())
        if token_id not in self._vocabulary.special_ids:
            return ""
        return self._stops.add_hidden(self._vocabulary.bytes_of(token_id).decode(errors="replace"))

    def _is_looping(self) -> bool:
        rule = self._sampling.repetition_detection
        if rule is None or len(self.token_ids) < self._sampling.min_tokens:
            return False
        return ends_in_a_loop(self.token_ids, rule)

    def _reports_logprobs(self, token_id: int) -> bool:
        sampling = self._sampling
        return sampling.logprobs is not None and (
            token_id not in self.end_ids or reports_end_token(sampling, self._detokenizer, token_id)
        )


class Choice(BaseChoice):
    """`step` takes one row of logits, and samples the token from it."""

    def __init__(
        self,
        index: int,
        sampling: Sampling,
        model: TextModel,
        prompt_ids: list[int],
        room: int,
        starts_text: bool,
        structured: StructuredOutput | None = None,
        drops_space: bool = False,
        bans: TokenBans | None = None,
    ) -> None:
        super().__init__(index, sampling, model, room, starts_text, structured, drops_space)
        self.sampler = Sampler(sampling, index % sampling.n, prompt_ids, self.end_ids, bans)

    def step(self, logits: LogitsRow) -> Delta:
        if not self.max_tokens:
            return self.finish("length")
        if (token_id := self._sample(logits)) is None:
            return self.finish("stop")
        self.sampler.accept(token_id)
        if not self._reports_logprobs(token_id):
            return self.add(token_id, None)
        num_top, offset = self._sampling.logprobs or 0, self._detokenizer.num_characters
        return self.add(token_id, token_logprobs(on_host(logits), token_id, num_top, offset, self._vocabulary))

    def _sample(self, logits: LogitsRow) -> int | None:
        if self.structured is None:
            return self.sampler.sample(logits)
        return self.structured.sample(logits, self.sampler.sample, self._detokenizer.is_between_characters)


def end_token_ids(sampling: Sampling, model: TextModel) -> frozenset[int]:
    return frozenset(sampling.stop_token_ids).union(() if sampling.ignore_eos else model.eos_ids)


def reports_end_token(sampling: Sampling, detokenizer: Detokenizer, token_id: int) -> bool:
    """The token that ends a reply is reported only where it is in the text, or for those who ask for ids."""
    return sampling.return_token_ids or (sampling.include_stop_str_in_output and not detokenizer.hides(token_id))
