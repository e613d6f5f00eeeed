"""Hold an export against the kernels of ONNX Runtime's CUDA provider, with no GPU.

The provider leaves a node that it has no kernel for to the CPU, in silence, with a copy each way. The list of its
kernels comes from the `onnxruntime-gpu` wheel, which the first use downloads (350 MB) and reads in a child process.
"""

import ctypes
import json
import math
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from filelock import FileLock

_OPEN_ENDED = 2**31 - 1
_MAX_RANK = 8
"""The kernels take dimensions and strides in arrays of this size."""


def assert_runs_on_cuda(spec, precision="fp16"):
    """Exports a `GraphSpec`, unless the cache has it. A folder that `finish_export` has ended will do too."""
    from despina_backends.runtime.exports import Export

    faults = cuda_faults(spec if isinstance(spec, Path) else Export(spec, precision, "").folder)
    assert not faults, "\n".join(faults)


def cuda_faults(folder):
    """Types and shapes are those that each value has when the CPU runs the export's own samples."""
    from despina_backends.runtime.exports import REFERENCE_FILE
    from despina_backends.runtime.spec import GRAPH_FILE

    model, faults = onnx.load(folder / GRAPH_FILE), set()
    opsets = {each.domain: each.version for each in model.opset_import}
    nodes = _nodes_on_data(model.graph)
    for values in _values(model, np.load(folder / REFERENCE_FILE)):
        for node in nodes:
            schema = onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain)
            found = _why_no_kernel(node, schema, values), _why_wrong_shapes(node, values)
            faults.update(f"{node.op_type} {fault}" for fault in found if fault)
    return sorted(faults)


def _nodes_on_data(graph):
    """The others work on constants, which are folded, or on shapes, which belong on the CPU."""
    data, nodes = {value.name for value in graph.input}, []
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and data.intersection(node.input):
            data.update(filter(None, node.output))
            nodes.append(node)
    return nodes


def _values(model, reference):
    """For each sample, the type and the shape of every value."""
    graph, options = model.graph, onnxruntime.SessionOptions()
    constants = {each.name: (each.data_type, tuple(each.dims)) for each in graph.initializer}
    inner = {name for node in graph.node for name in node.output if name} - {each.name for each in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for index in sorted({name.partition("/")[0] for name in reference}):
        arrays = {each.name: reference[f"{index}/in/{each.name}"] for each in graph.input}
        arrays |= zip((each.name for each in graph.output), session.run(None, arrays), strict=True)
        yield constants | {name: (onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for name, x in arrays.items()}


def _why_no_kernel(node, schema, values):
    types = set()
    for formals, names in ((schema.inputs, node.input), (schema.outputs, node.output)):
        for index, name in enumerate(names):
            if name:
                formal = formals[min(index, len(formals) - 1)]  # The last may repeat.
                kind = f"tensor({onnx.TensorProto.DataType.Name(values[name][0]).lower()})"
                types |= {(formal.type_str, kind), (formal.name, kind)}
    version = schema.since_version
    # A kernel with no last version serves only its first, since a later one might mean something else.
    kernels = [
        constraints
        for (first, last), constraints in cuda_kernels()[node.domain, node.op_type]
        if first == version or first < version <= last < _OPEN_ENDED
    ]
    if not kernels:
        return f"has no CUDA kernel for its version {version}"
    if not any(all(kind in kernel.get(name, [kind]) for name, kind in types) for kernel in kernels):
        return f"has no CUDA kernel for {sorted(each for each in types if any(each[0] in one for one in kernels))}"
    return ""


def _why_wrong_shapes(node, values):
    """The list says nothing of shapes. These are cases that the standard allows and the CUDA kernels do not."""
    shapes = [values[name][1] if name else None for name in node.input]
    if max(len(values[name][1]) for name in (*node.input, *node.output) if name) > _MAX_RANK:
        return f"has more than {_MAX_RANK} dimensions"
    if node.op_type in ("LayerNormalization", "RMSNormalization"):
        axis = next((each.i for each in node.attribute if each.name == "axis"), -1)
        for shape in shapes[1:]:
            if shape is not None and math.prod(shape) != math.prod(shapes[0][axis:]):
                return f"has a scale or bias of {list(shape)} for rows of {list(shapes[0][axis:])}"
    if node.op_type == "Attention" and len(shapes) > 3 and shapes[3] is not None:
        queries, keys, _, mask = shapes[:4]
        if mask[-2:] != (queries[-2], keys[-2]):
            return f"has a mask of {list(mask)} for {queries[-2]} queries and {keys[-2]} keys"
    return ""


@cache
def cuda_kernels():
    """By domain and operator: each kernel's first and last version, and the types that it takes."""
    path = Path(sys.prefix, f"cuda-kernels-{onnxruntime.__version__}.json")
    with FileLock(path.with_suffix(".lock")), tempfile.TemporaryDirectory() as scratch:
        if not path.exists():
            install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", scratch]
            wheel = f"onnxruntime-gpu=={onnxruntime.__version__}"
            subprocess.run([sys.executable, "-m", "pip", *install, wheel], check=True)
            run = f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"  # It imports from its folder.
            path.write_bytes(subprocess.check_output([sys.executable, "-c", run], cwd=scratch))
    kernels = defaultdict(list)
    for domain, name, *kernel in json.loads(path.read_bytes()):
        kernels[domain, name].append(kernel)
    return kernels


def _print_kernels():
    """Listing them needs NVIDIA's libraries only to link, so it gets link stubs, whose functions do nothing."""
    providers = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime_providers_*.so")
    linked = subprocess.check_output(["readelf", "--wide", "--dynamic", "--dyn-syms", *providers], text=True)
    functions = set(re.findall(r"UND (_*cu\w+|create\w+_INTERNAL|getInfer\w+|getPluginRegistry)", linked))
    source = "".join(f"long {name}(void) {{ return 0; }}" for name in functions)
    for library in set(re.findall(r"\[(lib(?:cu|nv)\S+)\]", linked)):
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library},--default-symver"]
        subprocess.run(["gcc", *flags, "-o", library, "-xc", "-"], input=source, text=True, check=True)
        ctypes.CDLL(f"./{library}", ctypes.RTLD_GLOBAL)
    listed = onnxruntime.capi._pybind_state.get_all_opkernel_def()
    kernels = [each for each in listed if each.provider == "CUDAExecutionProvider"]
    assert kernels
    print(json.dumps([(each.domain, each.op_name, each.version_range, each.type_constraints) for each in kernels]))


if __name__ == "__main__":
    _print_kernels()
