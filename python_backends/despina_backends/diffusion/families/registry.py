"""The family of a checkpoint. Each is imported only when it is needed, as each costs seconds."""

import inspect
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import diffusers

from despina_backends.diffusion.families.base import Family
from despina_backends.diffusion.layout import INDEX, Layout
from despina_backends.diffusion.networks import module_of
from despina_wire.errors import SetupError

_MODULES = {
    "StableDiffusion": "stable_diffusion",
    "LatentConsistency": "stable_diffusion",
    "Flux": "flux",
    "QwenImage": "qwen",
    "Wan": "wan",
}
"""By how their pipelines' names begin."""


def pipeline_class(layout: Layout) -> Any:
    kind = getattr(diffusers, layout.class_name, None)
    is_known = isinstance(kind, type) and issubclass(kind, diffusers.DiffusionPipeline)
    foreign = [] if is_known else [layout.class_name]
    for library, name in layout.components.values():
        if not (library.isidentifier() and find_spec(module_of(library))):
            foreign.append(f"{library}.{name}")
    if foreign:
        message = f"its {INDEX} names {foreign[0]}, which diffusers lacks, and a checkpoint's own code never runs"
        raise SetupError(f"Cannot serve {layout.folder}: {message}.")
    return kind


def family_of(layout: Layout) -> type[Family]:
    kind = pipeline_class(layout)
    for module in (module for start, module in _MODULES.items() if layout.class_name.startswith(start)):
        for found in vars(import_module(f"{__package__}.{module}")).values():
            is_family = isinstance(found, type) and issubclass(found, Family) and not inspect.isabstract(found)
            if is_family and layout.class_name in found.pipelines.values():
                family: type[Family] = found
                return family
    from despina_backends.diffusion.families.whole import Whole, draws_from_text

    if not draws_from_text(kind):
        raise SetupError(
            f"Cannot serve {layout.folder}: a {layout.class_name} does not make a picture from text alone."
        )
    return Whole
