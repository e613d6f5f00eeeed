"""Read the `parameters` of a stage's config.pbtxt."""

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta

from despina_wire.base import Record
from despina_wire.errors import SetupError, invalid

Positive = Annotated[int, Meta(ge=1)]
Options = TypeVar("Options", bound=Record)

ENGINE_KEY_VARIABLE = "DESPINA_ENGINE_KEY"
"""The key of `engine_url`. It is no parameter, since Triton shows those to its clients."""
DEVICE_PATTERN = r"^(auto|cpu|cuda(:\d{1,3})?)\Z"
Runner = Literal["auto", "tensorrt", "onnxruntime", "torch", "graph"]
"""`graph` is another name for `auto`."""
Precision = Literal["int8", "fp32", "int4", "fp16", "bf16"]


class DeviceOptions(Record, kw_only=True):
    """The `parameters` of every stage that can run on a GPU."""

    checkpoint: str
    device: Annotated[str, Meta(pattern=DEVICE_PATTERN)] = "auto"
    runner: Runner = "auto"
    precision: Precision | None = None
    threads: Positive | None = None
    engines: str = ""
    """The folder of exports and TensorRT's plans, if not the cache's."""

    @property
    def cpu_precision(self) -> str | None:
        """For what stays on the CPU's own path, which has no half precision."""
        return None if self.precision in ("fp16", "bf16") else self.precision


def read_options(parameters: dict[str, str], kind: type[Options]) -> Options:
    try:
        return msgspec.convert(parameters, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"A stage's parameters are wrong: {invalid(error)}") from None


def stage_options(source: str, parameters: dict[str, str], stage: str, kind: type[Options]) -> Options:
    """One stage's, from the parameters of all of a model's stages, where `stage.name` overrides `name`."""
    own = {name: parameters.get(f"{stage}.{name}", parameters.get(name)) for name in kind.__struct_fields__}
    return read_options(
        {name: value for name, value in own.items() if value is not None} | {"checkpoint": source}, kind
    )
