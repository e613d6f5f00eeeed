"""What generation needs of a checkpoint besides its weights: its vocabulary, end tokens and defaults."""

import sys
from dataclasses import dataclass
from typing import Any

import msgspec

from despina_backends.core.checkpoint import Checkpoint, DynamicRope
from despina_backends.llm.models.families import image_layer_types
from despina_backends.llm.tokenizer import Vocabulary, load_tokenizer, named_tokens
from despina_wire.errors import SetupError
from despina_wire.sampling import Sampling

_DEFAULTED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class TextModel:
    vocabulary: Vocabulary
    eos_ids: frozenset[int]
    defaults: Sampling
    vocab_size: int
    rope: DynamicRope | None = None
    reads_images_whole: bool = False
    """An image's tokens see each other both ways, so one pass must have them all."""

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "TextModel":
        tokenizer = load_tokenizer(checkpoint)
        generation = checkpoint.read("generation_config.json")
        configs = [checkpoint.config(), checkpoint.text_config()]
        stated = [each.get("eos_token_id") for each in ([generation] if "eos_token_id" in generation else configs)]
        # Some chat models name their end of turn only in the tokenizer's settings.
        named = tokenizer.token_to_id(named_tokens(checkpoint).get("eos_token", ""))
        eos_ids = {named, *(i for each in stated for i in (each if isinstance(each, list) else [each]))}
        eos = frozenset(i for i in eos_ids if i is not None)
        return cls(
            Vocabulary(tokenizer),
            eos,
            sampling_defaults(generation),
            tokenizer.get_vocab_size(),
            checkpoint.dynamic_rope(),
            bool(image_layer_types(checkpoint.read("config.json"))),
        )

    def with_defaults(self, sampling: Sampling) -> Sampling:
        unset = {name: getattr(self.defaults, name) for name in _DEFAULTED if getattr(sampling, name) is None}
        return msgspec.structs.replace(sampling, **unset)


def sampling_defaults(generation: dict[str, Any], samples_by_default: bool = True) -> Sampling:
    stated = {name: generation.get(name) for name in _DEFAULTED}
    if not generation.get("do_sample", samples_by_default):
        stated["temperature"] = 0.0
    try:
        return msgspec.convert(stated, Sampling)
    except msgspec.ValidationError as error:
        raise SetupError(f"generation_config.json has a default that is out of range: {error}.") from None


def choose_context_length(chosen: int | None, longest: int, default: int = sys.maxsize) -> int:
    """The operator's choice, or else as much of `default` as the model has."""
    if chosen and chosen > longest:
        raise SetupError(f"--context-length {chosen} is more than the model's {longest} tokens.")
    return chosen or min(longest, default)
