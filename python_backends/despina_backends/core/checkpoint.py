"""Find or download a Hugging Face checkpoint, and read its configuration, including its RoPE scaling."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from despina_backends.core.gguf.folder import find_folder
from despina_backends.core.gguf.manifest import MANIFEST_FILE, Manifest
from despina_backends.core.gguf.source import find_files
from despina_backends.core.hub import download, local_folder
from despina_wire.errors import SetupError

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_STATE_SCALED_LENGTH = ("gemma3", "gemma3_text", "gemma3n", "gemma3n_text")
"""These families were trained with their linear scaling, so `max_position_embeddings` includes its factor."""
_UNSTATED_LENGTHS = dict.fromkeys(("gemma3", "gemma3_text"), 131072)
"""Published files leave these to transformers' default."""


_FILES = [
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
]
_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
SPEAKERS_FILE = "spk_dict.pt"
"""Qwen2.5-Omni's voices."""
_SAFETENSORS, _PICKLED = "model.safetensors", "pytorch_model.bin"
_SENTENCEPIECE = ["sentencepiece.bpe.model", "vocab.json"]
_BYTE_PAIRS = ["vocab.json", "merges.txt"]
_VOCABULARIES = ["vocab.txt", "spm.model", "spiece.model", "sentencepiece.bpe.model"]
"""Many classifiers are older than tokenizer.json and safetensors, and have one of these and pickled weights."""
_ENCODER_DECODERS = ("T5ForConditionalGeneration", "M2M100ForConditionalGeneration")
"""NLLB has the second architecture. Their publishers' files may be pickled weights and a bare SentencePiece model."""


@dataclass(frozen=True)
class DynamicRope:
    """Frequencies that change with a sequence's length, once that passes `original_length`."""

    original_length: int
    changes_once: bool

    def length_for(self, num_tokens: int) -> int:
        """Sequences that get the same number have the same frequencies."""
        length = max(num_tokens, self.original_length)
        return min(length, self.original_length + 1) if self.changes_once else length

    def prefill_length(self, prompt_length: int, num_tokens: int) -> int:
        """The length whose frequencies a sequence's prompt takes, as in transformers' `generate`.

        Where they change once, the sequence is then computed anew. Otherwise only its later tokens follow its growth.
        """
        return self.length_for(num_tokens if self.changes_once else prompt_length)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @property
    def is_gguf(self) -> bool:
        """Whether the folder was made from a GGUF model's metadata, and its weights are in that model's files."""
        return (self.folder / MANIFEST_FILE).is_file()

    def read(self, name: str) -> dict[str, Any]:
        """A JSON file's object, or an empty one if there is no such file."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot read {path}: {error}.") from None
        if not isinstance(content, dict):
            raise SetupError(f"Cannot read {path}: it does not hold a JSON object.")
        return content

    def config(self) -> dict[str, Any]:
        """config.json, in which an omni model reads as its thinker."""
        return thinker_config(self.read("config.json"))

    def text_config(self) -> dict[str, Any]:
        """The same, where a vision model keeps its decoder's settings one level down."""
        config = self.config()
        return config | {key: value for key, value in (config.get("text_config") or {}).items() if value is not None}

    def context_length(self) -> int:
        return scaled_length(self.text_config())

    def dynamic_rope(self) -> DynamicRope | None:
        return dynamic_rope(self.text_config())

    def is_encoder_decoder(self) -> bool:
        return any(kind in _ENCODER_DECODERS for kind in self.read("config.json").get("architectures") or [])

    def is_classifier(self) -> bool:
        architectures = self.read("config.json").get("architectures") or []
        return any(kind.endswith("ForSequenceClassification") for kind in architectures)

    def has_vision_encoder(self) -> bool:
        """One that transformers loads as a causal model is served for its text alone, whatever else it holds."""
        config = self.config()
        is_causal = any(name.endswith("ForCausalLM") for name in config.get("architectures") or [])
        return "vision_config" in config and not is_causal

    def weight_forms(self) -> list[str]:
        """The files that may hold its weights, whole or in shards, the preferred first."""
        return [_SAFETENSORS, _PICKLED] if self.is_encoder_decoder() or self.is_classifier() else [_SAFETENSORS]

    def shards(self, form: str) -> list[str]:
        return sorted(set(self.read(_index(form)).get("weight_map", {}).values()) or {form})

    def weight_files(self) -> list[Path]:
        if self.is_gguf:
            return Manifest.read(self.folder).files
        return self._first_complete([self.shards(form) for form in self.weight_forms()])

    def missing_files(self, with_weights: bool = True) -> list[str]:
        tokenizers = [["tokenizer.json"], _SENTENCEPIECE if self.is_encoder_decoder() else _BYTE_PAIRS]
        tokenizers += [[name] for name in _VOCABULARIES if self.is_classifier()]
        needed = [self.folder / "config.json", *self._first_complete(tokenizers)]
        needed += self.weight_files() if with_weights else []
        return [path.name for path in needed if not path.is_file()]

    def _first_complete(self, options: list[list[str]]) -> list[Path]:
        """The first set of files that is all there, or else the first set."""
        names = next((names for names in options if all((self.folder / name).is_file() for name in names)), options[0])
        return [self.folder / name for name in names]


def find_config(source: str, names: Sequence[str]) -> Checkpoint:
    """A checkpoint of which only these files need be there, so that no weights are downloaded."""
    if files := find_files(source):
        return Checkpoint(find_folder(source, files, with_weights=False))
    return Checkpoint(local_folder(source) or download(source, names))


def find_checkpoint(source: str, *, with_weights: bool = True) -> Checkpoint:
    """`source` is a folder, a GGUF file or a Hugging Face id. One that was downloaded before needs no network."""
    files = find_files(source)
    folder = find_folder(source, files, with_weights=with_weights) if files else local_folder(source)
    checkpoint = Checkpoint(folder) if folder else _download(source, with_weights)
    if missing := checkpoint.missing_files(with_weights):
        raise SetupError(f"Cannot serve '{source}': it has no {' and no '.join(missing)}.")
    return checkpoint


def _download(model_id: str, with_weights: bool) -> Checkpoint:
    """Each file is asked for only once those before it show that it is needed."""
    wanted: list[str] = []

    def fetch(names: Sequence[str]) -> Checkpoint:
        wanted.extend(names)
        return Checkpoint(download(model_id, wanted, usual=["tokenizer_config.json"]))

    checkpoint = fetch(_FILES)
    if checkpoint.has_vision_encoder():
        checkpoint = fetch(_PROCESSOR_FILES)
    if checkpoint.is_encoder_decoder():
        checkpoint = fetch(_SENTENCEPIECE)
    if "token2wav_config" in checkpoint.read("config.json"):
        checkpoint = fetch([SPEAKERS_FILE])
    elif not (checkpoint.folder / "tokenizer.json").is_file():
        checkpoint = fetch([*_BYTE_PAIRS, *_VOCABULARIES] if checkpoint.is_classifier() else _BYTE_PAIRS)
    if "added_tokens_decoder" not in checkpoint.read("tokenizer_config.json"):
        checkpoint = fetch(["added_tokens.json"])
    for form in checkpoint.weight_forms() if with_weights else ():
        if not all(path.is_file() for path in checkpoint.weight_files()):
            checkpoint = fetch(fetch([_index(form)]).shards(form))
    return checkpoint


def thinker_config(config: dict[str, Any]) -> dict[str, Any]:
    """An omni model's config.json, with its thinker's settings at the top. Any other is unchanged."""
    own = {key: value for key, value in (config.get("thinker_config") or {}).items() if value is not None}
    return config | {key: value for key, value in own.items() if key not in ("model_type", "architectures")}


def plain_name(name: str) -> str:
    """A tensor's or a module's name, without the nesting that differs among the files of multimodal models."""
    name = re.sub(r"^language_model\.(?=model\.|lm_head)", "", name.removeprefix("thinker."))
    return re.sub(r"^model\.(?:text_model|language_model)\.", "model.", re.sub(r"^model\.(?=visual\.)", "", name))


def _index(form: str) -> str:
    return f"{form}.index.json"


def scaled_length(config: dict[str, Any]) -> int:
    """Under llama3 and longrope the stated length is scaled already, and under YaRN it may be."""
    lengths = [stated := _stated_length(config)]
    for kind, scaling in _scalings(config):
        if kind in ("yarn", "linear", "dynamic") and config.get("model_type") not in _STATE_SCALED_LENGTH:
            original = _original_length(config, scaling) if kind == "yarn" else None
            lengths.append(int((original or stated) * (scaling.get("factor") or 1)))
    return max(lengths)


def dynamic_rope(config: dict[str, Any]) -> DynamicRope | None:
    stated = _stated_length(config)
    for kind, scaling in _scalings(config):
        if kind == "dynamic":
            return DynamicRope(stated, changes_once=False)
        if kind in ("longrope", "su") or "long_factor" in scaling:  # Phi-3's first files call it yarn.
            return DynamicRope(_original_length(config, scaling) or stated, changes_once=True)
    return None


def _stated_length(config: dict[str, Any]) -> int:
    """Models with no positions of their own, such as BLOOM, state none; they were trained on 2,048."""
    unstated = _UNSTATED_LENGTHS.get(config.get("model_type", ""), 2048)
    return int(next((config[key] for key in _CONTEXT_KEYS if config.get(key)), unstated))


def _scalings(config: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Each with its kind: one for all layers, or one for each type of layer. The spellings rank as in transformers."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    scalings = [each for each in given.values() if isinstance(each, dict)] or [given]
    return [(each.get("rope_type") or each.get("type") or "default", each) for each in scalings]


def _original_length(config: dict[str, Any], scaling: dict[str, Any]) -> int | None:
    return config.get("original_max_position_embeddings") or scaling.get("original_max_position_embeddings")
