"""Download a diffusers checkpoint, and build the graphs that it has."""

import math

from safetensors import SafetensorError, safe_open

from despina_backends.diffusion.graphs.cache import find_graph, graph_parts
from despina_backends.diffusion.layout import Layout, find_index, find_layout
from despina_backends.diffusion.options import DiffusionOptions
from despina_backends.options import read_options
from despina_backends.prepared import Prepared
from despina_wire.errors import SetupError

_LIBRARY_BYTES = 3 * (350 << 20)
"""Each of the three stages imports torch and diffusers."""


def prepare(source: str, parameters: dict[str, str]) -> Prepared:
    options = read_options(parameters | {"checkpoint": source}, DiffusionOptions)
    if (index := find_index(options)).missing():
        from despina_backends.diffusion.families.registry import family_of

        family_of(index)  # Before gigabytes are downloaded.
    layout = find_layout(options)
    num_weights = _count_weights(layout)
    for part in graph_parts(layout, options):
        find_graph(layout, part)
    return Prepared(str(layout.folder), 4 * num_weights + _LIBRARY_BYTES)


def _count_weights(layout: Layout) -> int:
    count = 0
    for path in (path for network in layout.networks for path in layout.weight_files(network)):
        try:
            with safe_open(path, "numpy") as file:
                count += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
        except SafetensorError as error:
            raise SetupError(f"Cannot read {path}: {error}.") from None
    return count
