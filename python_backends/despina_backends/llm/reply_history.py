"""Drafts from earlier replies: what the model has tended to write after the last few tokens.

A model repeats its own turns of phrase far more than it quotes its prompt, so this helps where prompt lookup cannot.
"""

from collections.abc import Iterator
from itertools import islice

from despina_backends.llm.speculative import LEARNING_RATE, MIN_PROBABILITY, Draft

_PRIOR_HIT_RATES = {(4, 1): 0.55, (4, 2): 0.75, (2, 1): 0.3, (2, 2): 0.5, (1, 1): 0.12, (1, 2): 0.25}
"""How often a guess is right, by the length of its n-gram, and by whether it has one vote or more."""
_NGRAM_SIZES = (4, 2, 1)
_MAX_VOTES = 4
_MAX_NGRAMS = 1 << 16
"""In each of two generations, which together take about 15 MB."""


class ReplyHistory:
    """One engine's. Only sequences of one namespace learn from each other, as only those share a prefix."""

    def __init__(self) -> None:
        self._recent: dict[int, tuple[int, int]] = {}
        """By the hash of a namespace and an n-gram: the token that leads the vote on what follows, and its lead."""
        self._older: dict[int, tuple[int, int]] = {}

    def guess(self, namespace: str, token_ids: list[int]) -> tuple[int, tuple[int, int]] | None:
        """The next token, and its key in the hit rates."""
        for length in _NGRAM_SIZES:
            if found := self._find(hash((namespace, *token_ids[-length:]))):
                return found[0], (length, min(found[1], 2))
        return None

    def vote(self, namespace: str, token_ids: list[int], following: int) -> None:
        for length in _NGRAM_SIZES:
            leader, lead = self._find(key := hash((namespace, *token_ids[-length:]))) or (following, 0)
            lead += 1 if leader == following else -1
            self._recent[key] = (leader, min(lead, _MAX_VOTES)) if lead else (following, 1)
        if len(self._recent) >= _MAX_NGRAMS:
            self._recent, self._older = {}, self._recent

    def _find(self, key: int) -> tuple[int, int] | None:
        return self._recent.get(key) or self._older.get(key)


class HistoryProposer:
    """Proposes from the history, and adds its own sequence's reply to it."""

    def __init__(self, history: ReplyHistory, namespace: str, token_ids: list[int]) -> None:
        """`token_ids` is the sequence's own list, which its owner extends from here on."""
        self._history, self._namespace, self._token_ids = history, namespace, token_ids
        self._num_seen = len(token_ids)
        self._hit_rates = dict(_PRIOR_HIT_RATES)

    def propose(self, limit: int) -> Draft:
        for position in range(self._num_seen, len(self._token_ids)):
            before, token_id = self._last_before(position), self._token_ids[position]
            if guess := self._history.guess(self._namespace, before):
                self._hit_rates[guess[1]] += LEARNING_RATE / 3 * ((guess[0] == token_id) - self._hit_rates[guess[1]])
            self._history.vote(self._namespace, before, token_id)
        self._num_seen = len(self._token_ids)
        return list(islice(self._continuation(), limit))

    def _last_before(self, position: int) -> list[int]:
        return self._token_ids[max(0, position - _NGRAM_SIZES[0]) : position]

    def _continuation(self) -> Iterator[tuple[int, float]]:
        token_ids, probability = self._last_before(self._num_seen), 1.0
        while guess := self._history.guess(self._namespace, token_ids):
            if (probability := probability * self._hit_rates[guess[1]]) <= MIN_PROBABILITY:
                return
            yield guess[0], probability
            token_ids.append(guess[0])
