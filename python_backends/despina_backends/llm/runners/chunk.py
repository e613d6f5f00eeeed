"""The unit of work that the scheduler hands to a runner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

LoraRequest = tuple[str, float]
"""A LoRA adapter's name, and its scale."""


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """How a runner may sample from a chunk's logits on its device."""

    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniforms: tuple[float, ...] = ()
    """A random number below 1 for each row."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """Tokens that continue one sequence: a prefill chunk, or the last sampled token and a draft."""

    slot: int
    """Its sequence's number among those that run."""
    start: int
    token_ids: list[int]
    num_logits: int
    """How many of the last tokens need their logits."""
    adapter: LoraRequest | None = None
    sampling: SamplingMetadata | None = None
    rope_length: int = 0
    """For dynamic RoPE scaling: its tokens take the frequencies of a sequence at least this long."""
    pages: Sequence[list[int]] = ()
    """For each of the runner's stores, the page of each of its sequence's blocks."""
    num_draft_tokens: int = 0
    """How many of the last tokens may be taken back."""
    hidden_states: Any = None
    """An array of [tokens, hidden_width], for the runner to fill."""

    @property
    def stop(self) -> int:
        return self.start + len(self.token_ids)
