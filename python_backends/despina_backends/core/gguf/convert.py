"""Write the files that a GGUF model's metadata stands for."""

import json
from pathlib import Path

import msgspec

from despina_backends.core.gguf import config
from despina_backends.core.gguf.architectures import find_architecture
from despina_backends.core.gguf.header import Header, read_header
from despina_backends.core.gguf.layout import recipes
from despina_backends.core.gguf.manifest import MANIFEST_FILE, Manifest, Stamp, UnusableError
from despina_backends.core.gguf.tokenizer import FileVocabulary

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_TEMPLATES = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}


def write_folder(paths: list[Path], sizes: list[int], stamps: list[Stamp], folder: Path) -> None:
    """`sizes` are those of the whole files, and `stamps` name those from which their tensors will be read."""
    header = read_header(paths, sizes)
    try:
        _require_language_model(header)
        _write(header, Manifest(header.architecture, stamps, header.tensors), folder)
    except KeyError as error:
        raise UnusableError(f"it has no {error}; give a newer conversion") from None
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise UnusableError(f"its metadata is damaged ({error}); download it again") from None


def _require_language_model(header: Header) -> None:
    kind = header.metadata.get("general.type", "model")
    if kind == "mmproj" or header.metadata.get("general.architecture") == "clip":
        raise UnusableError("it is an mmproj file, which holds only a vision encoder; give the model's own file")
    if kind != "model" or not header.tensors:
        what = "no tensors" if kind == "model" else f"only an {kind}"
        raise UnusableError(f"it holds {what}; give the model's own file")
    if header.get("pooling_type") or not header.get("attention.causal", True):
        raise UnusableError("it is an embedding model, which is not read from GGUF; serve the original checkpoint")


def _write(header: Header, manifest: Manifest, folder: Path) -> None:
    architecture, metadata = find_architecture(header.architecture), header.metadata
    layers = {name.split(".")[1] for name in header.tensors if name.startswith("blk.")}
    if len(layers) != header["block_count"]:
        raise UnusableError(f"it holds {len(layers)} of {header['block_count']} layers; give the whole model's file")
    vocabulary = FileVocabulary(header)
    ids = {
        "bos_token_id": vocabulary.id_of("bos"),
        "eos_token_id": vocabulary.end_ids(),
        "pad_token_id": vocabulary.id_of("padding"),
    }
    settings = config.common(header) | architecture.settings(header) | ids
    recipes(manifest, settings)  # For its refusals.
    sampling = {name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    tokenizer = vocabulary.tokenizer()
    first = "".join(tokenizer.encode("").tokens[:1])
    templates = [
        {"name": name, "template": _starting_with(first, metadata[key])}
        for name, key in _TEMPLATES.items()
        if key in metadata
    ]
    files = {
        "config.json": settings,
        "generation_config.json": ids | {"do_sample": True} | {k: v for k, v in sampling.items() if v is not None},
        "tokenizer_config.json": {"chat_template": templates},
        "special_tokens_map.json": vocabulary.named_tokens(),
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2))
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8")
    (folder / MANIFEST_FILE).write_bytes(msgspec.json.encode(manifest))


def _starting_with(bos: str, template: str) -> str:
    """llama.cpp adds this token to every prompt, so some exporters take it out of the template."""
    return "{{ bos_token }}" + template if bos not in template and "bos_token" not in template else template
