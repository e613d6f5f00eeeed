"""Read an embedder's or a classifier's modules and settings, and refuse those that are not supported."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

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
GENERAL_FILE = "config_sentence_transformers.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
MAX_BATCH_SIDE = 256
"""A TensorRT engine takes this many texts of this many tokens, or one longer text."""

_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")
_SETTINGS = "sentence_*_config.json"
_REFUSED_SETTINGS = (
    *("model_args", "model_kwargs", "config_args", "config_kwargs", "processing_kwargs"),
    *("tokenizer_args", "processor_kwargs", "tokenizer_name_or_path"),
)
"""They would change the results."""

Head = Literal["pooling", "classifier", "logits"]
"""What follows the transformer: sentence-transformers' modules, its own classifier, or some next tokens' logits."""
_TASKS: dict[Head, tuple[str, str, str]] = {
    "pooling": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "classifier": ("sequence-classification", "logits", "scores"),
    "logits": ("text-generation", "logits", "causal_logits"),
}
"""What the Transformer module calls its task, the output that it takes, and the one that it gives."""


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
    head: Head
    scores_pairs: bool
    """Whether it is a classifier or a cross-encoder, and not an embedder."""
    max_tokens: int | None = None
    lowers_case: bool = False
    prompt: str = ""
    """Goes before every text, or every query."""
    poolings: list[str] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    kept_dimensions: int | None = None
    answer_ids: list[int] = field(default_factory=list)
    """The token whose logit is the score, such as "yes", and any whose logit is subtracted."""
    template_variables: dict[str, Any] | None = None
    """Set if a pair is written by the chat template."""

    @property
    def is_t5(self) -> bool:
        """Its checkpoint may have a decoder too."""
        return self.checkpoint.read("config.json").get("model_type") in ("t5", "mt5", "umt5")

    def digest(self) -> str:
        """Of the settings, the tokenizer and the layers that follow the encoder."""
        settings = [self.max_tokens, self.lowers_case, self.poolings, self.kept_dimensions, self.head, self.answer_ids]
        digest = hashlib.sha256(msgspec.json.encode([settings, [layer.kind for layer in self.layers]]))
        groups = [
            *map(self.checkpoint.folder.glob, ("*token*.json", "vocab.*", "*.model")),
            *(layer.folder.glob("*") for layer in self.layers),
        ]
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
    takes_types: bool
    """Whether the graph is told which text of a pair each token is from."""


def is_classifier(checkpoint: Checkpoint) -> bool:
    """An embedder may have been made from a classifier, and a reranker from a chat model, so modules come first."""
    if (checkpoint.folder / "modules.json").is_file():
        return checkpoint.read(GENERAL_FILE).get("model_type") == "CrossEncoder"
    return checkpoint.is_classifier()


def load_embedding_config(source: str) -> EmbeddingConfig:
    """`source` is a folder or a Hugging Face id. The encoder is downloaded only if its modules are served."""
    files = Checkpoint(local_folder(source) or download(source, ["config.json", "modules.json", GENERAL_FILE]))
    scores_pairs = is_classifier(files)
    if scores_pairs and not (files.folder / "modules.json").is_file():
        return EmbeddingConfig(find_checkpoint(source), "classifier", scores_pairs)
    files = Checkpoint(folder := local_folder(source) or _download_modules(source))
    _, *modules = _modules(folder, source)
    if missing := _missing(folder, modules):
        raise _unsupported(source, f"it has no {missing[0]}")
    head: Head = "classifier" if not modules else "logits" if modules[0].kind == "LogitScore" else "pooling"
    settings = next((files.read(path.name) for path in sorted(folder.glob(_SETTINGS))), {})
    template_variables = _take_template_settings(settings, head) if scores_pairs else None
    _check_settings(settings, head, source)
    general, first = files.read(GENERAL_FILE), files.read(f"{modules[0].path}/config.json") if modules else {}
    if general.get("model_type", "SentenceTransformer") not in ("SentenceTransformer", "CrossEncoder"):
        raise _unsupported(source, f"it is a {general['model_type']}")
    prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name")) or ""
    if prompt and not first.get("include_prompt", True):
        raise _unsupported(source, "it leaves its default prompt out of the pooling")
    if head == "logits" and first.get("true_token_id") is None:
        raise _unsupported(source, "its LogitScore module has no 'true_token_id'")
    return EmbeddingConfig(
        head=head,
        scores_pairs=scores_pairs,
        poolings=_poolings(first, source) if head == "pooling" else [],
        layers=[_layer(files, module, source) for module in modules[1:] if module.kind != "Dropout"],
        checkpoint=find_checkpoint(source),
        max_tokens=settings.get("max_seq_length"),
        lowers_case=bool(settings.get("do_lower_case")),
        prompt=prompt,
        kept_dimensions=general.get("truncate_dim"),
        answer_ids=[first[name] for name in ("true_token_id", "false_token_id") if first.get(name) is not None],
        template_variables=template_variables,
    )


def _take_template_settings(settings: dict[str, Any], head: Head) -> dict[str, Any] | None:
    """Removes them from `settings`. A classifier may have a chat model's template left over, which says nothing."""
    modalities = settings.get("modality_config") or {}
    has_template = bool(modalities.pop("message", None)) or (head == "logits" and not modalities)
    variables = (settings.get("processing_kwargs") or {}).pop("chat_template", {})
    return dict(variables) if has_template else None


def _check_settings(settings: dict[str, Any], head: Head, source: str) -> None:
    task, taken, given = _TASKS[head]
    text = {"text": {"method": "forward", "method_output_name": taken}}
    own = {"transformer_task": task, "module_output_name": given, "modality_config": text}
    for name, supported in (own | dict.fromkeys(_REFUSED_SETTINGS)).items():
        if settings.get(name) and settings[name] != supported:
            raise _unsupported(source, f"its Transformer module sets '{name}'")


def _download_modules(model_id: str) -> Path:
    wanted = ["modules.json", _SETTINGS, GENERAL_FILE]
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
    scores_pairs = is_classifier(Checkpoint(folder))
    is_pooled = kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= set(_AFTER_POOLING)
    if not (is_pooled or (scores_pairs and kinds in (["Transformer"], ["Transformer", "LogitScore"]))):
        served = f"Transformer, Pooling, and then any of {', '.join(_AFTER_POOLING)}"
        served += "; or a Transformer alone, or with LogitScore" * scores_pairs
        raise _unsupported(source, f"its modules are {', '.join(kinds) or 'none'}, and those served are {served}")
    if modules[0].path or not all(re.fullmatch(r"\w[\w.-]*", module.path) for module in modules[1:]):
        raise _unsupported(source, "its Transformer must be in the top folder, and each other module one folder down")
    return modules


def _missing(folder: Path, modules: list[_ModuleEntry]) -> list[str]:
    needed: dict[str, list[tuple[str, ...]]] = {
        "Pooling": [("config.json",)],
        "LogitScore": [("config.json",)],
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
    if {config.get("module_input_name"), config.get("module_output_name")} - {None, "sentence_embedding", "scores"}:
        raise _unsupported(source, f"its {module.kind} module works on something other than the pooled vector")
    return Layer(module.kind, config, files.folder / module.path)


def _unsupported(source: str, cause: str) -> SetupError:
    return SetupError(f"Cannot serve '{source}': {cause}.")
