"""Speculative decoding: proposers guess a sequence's next tokens, and the model verifies them all in one step.

The sampler decides every token as it would with no draft, so a draft changes only how many steps a reply takes.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Protocol

Draft = list[tuple[int, float]]
"""Draft tokens, each with the probability that it and all before it will be accepted."""

TIMED_ROWS = (1, 4, 16)

_NGRAM_SIZES = (4, 2, 1)
_PRIOR_HIT_RATES = (0.0, 0.12, 0.25, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9)
"""How often a guess is right, by how many tokens have matched, until the sequence has shown its own rates."""
_COPYING_TOKENS = 4
"""After a match this long, a miss may be only an edit: the source is kept, in case the reply returns to it."""
_MAX_EDIT_TOKENS = 3
_PRIOR_RETURN_RATE = 0.2
"""How often the token that was missed comes next, because the edit only put one in."""
LEARNING_RATE = 0.15
MIN_PROBABILITY = 0.05

_SURE_TOKENS = 4
"""After a match of this many tokens, the reply is taken to follow the prediction."""
_PREDICTION_NGRAM_SIZES = (_SURE_TOKENS, 2)
_SURE_PROBABILITY, _UNSURE_PROBABILITY = 0.95, 0.4


@dataclass(frozen=True)
class PassCost:
    """A pass's time. Its first few rows hide behind the reading of the weights, and later ones do not."""

    first_row: float
    early_row: float
    late_row: float

    @classmethod
    def fitted(cls, seconds: Sequence[float]) -> "PassCost":
        """From the times of TIMED_ROWS. The bounds keep a noisy clock from making drafts free, or useless."""
        (one, few, many), (_, num_few, num_many) = seconds, TIMED_ROWS
        late = min(max((many - few) / (num_many - num_few), one / 32), one / 2)
        return cls(one, min(max((few - one) / (num_few - 1), one / 100), late), late)

    def of(self, num_rows: int) -> float:
        num_late = max(0, num_rows - TIMED_ROWS[1])
        return self.first_row + self.early_row * (num_rows - 1 - num_late) + self.late_row * num_late


class Proposer(Protocol):
    """Proposes for one sequence."""

    def propose(self, limit: int) -> Draft:
        """At most `limit` tokens that may follow what the sequence holds now."""


def best_draft(proposers: Iterable[Proposer], limit: int) -> Draft:
    """The draft whose first token is the likeliest. The earlier proposer wins a tie."""
    return max((proposer.propose(limit) for proposer in proposers), key=lambda draft: draft[0][1] if draft else 0.0)


class NgramProposer:
    """Prompt lookup: finds where the last few tokens occurred before, the source, and proposes what followed there.

    It checks its own first guess against every token that comes, so it backs off, and recovers, at no cost.
    """

    def __init__(self, token_ids: list[int]) -> None:
        """`token_ids` is the sequence's own list, which its owner extends."""
        self._token_ids = token_ids
        self._ngram_ends: dict[tuple[int, ...], int] = {}
        self._num_seen = 0
        self._source = self._num_matched = 0
        self._hit_rates = list(_PRIOR_HIT_RATES)
        self._left_at = self._left_num_matched = 0
        self._edit_length = _MAX_EDIT_TOKENS + 1
        self._return_rate = _PRIOR_RETURN_RATE

    def propose(self, limit: int) -> Draft:
        if not self._num_seen:
            self._num_seen = len(self._token_ids) - 1
            for length in _NGRAM_SIZES:
                keys = zip(*(self._token_ids[shift : self._num_seen] for shift in range(length)), strict=False)
                self._ngram_ends.update(zip(keys, range(length, self._num_seen + 1), strict=False))
        while self._num_seen < len(self._token_ids):
            self._see_next()
        return list(islice(self._continuation(), limit))

    def _see_next(self) -> None:
        token_id, end = self._token_ids[self._num_seen], self._num_seen + 1
        if not self._returns_with(token_id) and self._num_matched:
            self._follow(token_id)
        for length in _NGRAM_SIZES:
            key = tuple(self._token_ids[max(0, end - length) : end])
            if self._num_matched < length and self._ngram_ends.get(key, end) < end:
                self._source = self._ngram_ends[key]
                self._num_matched = self._match_length(end)
            self._ngram_ends[key] = end
        self._num_seen = end

    def _follow(self, token_id: int) -> None:
        is_hit = self._token_ids[self._source] == token_id
        self._hit_rates[self._num_matched] += LEARNING_RATE * (is_hit - self._hit_rates[self._num_matched])
        if not is_hit and self._num_matched >= _COPYING_TOKENS and self._edit_length > _MAX_EDIT_TOKENS:
            self._left_at, self._left_num_matched, self._edit_length = self._source, self._num_matched, 0
            if self._returns_with(token_id):  # Tokens were left out.
                return
        self._source += 1
        self._num_matched = _longer(self._num_matched) if is_hit else 0

    def _returns_with(self, token_id: int) -> bool:
        """If this token ends an edit, go on from its place in the source that was left."""
        if self._edit_length > _MAX_EDIT_TOKENS:
            return False
        ahead = self._token_ids[self._left_at : min(self._left_at + _MAX_EDIT_TOKENS, self._num_seen)]
        if self._edit_length == 1:
            self._return_rate += 2 * LEARNING_RATE * ((ahead[0] == token_id) - self._return_rate)
        if token_id not in ahead:
            self._edit_length += 1
            return False
        self._source, self._num_matched = self._left_at + ahead.index(token_id) + 1, self._left_num_matched
        self._edit_length = _MAX_EDIT_TOKENS + 1
        return True

    def _match_length(self, end: int) -> int:
        longest = min(len(_PRIOR_HIT_RATES) - 1, self._source)
        differs = (
            back
            for back in range(longest)
            if self._token_ids[self._source - 1 - back] != self._token_ids[end - 1 - back]
        )
        return next(differs, longest)

    def _continuation(self) -> Iterator[tuple[int, float]]:
        """Past the end of the sequence, the source runs on into the draft itself."""
        source, matched, probability = self._source, self._num_matched, self._hit_rates[self._num_matched]
        if self._edit_length == 1 and self._return_rate > probability:
            source, matched, probability = self._left_at, self._left_num_matched, self._return_rate
        for offset in count():
            if probability <= MIN_PROBABILITY:
                return
            yield self._token_ids[source + offset % (len(self._token_ids) - source)], probability
            matched = _longer(matched)
            probability *= self._hit_rates[matched]


def _longer(matched: int) -> int:
    return min(matched + 1, len(_PRIOR_HIT_RATES) - 1)


class Prediction:
    """OpenAI's predicted output, indexed once for all the choices of a request."""

    def __init__(self, token_ids: list[int]) -> None:
        self.token_ids = token_ids
        self.ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        """Where each n-gram ends, in order."""
        for length in _PREDICTION_NGRAM_SIZES:
            for end in range(length, len(token_ids) + 1):
                self.ends[tuple(token_ids[end - length : end])].append(end)


class PredictionProposer:
    """Proposes from a choice's position in the prediction, which it finds again after each edit."""

    def __init__(self, prediction: Prediction) -> None:
        self._prediction = prediction
        self._position = self._sure_position = 0
        self._num_matched = _SURE_TOKENS
        self._accepted: set[int] = set()

    @property
    def num_accepted(self) -> int:
        return len(self._accepted)

    @property
    def num_rejected(self) -> int:
        return len(self._prediction.token_ids) - len(self._accepted)

    def observe(self, reply_ids: list[int]) -> None:
        """Call it as each token joins the reply."""
        predicted = self._prediction.token_ids
        is_hit = self._position < len(predicted) and reply_ids[-1:] == [predicted[self._position]]
        self._position, self._num_matched = (
            (self._position + 1, self._num_matched + 1) if is_hit else (self._position, 0)
        )
        for length in _PREDICTION_NGRAM_SIZES:
            if self._num_matched < length <= len(reply_ids) and (
                ends := self._prediction.ends.get(tuple(reply_ids[-length:]))
            ):
                self._position, self._num_matched = ends[bisect_left(ends, self._sure_position + 1) % len(ends)], length
        if self._num_matched >= _SURE_TOKENS:
            self._sure_position = self._position
            self._accepted.update(range(max(0, self._position - _SURE_TOKENS), self._position))

    def propose(self, limit: int) -> Draft:
        ahead = self._prediction.token_ids[self._position : self._position + limit] if self._num_matched else []
        probability = _SURE_PROBABILITY if self._num_matched >= _SURE_TOKENS else _UNSURE_PROBABILITY
        return [(token_id, probability**count) for count, token_id in enumerate(ahead, 1)]
