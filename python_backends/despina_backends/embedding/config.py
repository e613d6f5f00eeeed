"""Read a sentence-transformers checkpoint's modules and settings, and refuse those that are not supported."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from despina_backends.core.checkpoint import Checkpoint, find_checkpoint
from despina_backends.core.hub import download, local_folder
from despina_wire.errors import SetupError

POOLINGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
"""Each mode, with the name of its flag in older files. Several flags join their vectors in this order."""
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
MAX_BATCH_SIDE = 256
"""A TensorRT engine takes this many texts of this many tokens, or one longer text."""

_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")
_SETTINGS = "sentence_*_config.json"
_PROMPTS = "config_sentence_transformers.json"
_SUPPORTED_SETTINGS: dict[str, object] = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    **dict.fromkeys(("model_args", "model_kwargs", "config_args", "config_kwargs", "processing_kwargs")),
    **dict.fromkeys(("tokenizer_args", "processor_kwargs", "tokenizer_name_or_path")),
}
"""Settings that change the vectors, each with the one value besides an empty one that is served."""


class _ModuleEntry(msgspec.Struct):
    path: str
    type: str

    @property
    def kind(self) -> str:
        """A class from any other package keeps its whole name, and so is never taken for a supported one."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


@dataclass(frozen=True)
class Layer:
    kind: str
    config: dict[str, Any]
    folder: Path


@dataclass(frozen=True)
class EmbeddingConfig:
    checkpoint: Checkpoint
    max_tokens: int | None
    lowers_case: bool
    prompt: str
    """Goes before every text."""
    poolings: list[str]
    layers: list[Layer]
    kept_dimensions: int | None

    @property
    def is_t5(self) -> bool:
        """Its checkpoint may have a decoder too."""
        return self.checkpoint.read("config.json").get("model_type") in ("t5", "mt5", "umt5")

    def digest(self) -> str:
        """Of the settings, the tokenizer and the layers that follow the encoder."""
        settings = [self.max_tokens, self.lowers_case, self.poolings, self.kept_dimensions]
        digest = hashlib.sha256(msgspec.json.encode([settings, [layer.kind for layer in self.layers]]))
        groups = [self.checkpoint.folder.glob("*token*.json"), *(layer.folder.glob("*") for layer in self.layers)]
        for path in (path for group in groups for path in sorted(group) if path.is_file()):
            digest.update(path.read_bytes())
        return digest.hexdigest()


class EmbedderShape(msgspec.Struct, frozen=True):
    """What only the loaded model can tell. The builder saves it beside the graph."""

    dimensions: int
    vocab_size: int
    context_length: int
    pad_id: int
    is_normalized: bool


def load_embedding_config(source: str) -> EmbeddingConfig:
    """`source` is a folder or a Hugging Face id. The encoder is downloaded only if its modules are served."""
    folder = local_folder(source) or _download_modules(source)
    _, pooling, *layers = _modules(folder, source)
    if missing := _missing(folder, [pooling, *layers]):
        raise _unsupported(source, f"it has no {missing[0]}")
    files = Checkpoint(folder)
    settings = next((files.read(path.name) for path in sorted(folder.glob(_SETTINGS))), {})
    for name, supported in _SUPPORTED_SETTINGS.items():
        if settings.get(name) and settings[name] != supported:
            raise _unsupported(source, f"its Transformer module sets '{name}'")
    general, pooled = files.read(_PROMPTS), files.read(f"{pooling.path}/config.json")
    if general.get("model_type", "SentenceTransformer") != "SentenceTransformer":
        raise _unsupported(source, f"it is a {general['model_type']}")
    prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name")) or ""
    if prompt and not pooled.get("include_prompt", True):
        raise _unsupported(source, "it leaves its default prompt out of the pooling")
    return EmbeddingConfig(
        poolings=_poolings(pooled, source),
        layers=[_layer(files, module, source) for module in layers if module.kind != "Dropout"],
        checkpoint=find_checkpoint(source),
        max_tokens=settings.get("max_seq_length"),
        lowers_case=bool(settings.get("do_lower_case")),
        prompt=prompt,
        kept_dimensions=general.get("truncate_dim"),
    )


def _download_modules(model_id: str) -> Path:
    wanted = ["modules.json", _SETTINGS, _PROMPTS]
    modules = _modules(folder := download(model_id, wanted), model_id)[1:]
    wanted += [f"{each.path}/config.json" for each in modules]
    for name in WEIGHT_FILES:
        wanted += [f"{each.path}/{name}" for each in modules if _missing(folder, [each])]
        folder = download(model_id, wanted)
    return folder


def _modules(folder: Path, source: str) -> list[_ModuleEntry]:
    try:
        modules = msgspec.json.decode((folder / "modules.json").read_bytes(), type=list[_ModuleEntry])
    except (OSError, msgspec.DecodeError):
        raise _unsupported(source, "it has no modules.json that lists its modules") from None
    kinds = [module.kind for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= set(_AFTER_POOLING):
        served = f"Transformer, Pooling, and then any of {', '.join(_AFTER_POOLING)}"
        raise _unsupported(source, f"its modules are {', '.join(kinds) or 'none'}, and those served are {served}")
    if modules[0].path or not all(re.fullmatch(r"\w[\w.-]*", module.path) for module in modules[1:]):
        raise _unsupported(source, "its Transformer must be in the top folder, and each other module one folder down")
    return modules


def _missing(folder: Path, modules: list[_ModuleEntry]) -> list[str]:
    needed: dict[str, list[tuple[str, ...]]] = {
        "Pooling": [("config.json",)],
        "Dense": [("config.json",), WEIGHT_FILES],
        "LayerNorm": [("config.json",), WEIGHT_FILES],
    }
    return [
        f"{module.path}/{names[0]}"
        for module in modules
        for names in needed.get(module.kind, [])
        if not any((folder / module.path / name).is_file() for name in names)
    ]


def _poolings(config: dict[str, Any], source: str) -> list[str]:
    flagged = [mode for mode, flag in POOLINGS.items() if config.get(f"pooling_mode_{flag}")]
    given = config.get("pooling_mode") or flagged or ["mean"]
    modes = [given] if isinstance(given, str) else list(given)
    if unknown := [mode for mode in modes if mode not in POOLINGS]:
        raise _unsupported(source, f"it pools by '{unknown[0]}'")
    return modes


def _layer(files: Checkpoint, module: _ModuleEntry, source: str) -> Layer:
    config = files.read(f"{module.path}/config.json")
    if {config.get("module_input_name"), config.get("module_output_name")} - {None, "sentence_embedding"}:
        raise _unsupported(source, f"its {module.kind} module works on something other than the pooled vector")
    return Layer(module.kind, config, files.folder / module.path)


def _unsupported(source: str, cause: str) -> SetupError:
    return SetupError(f"Cannot serve '{source}' for embeddings: {cause}.")
