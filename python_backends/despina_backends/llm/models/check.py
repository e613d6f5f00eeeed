"""The sequences on which a device's runner is checked when it loads: a long one, in a batch with two others."""

import numpy as np
from numpy.typing import NDArray

CHECK_FILE = "check.npz"
"""Beside an export: `expected` for each sequence, as ONNX Runtime computed it on the CPU."""

ROUNDS = ((14, 10, 12), (60, 37, 25), (270, 90, 41), (1100, 130, 63))
"""The lengths that the sequences reach together. A runner takes as many rounds as its context holds."""
STEPS = (3, 3, 1, 1, 1)
"""The last tokens of a round, whose logits are compared: the end of a prefill, a draft, and three decode steps."""

_KEPT_LOGITS = 4096


def check_sequences(vocab_size: int, context_length: int) -> list[list[int]]:
    """A round ends by repeating its sequence's opening, so a trained model's logits depend on the farthest keys."""
    random, sequences = np.random.default_rng(0), []
    for lengths in zip(*ROUNDS, strict=True):
        token_ids = random.integers(min(vocab_size, 5000), size=lengths[-1])
        for length in lengths[1:]:
            token_ids[length - sum(STEPS) - 3 : length] = token_ids[: sum(STEPS) + 3]
        sequences.append(token_ids)
    last = rounds_within(context_length)[-1:]
    return [
        token_ids[:length].tolist() for lengths in last for token_ids, length in zip(sequences, lengths, strict=True)
    ]


def rounds_within(context_length: int) -> list[tuple[int, ...]]:
    return [lengths for lengths in ROUNDS if max(lengths) <= context_length]


def checked_positions(sequence: int, context_length: int) -> list[int]:
    lengths = [each[sequence] for each in rounds_within(context_length)]
    return [position for length in lengths for position in range(length - sum(STEPS), length)]


def thinned_logits(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Of [rows, vocab_size], the columns that are compared."""
    return logits[:, :: max(1, logits.shape[1] // _KEPT_LOGITS)].copy()
