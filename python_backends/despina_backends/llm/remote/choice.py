"""One choice whose tokens the upstream samples. Each is checked here before it joins the reply."""

import numpy as np

from despina_backends.llm.choice import BaseChoice
from despina_backends.llm.models.config import TextModel
from despina_backends.llm.sampler import MIN_LOGPROB, TokenBans
from despina_backends.llm.structured_output import StructuredOutput
from despina_backends.llm.task import Task
from despina_backends.llm.tokenizer import Vocabulary
from despina_backends.llm.upstream import Output, UpstreamError
from despina_wire.events import Candidate, Delta, FinishReason, Token

MAX_LISTED_TOKENS = 1024
"""In `allowed_token_ids` or `logit_bias`. vLLM checks this only in its workers, where an error ends the server."""


class RemoteChoice(BaseChoice):
    """The upstream cannot be told every rule: not a thinking budget, unique items, or each spelling of a bad word.

    Where its token breaks one, its stream is dropped, and the next token is drawn from `dictated_ids`.
    """

    def __init__(
        self,
        index: int,
        task: Task,
        model: TextModel,
        room: int,
        structured: StructuredOutput | None,
        bans: TokenBans | None,
    ) -> None:
        super().__init__(index, task.sampling, model, room, task.starts_text, structured, task.drops_space)
        self._vocab_size = model.vocab_size
        self._bans = bans
        self._deltas: list[Delta] = []
        self.is_finished = False
        self.dictated_ids: list[int] = []
        """If there are any, the next token must be one of them."""
        self.starts_answer = False
        """The newest token ended the reasoning by force."""

    def read(self, output: Output) -> bool:
        """Take a chunk of a stream. Returns whether more of that stream is wanted."""
        is_dictated = bool(self.dictated_ids)
        for position, token_id in enumerate(output.token_ids or ()):
            if is_dictated and token_id not in self.dictated_ids:
                raise UpstreamError("does not keep to allowed_token_ids")
            if not (is_dictated or self._allows(token_id)):
                self._reject()
                return False
            scored = None
            if output.logprobs and self._reports_logprobs(token_id):
                logprobs, num_top = output.logprobs.at(position), self._sampling.logprobs or 0
                scored = scored_token(token_id, logprobs, num_top, self._detokenizer.num_characters, self._vocabulary)
            self.push(token_id, scored)
            if self.is_finished or is_dictated or self.dictated_ids:
                return False
        match output.finish_reason:
            case None:
                return True
            case "stop" | "length" as reason:
                self.end("stop" if reason == "stop" else "length")
                return False
        raise UpstreamError("gave up the reply", output.finish_reason)

    def push(self, token_id: int, scored: Token | None = None) -> None:
        was_forced = bool(self._forced_end())
        self._keep(self.add(token_id, scored))
        self.dictated_ids = self._forced_end()[:1]
        self.starts_answer = was_forced and not self.dictated_ids

    def begin(self) -> None:
        if self.max_tokens:
            self.dictated_ids = self._forced_end()[:1]
        else:
            self.end("length")

    def end(self, reason: FinishReason) -> None:
        self._keep(self.finish(reason))

    def take_deltas(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def _keep(self, delta: Delta) -> None:
        self.is_finished = delta.finish_reason is not None
        if delta.text or delta.reasoning or delta.calls or delta.tokens or delta.finish_reason:
            self._deltas.append(delta)

    def _forced_end(self) -> list[int]:
        return self.structured.forced_end(self._detokenizer.is_between_characters) if self.structured else []

    def _allows(self, token_id: int) -> bool:
        if self._bans and not self._bans.allows(token_id, self.token_ids):
            return False
        return self.structured is None or self.structured.allows(token_id)

    def _reject(self) -> None:
        if self.structured and self.structured.has_finished_calls:
            self.end("stop")
            return
        # With no logits here, markers come first, and then low ids, which are the bytes and the commonest tokens.
        ranks = -np.arange(1, self._vocab_size + 1, dtype=np.float32)
        ranks[[each for each in self._vocabulary.added_ids.values() if each < len(ranks)]] = 0
        if self.structured:
            ranks = self.structured.masked(ranks)
        if len(self.token_ids) < self._sampling.min_tokens:
            ranks[list(self.end_ids)] = -np.inf
        if self._bans:
            self._bans.apply(ranks, self.token_ids)
            self._bans.require_a_token(ranks)
        allowed = np.flatnonzero(ranks > -np.inf)
        self.dictated_ids = allowed[np.argsort(-ranks[allowed], kind="stable")[:MAX_LISTED_TOKENS]].tolist()


def scored_token(token_id: int, logprobs: dict[int, float], num_top: int, offset: int, vocabulary: Vocabulary) -> Token:
    """`logprobs` has the token's and the likeliest ones'. Its rank is known only if it is among those."""
    best = sorted(logprobs, key=lambda each: (-logprobs[each], each))[:num_top]
    top = [
        Candidate(each, vocabulary.bytes_of(each), max(MIN_LOGPROB, logprobs[each]), rank)
        for rank, each in enumerate(best, 1)
    ]
    rank = best.index(token_id) + 1 if token_id in best else None
    return Token(token_id, vocabulary.bytes_of(token_id), max(MIN_LOGPROB, logprobs[token_id]), rank, offset, top)
