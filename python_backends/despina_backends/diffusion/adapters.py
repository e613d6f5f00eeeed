"""LoRA adapters, in any form that diffusers reads."""

from pathlib import Path
from typing import Any

from despina_backends.diffusion.errors import one_line
from despina_backends.paths import reachable
from despina_wire.errors import RequestError, SetupError
from despina_wire.image_requests import ImageLora

_USUAL_FILE = "pytorch_lora_weights.safetensors"


def adapter_file(path: str) -> Path | None:
    """`path` is the file, or a folder with it."""
    parent, _, name = path.rpartition("/")
    if not (place := reachable(path)).is_dir():
        place = reachable(parent or ("/" if "/" in path else ".")) / name
        return place if place.is_file() and place.suffix == ".safetensors" else None
    files = [file for file in place.glob("*.safetensors") if file.name != "adapter_model.safetensors"]
    return files[0] if len(files) == 1 else next((file for file in files if file.name == _USUAL_FILE), None)


def _load(pipeline: Any, file: Path, key: str) -> None:
    """diffusers passes over weights that are for a network which the pipeline lacks."""
    place = {"pretrained_model_name_or_path_or_dict": str(file.parent), "weight_name": file.name}
    pipeline.load_lora_weights(**place, adapter_name=key)
    read = pipeline.lora_state_dict(**place)
    meant = {name.partition(".")[0] for name in (read[0] if isinstance(read, tuple) else read)}
    changed = {network for network, keys in pipeline.get_list_adapters().items() if key in keys}
    if left_out := sorted(meant - changed):
        raise ValueError(f"its weights for the {left_out[0]} have no place")


class Adapters:
    def __init__(self, listing: str) -> None:
        """One NAME=PATH on each line."""
        self.paths = dict(line.split("=", 1) for line in listing.splitlines())
        self.active: dict[str, float] = {}
        self._pipeline: Any = None

    def load_into(self, pipeline: Any) -> None:
        for name, path in self.paths.items():
            if (file := adapter_file(path)) is None:
                forms = (
                    "a safetensors file as diffusers or kohya saves it, or a folder with one; PEFT's own is not read"
                )
                raise SetupError(f"The adapter '{name}' at {path} must be {forms}.")
            try:
                _load(pipeline, file, self._key(name))
            except Exception as error:  # Its converters raise what they meet.
                raise SetupError(f"The adapter '{name}' does not fit this model: {one_line(error)}.") from None
        if self.paths:
            self._pipeline = pipeline
            pipeline.disable_lora()

    def activate(self, scales: dict[str, float]) -> None:
        """They change networks that all requests share, so the caller keeps others out until it is done."""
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
        """A path is compared, never opened."""
        by_path = {path: name for name, path in self.paths.items()}
        by_number = dict(enumerate(self.paths, 1))
        names = [name for name in lora.names if name in self.paths or not lora.paths]
        found = {given if given in self.paths else by_path.get(given, "") for given in (*names, *lora.paths)}
        found = found or {by_number.get(lora.number or 0, "")}
        if "" in found:
            raise RequestError(
                f"'lora' names no registered adapter. Registered: {', '.join(self.paths) or 'none'}.", "lora"
            )
        if len(found) > 1:
            raise RequestError(f"One entry of 'lora' names different adapters: {', '.join(sorted(found))}.", "lora")
        return found.pop()

    def _key(self, name: str) -> str:
        """PEFT makes an adapter's name part of its weights' names, and matches those by substring."""
        return f"adapter_{list(self.paths).index(name)}_"
