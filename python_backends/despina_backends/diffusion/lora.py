"""Find, load and activate LoRA adapters, in any format that diffusers reads.

Wan 2.2 has one denoiser for high noise and one for low, and an adapter may have a file for each.
"""

import re
from pathlib import Path
from typing import Any

from despina_backends.core.machine import reachable
from despina_backends.diffusion.checkpoint import one_line
from despina_backends.llm.lora import adapter_paths, find_adapter
from despina_wire.errors import RequestError, SetupError
from despina_wire.images import ImageLora

_USUAL_FILE = "pytorch_lora_weights.safetensors"
_DENOISERS = {"high": "transformer", "low": "transformer_2"}
_LEVEL = re.compile(r"(high|low)(?=[\W_]?noise)", re.IGNORECASE)
_BARE_LEVEL = re.compile(r"(?<![a-z])(high|low)(?![a-z])", re.IGNORECASE)

_FORMATS = (
    "a safetensors file as diffusers or kohya saves it, or a folder with one, or with one for high noise and one for "
    "low; PEFT's own is not read"
)


def adapter_files(path: str) -> list[Path]:
    """`path` is the file, or a folder with it or with a pair."""
    parent, _, name = path.rpartition("/")
    if not (location := reachable(path)).is_dir():
        location = reachable(parent or ("/" if "/" in path else ".")) / name
        return [location] if location.is_file() and location.suffix == ".safetensors" else []
    files = _files_in(location) or _files_in(location, "*/")
    is_pair = len(files) == 2 and set(map(denoiser_of, files)) == set(_DENOISERS.values())
    own = [file for file in files if file.parent == location]
    return files if is_pair or (own and len(files) == 1) else [file for file in own if file.name == _USUAL_FILE]


def require_files(name: str, path: str) -> list[Path]:
    if not (files := adapter_files(path)):
        raise SetupError(f"The adapter '{name}' at {path} must be {_FORMATS}.")
    return files


def denoiser_of(file: Path) -> str | None:
    """The denoiser that the file's or folder's name implies. A bare "low" needs a "high" of the same name."""
    if level := _LEVEL.search(file.name) or _LEVEL.search(file.parent.name):
        return _DENOISERS[level[1].lower()]
    if file.parent.name in _DENOISERS.values():
        return file.parent.name
    level, pattern = _BARE_LEVEL.search(file.name), _BARE_LEVEL.sub("*", file.name)
    has_twin = any(other != file and _BARE_LEVEL.sub("*", other.name) == pattern for other in _files_in(file.parent))
    return _DENOISERS[level[1].lower()] if level and has_twin else None


def _files_in(folder: Path, under: str = "") -> list[Path]:
    return sorted(file for file in folder.glob(f"{under}*.safetensors") if file.name != "adapter_model.safetensors")


def _load(pipeline: Any, file: Path, key: str) -> None:
    """diffusers passes over weights that are for a network which the pipeline lacks."""
    location = {"pretrained_model_name_or_path_or_dict": str(file.parent), "weight_name": file.name}
    read = pipeline.lora_state_dict(**location)
    targets = {name.partition(".")[0] for name in (read[0] if isinstance(read, tuple) else read)}
    if getattr(pipeline, "transformer_2", None) is None:
        pipeline.load_lora_weights(**location, adapter_name=key)
    elif "transformer_2" in targets:
        _load_by_prefix(pipeline, location, key)
    else:  # Whichever it is for, a file names its weights as the first one's.
        denoisers = [own] if (own := denoiser_of(file)) else ["transformer", "transformer_2"]
        for denoiser in denoisers:
            pipeline.load_lora_weights(
                **location, adapter_name=key, load_into_transformer_2=denoiser == "transformer_2"
            )
        targets = targets - {"transformer"} | set(denoisers)
    changed = {network for network, keys in pipeline.get_list_adapters().items() if key in keys}
    if left_out := sorted(targets - changed):
        raise ValueError(f"its weights for the {left_out[0]} have no place")


def _load_by_prefix(pipeline: Any, location: dict[str, str], key: str) -> None:
    """The pipeline's own loader reads only the first denoiser's."""
    weights, metadata = pipeline.lora_state_dict(**location, return_lora_metadata=True)
    for denoiser in ("transformer", "transformer_2"):
        own = {name: value for name, value in (metadata or {}).items() if name.startswith(f"{denoiser}.")}
        getattr(pipeline, denoiser).load_lora_adapter(weights, prefix=denoiser, adapter_name=key, metadata=own or None)


class Adapters:
    def __init__(self, listing: str) -> None:
        self.paths = adapter_paths(listing)
        self.active: dict[str, float] = {}
        self._pipeline: Any = None

    def load_into(self, pipeline: Any) -> None:
        for name, path in self.paths.items():
            files = require_files(name, path)
            if files[1:] and getattr(pipeline, "transformer_2", None) is None:
                raise SetupError(f"The adapter '{name}' does not fit this model: it is for two denoisers.")
            try:
                for file in files:
                    _load(pipeline, file, self._key(name))
            except Exception as error:  # Its converters raise what they meet.
                raise SetupError(f"The adapter '{name}' does not fit this model: {one_line(error)}.") from None
        if self.paths:
            self._pipeline = pipeline
            pipeline.disable_lora()

    def activate(self, scales: dict[str, float]) -> None:
        """This changes networks that all requests share, so the caller keeps others out until it is done."""
        if scales == self.active:
            return
        if scales:
            self._pipeline.enable_lora()
            self._pipeline.set_adapters([self._key(name) for name in scales], list(scales.values()))
        else:
            self._pipeline.disable_lora()
        self.active = scales

    def scales(self, wanted: list[ImageLora]) -> dict[str, float]:
        names = [self._find(lora) for lora in wanted]
        if len(set(names)) < len(names):
            raise RequestError("'lora' names an adapter twice.", "lora")
        return {name: lora.scale for name, lora in sorted(zip(names, wanted, strict=True)) if lora.scale}

    def _find(self, lora: ImageLora) -> str:
        names = [name for name in lora.names if name in self.paths or not lora.paths]
        by_number = dict(enumerate(self.paths, 1)).get(lora.number or 0, "")
        return find_adapter(self.paths, [*names, *lora.paths] or [by_number])

    def _key(self, name: str) -> str:
        """PEFT makes an adapter's name part of its weights' names, and matches those by substring."""
        return f"adapter_{list(self.paths).index(name)}_"
