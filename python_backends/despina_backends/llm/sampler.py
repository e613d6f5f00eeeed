"""The sampler: apply penalties, bans and filters to a row of logits, pick a token, and give its logprobs."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from despina_backends.llm.models.config import TextModel
from despina_backends.llm.runners.base import DeviceLogits, Logits, LogitsRow, on_host
from despina_backends.llm.runners.chunk import SamplingMetadata
from despina_backends.llm.tokenizer import Vocabulary
from despina_wire.errors import RequestError
from despina_wire.events import Candidate, Token
from despina_wire.sampling import Sampling

_GREEDY_BELOW = 1e-5
MIN_LOGPROB = -9999.0
"""JSON has no minus infinity."""


class BadWords:
    """Bans the token that would complete a word, however the word is split.

    A model that is denied only the tokenizer's own split writes the same word in smaller pieces.
    """

    def __init__(self, words: Iterable[str], vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary = vocabulary
        self._endings: defaultdict[bytes, list[int]] = defaultdict(list)
        """For each start of a word, the tokens that are its rest."""
        token_ids = _ids_by_bytes(vocabulary, vocab_size)
        for word in {(space + word.lstrip()).encode() for word in words for space in ("", " ")}:
            for split in range(len(word)):
                if endings := token_ids.get(word[split:]):
                    self._endings[word[:split]] += endings
        self._longest = max(map(len, self._endings), default=0)

    def banned_after(self, reply_ids: Sequence[int]) -> list[int]:
        banned, tail = list(self._endings.get(b"", ())), b""
        for token_id in reversed(reply_ids[max(0, len(reply_ids) - self._longest) :]):
            tail = self._vocabulary.bytes_of(token_id) + tail
            if len(tail) > self._longest:
                break
            banned += self._endings.get(tail, ())
        return banned


@cache
def _ids_by_bytes(vocabulary: Vocabulary, vocab_size: int) -> dict[bytes, list[int]]:
    found: dict[bytes, list[int]] = {}
    for token_id, data in enumerate(vocabulary.all_bytes(vocab_size)):
        found.setdefault(data, []).append(token_id)
    return found


class TokenBans:
    """A request's `allowed_token_ids` and `bad_words`. Its choices share one."""

    def __init__(self, sampling: Sampling, model: TextModel) -> None:
        self._allowed = np.array(sampling.allowed_token_ids, np.int64)
        self._bad_words = (
            BadWords(sampling.bad_words, model.vocabulary, model.vocab_size) if sampling.bad_words else None
        )

    @classmethod
    def of(cls, sampling: Sampling, model: TextModel) -> "TokenBans | None":
        return cls(sampling, model) if sampling.allowed_token_ids or sampling.bad_words else None

    def apply(self, logits: Logits, reply_ids: Sequence[int]) -> None:
        if len(self._allowed):
            kept = logits[self._allowed]
            logits.fill(-np.inf)
            logits[self._allowed] = kept
        if self._bad_words:
            logits[[each for each in self._bad_words.banned_after(reply_ids) if each < len(logits)]] = -np.inf

    def allows(self, token_id: int, reply_ids: Sequence[int]) -> bool:
        if len(self._allowed) and token_id not in self._allowed:
            return False
        return not (self._bad_words and token_id in self._bad_words.banned_after(reply_ids))

    def require_a_token(self, logits: Logits) -> None:
        if logits.max() == -np.inf:
            param = "allowed_token_ids" if len(self._allowed) else "bad_words"
            raise RequestError(f"'{param}' leaves no token that the request's other fields allow next.", param)


class Sampler:
    """One choice's sampler. Its generator is its own, so other requests cannot change what a seed gives."""

    def __init__(
        self,
        sampling: Sampling,
        choice: int,
        prompt_ids: list[int],
        end_ids: Collection[int],
        bans: TokenBans | None = None,
    ) -> None:
        self._sampling = sampling
        self._end_ids = end_ids
        self._random = np.random.default_rng(None if sampling.seed is None else [sampling.seed % 2**64, choice])
        self._bias_ids = np.fromiter(sampling.logit_bias, np.int64)
        self._bias = np.fromiter(sampling.logit_bias.values(), np.float32)
        self._penalty = sampling.repetition_penalty or 1.0
        self._seen_ids = set(prompt_ids if self._penalty != 1 and sampling.repeat_last_n is None else ())
        self._prompt_ids = prompt_ids
        self._bans = bans
        self._counts: Counter[int] = Counter()
        self._reply_ids: list[int] = []
        self.is_greedy = sampling.temperature is not None and sampling.temperature < _GREEDY_BELOW
        self._lent_uniforms: deque[float] = deque()
        """Random numbers that a runner was given, and that no token has used yet."""

    def metadata(self, count: int) -> SamplingMetadata | None:
        """How a runner may sample the next `count` tokens on its device, unless each depends on those before it."""
        sampling = self._sampling
        if self._adjusts() or sampling.top_n_sigma:
            return None
        if self.is_greedy:
            return SamplingMetadata(uniforms=(0.0,) * count)
        self._lent_uniforms.extend(self._random.random() for _ in range(count - len(self._lent_uniforms)))
        top_k, top_p = max(0, sampling.top_k or 0), 1.0 if sampling.top_p is None else sampling.top_p
        uniforms = tuple(islice(self._lent_uniforms, count))
        return SamplingMetadata(sampling.temperature or 1.0, min(top_k, 2**31), top_p, sampling.min_p or 0.0, uniforms)

    def sample(self, row: LogitsRow) -> int:
        if self.is_greedy:
            uniform = 0.0
        else:
            uniform = self._lent_uniforms.popleft() if self._lent_uniforms else self._random.random()
        # Sampling again under a grammar's mask takes the number that the runner had used for the next row.
        if isinstance(row, DeviceLogits) and row.sampled and row.sampled[0] == uniform:
            return row.sampled[1]
        logits = self._adjusted(on_host(row)) if self._adjusts() else on_host(row)
        if self.is_greedy:
            return int(logits.argmax())
        token_ids, weights = candidates(logits, self._sampling)
        totals = weights.cumsum(dtype=np.float64)
        return int(token_ids[totals.searchsorted(uniform * totals[-1], "right")])

    def accept(self, token_id: int) -> None:
        """Count a token that joined the reply."""
        self._seen_ids.add(token_id)
        self._counts[token_id] += 1
        self._reply_ids.append(token_id)

    def _adjusts(self) -> bool:
        sampling = self._sampling
        is_penalized = sampling.presence_penalty or sampling.frequency_penalty or self._penalty != 1
        return bool(is_penalized or sampling.logit_bias or self._bans or len(self._reply_ids) < sampling.min_tokens)

    def _adjusted(self, logits: Logits) -> Logits:
        sampling, logits = self._sampling, logits.copy()
        if self._penalty != 1:
            penalize_repeats(logits, self._penalized_ids(), self._penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            penalties = np.fromiter(self._counts.values(), np.float32) * sampling.frequency_penalty
            logits[np.fromiter(self._counts, np.int64)] -= penalties + sampling.presence_penalty
        logits[self._bias_ids] += self._bias
        if len(self._reply_ids) < sampling.min_tokens:
            logits[np.fromiter(self._end_ids, np.int64)] = -np.inf
        if self._bans:
            self._bans.apply(logits, self._reply_ids)
            self._bans.require_a_token(logits)
        return logits

    def _penalized_ids(self) -> set[int]:
        if (count := self._sampling.repeat_last_n) is None:
            return self._seen_ids
        return {*newest(self._reply_ids, count), *newest(self._prompt_ids, count - len(self._reply_ids))}


def penalize_repeats(logits: Logits, token_ids: set[int], penalty: float) -> None:
    """Apply `repetition_penalty` in place."""
    seen = np.fromiter(token_ids, np.int64)
    logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)


def newest(token_ids: list[int], count: int) -> list[int]:
    return token_ids[-count:] if count > 0 else []


def candidates(logits: Logits, sampling: Sampling) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """The tokens that pass top_n_sigma, top_k, top_p and min_p, in that order, with their unnormalised weights."""
    largest = logits.max()
    floor = -np.inf
    if sampling.top_n_sigma:
        floor = largest - sampling.top_n_sigma * logits[np.isfinite(logits)].std()
    if sampling.top_k and 0 < sampling.top_k < len(logits):
        floor = max(floor, np.partition(logits, -sampling.top_k)[-sampling.top_k])
    token_ids = np.flatnonzero(logits >= floor)
    weights = np.exp((logits[token_ids] - largest) / np.float32(sampling.temperature or 1))
    if sampling.top_p is not None and sampling.top_p < 1:
        kept = _nucleus(weights, sampling.top_p)
        token_ids, weights = token_ids[kept], weights[kept]
    if sampling.min_p:  # The largest weight is 1.
        kept = np.flatnonzero(weights >= sampling.min_p)
        token_ids, weights = token_ids[kept], weights[kept]
    return token_ids, weights


def _nucleus(weights: NDArray[np.float32], top_p: float) -> NDArray[np.intp]:
    """The indices, in rising order, of the fewest weights that hold `top_p` of the total."""
    total = float(weights.sum(dtype=np.float64))
    # The weights below this floor hold less than 1 - top_p between them, so only the others need sorting.
    heavy = np.flatnonzero(weights >= min(1.0, total * (1 - top_p) / len(weights)))
    order = heavy[np.argsort(-weights[heavy], kind="stable")]
    return np.sort(order[: weights[order].cumsum(dtype=np.float64).searchsorted(top_p * total) + 1])


def token_logprobs(logits: Logits, token_id: int, num_top: int, offset: int, vocabulary: Vocabulary) -> Token:
    """A token's logprob and rank in the model's raw distribution, with the `num_top` likeliest tokens."""
    largest = logits.max()
    normaliser = float(largest) + float(np.log(np.exp(logits - largest).sum(dtype=np.float64)))

    def logprob(candidate: int) -> float:
        return max(MIN_LOGPROB, min(0.0, float(logits[candidate]) - normaliser))

    best = np.argpartition(logits, -min(num_top, len(logits)))[-num_top:].tolist() if num_top else []
    best.sort(key=lambda candidate: (-logits[candidate], candidate))
    top = [Candidate(other, vocabulary.bytes_of(other), logprob(other), rank) for rank, other in enumerate(best, 1)]
    rank = 1 + int(np.count_nonzero(logits > logits[token_id]))
    return Token(token_id, vocabulary.bytes_of(token_id), logprob(token_id), rank, offset, top)
