"""The GPU form of a spec: find or build its export in the cache, and compile that with TensorRT or TensorRT-RTX.

An export is a graph in standard operators, with what it takes to compile it and check its results. Each serialized
engine, a plan, is a cache entry inside its export's folder.
"""

import hashlib
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from despina_backends.core.disk_cache import cache_home, cached, digest_of, entry_name, file_stamp, hold_if_intact
from despina_backends.runtime import builder
from despina_backends.runtime.placement import Compiler, Gpu, Placement
from despina_backends.runtime.spec import FORMAT, GRAPH_FILE, GraphSpec, Profile
from despina_wire.errors import SetupError

MANIFEST_FILE = "manifest.json"
PLAN_FILE = "engine.plan"
REFERENCE_FILE = "reference.npz"
"""Sample inputs, and the outputs that ONNX Runtime gave for them on the CPU."""

TOLERANCE = 0.05
"""For the norm of an output's error, relative to its own. Half precision makes a tenth of this, a fault far more."""
_KEPT_VALUES = 1 << 16


class Value(msgspec.Struct, array_like=True):
    dtype: str
    dimensions: list[int | str]


class Manifest(msgspec.Struct):
    inputs: dict[str, Value]
    outputs: list[str]
    profiles: list[Profile]
    """The reference has one sample for each."""
    in_place: dict[str, str] = {}
    """Each output that must share its memory with an input."""


class Export:
    """Opens the cached export, writing it first if need be."""

    def __init__(self, spec: GraphSpec, precision: str, engines: str) -> None:
        self.name, self.precision = spec.name, precision
        key = {
            "name": spec.name,
            "format": [FORMAT, spec.format],
            "fingerprint": digest_of([spec.config, *map(_digest, spec.weights)]),
            "precision": precision,
        }
        write = partial(builder.build_in_child, f"the {spec.name}'s graph", partial(spec.write_export, precision))
        home, label = engines or f"{cache_home()}/engines", f"{spec.name}-{precision}-"
        self.folder = cached(key, write, home, label, lineage=(label, spec.source))
        self.graph = self.folder / GRAPH_FILE
        self.manifest = msgspec.json.decode((self.folder / MANIFEST_FILE).read_bytes(), type=Manifest)
        self.profiles = [profile | spec.export.sizes for profile in self.manifest.profiles]
        for name, ceiling in spec.export.ceilings.items():
            smallest, optimal, largest = self.profiles[-1][name]
            self.profiles[-1][name] = (smallest, min(optimal, ceiling), min(largest, ceiling))

    def bounds(self, profile: Profile) -> dict[str, list[tuple[int, ...]]]:
        """Each input's smallest, optimal and largest shape."""
        return {
            name: [
                tuple(profile[d][which] if isinstance(d, str) else d for d in value.dimensions) for which in range(3)
            ]
            for name, value in self.manifest.inputs.items()
        }

    def profile_for(self, shapes: Mapping[str, tuple[int, ...]]) -> int | None:
        """The index of the first profile that holds inputs of these shapes."""
        for index, profile in enumerate(self.profiles):
            if all(
                profile[dimension][0] <= size <= profile[dimension][2]
                for name, shape in shapes.items()
                for dimension, size in zip(self.manifest.inputs[name].dimensions, shape, strict=True)
                if isinstance(dimension, str)
            ):
                return index
        return None


def export_precisions(spec: GraphSpec, placement: Placement) -> tuple[str, ...]:
    """Those to try, in order. No export is in bf16, which ONNX Runtime could not check."""
    return ("fp32",) if placement.precision == "fp32" else spec.export.precisions


def first_export(spec: GraphSpec, placement: Placement) -> Export:
    """The export in the first precision that can hold the network."""
    *earlier, last = export_precisions(spec, placement)
    for precision in earlier:
        with suppress(SetupError):
            return Export(spec, precision, placement.engines)
    return Export(spec, last, placement.engines)


def thinned(array: NDArray[Any]) -> NDArray[np.float32]:
    """The values of an output that the reference keeps, evenly spread."""
    return array.flatten()[:: array.size // _KEPT_VALUES | 1].astype(np.float32)


def _digest(file: Path) -> str:
    """Of its contents, so that an export can move to another machine. The cache remembers it."""

    def write(folder: Path) -> None:
        with file.open("rb") as content:
            (folder / "digest").write_text(hashlib.file_digest(content, "sha256").hexdigest())

    return (cached({"digest_of": file_stamp(file)}, write, lineage=("digest", file)) / "digest").read_text()


def find_plan(export: Export, compiler: Compiler, gpu: Gpu | None, *, retries: bool = False) -> Path:
    """Compiles it if need be. A failure is remembered, so that loading does not repeat what preparing has tried."""
    plan, portable = plan_path(export, compiler, gpu), plan_path(export, compiler, None)
    if found := next((path for path in (plan, portable) if hold_if_intact(path.parent)), None):
        return found
    failure = plan.parent.with_suffix(".failed")

    def build(folder: Path) -> None:
        if failure.is_file() and not retries:
            raise SetupError(failure.read_text("utf-8", "replace"))
        failure.unlink(missing_ok=True)
        print(f"Compiling the {export.name} with {compiler.target} {compiler.version}", file=sys.stderr)
        try:
            compile_it = partial(compile_plan, export, compiler, gpu)
            builder.build_in_child(f"the {export.name}'s engine", compile_it, folder / PLAN_FILE)
        except SetupError as error:
            failure.write_text(str(error), "utf-8")
            raise

    key, label = _plan_key(export, compiler, gpu)
    return cached(key, build, str(export.folder), label) / PLAN_FILE


def plan_path(export: Export, compiler: Compiler, gpu: Gpu | None) -> Path:
    return export.folder / entry_name(*_plan_key(export, compiler, gpu)) / PLAN_FILE


def _plan_key(export: Export, compiler: Compiler, gpu: Gpu | None) -> tuple[dict[str, object], str]:
    """With its label. With no GPU, TensorRT-RTX compiles for every GPU that it knows."""
    hardware = f"{gpu.name}-sm{gpu.capability[0]}{gpu.capability[1]}" if gpu else "any"
    label = f"{compiler.target}-{compiler.version}-{hardware}-"
    return {"compiled_for": label, "profiles": export.profiles}, label


def compile_plan(export: Export, compiler: Compiler, gpu: Gpu | None, plan: Path) -> None:
    """This runs in a child process."""
    if gpu:  # TensorRT takes the first GPU that the process sees.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[gpu.index] if visible else str(gpu.index)
    trt = import_module(compiler.module)
    log = error_log(trt)
    trt_builder = trt.Builder(log)
    network = trt_builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse(_with_static_dimensions(export), str(export.graph)):
        raise ValueError(parser.get_error(0).desc())
    adjust_attention(trt, network, export)
    config = trt_builder.create_builder_config()
    if export.manifest.in_place and not compiler.needs_gpu:  # Or TensorRT-RTX cannot be recorded as a CUDA graph.
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if gpu and not compiler.needs_gpu:
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    for sizes in export.profiles:
        profile = trt_builder.create_optimization_profile()
        for name, shapes in export.bounds(sizes).items():
            profile.set_shape(name, *shapes)
        config.add_optimization_profile(profile)
    log.errors.clear()  # With no driver, TensorRT-RTX logs that, and goes on.
    engine = trt_builder.build_serialized_network(network, config)
    if engine is None:
        raise log.fault("TensorRT failed")
    plan.write_bytes(engine)


def adjust_attention(trt: Any, network: Any, export: Export) -> None:
    """Over a KV cache, the parser ignores `nonpad_kv_seqlen` and multiplies the keys by the scale's root, even by 1.

    Each would cost a pass over all of every slot, so such an attention is joined to the cache and its lengths here.
    """
    import onnx

    nodes = onnx.load(export.graph, load_external_data=False).graph.node
    cached_ones = {node.output[0]: node for node in nodes if node.op_type == "Attention" and any(node.input[6:])}
    tensors = [*map(network.get_input, range(network.num_inputs)), *map(network.get_output, range(network.num_outputs))]
    by_name = {tensor.name: tensor for tensor in tensors}
    for layer in list(network):
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.IAttentionInputLayer  # The bindings' own way to reach a layer's settings.
            attention = layer.attention
            attention.decomposable = True  # Or a head size with no fused kernel would fail the build.
            node = cached_ones.get(attention.get_output(0).name)
            if node and any(each.name == "scale" and each.f == 1 for each in node.attribute):
                attention.set_input(1, by_name[node.input[1]])
                attention.key_value_lengths = network.add_cast(by_name[node.input[6]], trt.int32).get_output(0)


def _with_static_dimensions(export: Export) -> bytes:
    """The graph, with each dimension that has only one size made static, as a KV cache's capacity must be."""
    import onnx

    model = onnx.load(export.graph, load_external_data=False)
    for value in (*model.graph.input, *model.graph.output):
        for dimension in value.type.tensor_type.shape.dim:
            sizes = {size for profile in export.profiles for size in profile.get(dimension.dim_param, ())}
            if len(sizes) == 1:
                dimension.dim_value = sizes.pop()
    content: bytes = model.SerializeToString()
    return content


def error_log(trt: Any) -> Any:
    """A logger that keeps the errors, since TensorRT reports a failure only by logging it and returning nothing.

    Its `fault(what)` makes an exception of the first error since the last call.
    """

    class Log(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
                self.errors.append(message)

        def fault(self, what: str) -> RuntimeError:
            errors, self.errors = self.errors, []
            cause = re.sub(r" ?In \w+ at \S+:\d+ ?", "", " ".join(errors[0].split())) if errors else ""
            return RuntimeError(f"{what}: {cause[:400]}" if cause else what)

    return Log()
