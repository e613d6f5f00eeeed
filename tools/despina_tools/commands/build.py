"""`despina build`: export a model's graphs, and compile them, ahead of serving."""

from pathlib import Path

from despina_backends import registry
from despina_backends.core.disk_cache import prune
from despina_backends.runtime.exports import find_plan, first_export
from despina_backends.runtime.placement import TARGETS, Compiler, Gpu, Placement, find_compilers, find_driver
from despina_tools.arguments import Parser, refuse, whole
from despina_tools.supervisor.platform_check import TENSORRT_REQUIREMENTS
from despina_wire.errors import SetupError


def build(arguments: list[str]) -> None:
    parser = Parser(prog="despina build", description="Export a model's graphs, and compile them with TensorRT.")
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face id[:QUANT], a folder or a GGUF file")
    parser.add_argument("--target", choices=["onnx", *TARGETS], required=True, help="onnx only exports")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for `serve --engines` (default: in the cache)")
    parser.add_argument("--precision", choices=["fp16", "fp32"], help="(default: fp16, where it does not overflow)")
    parser.add_argument("--context-length", type=whole(2), metavar="N", help="of a decoder's engine, as it is served")
    parser.add_argument("--gpu", type=whole(0), metavar="N", help="the one to compile for (default: the first)")
    options = parser.parse_args(arguments)

    compiler, gpu = None, None
    if options.target == "onnx":
        refuse(parser.given(arguments), ("gpu", "context_length"), "with --target onnx")
    else:
        compiler, gpu = _compiler_for(options.target, options.gpu)
    placement = Placement(precision=options.precision, engines=str(options.out.absolute()) if options.out else "")
    specs = registry.graph_specs(options.model, options.context_length)
    if options.context_length and not any(spec.export.sizes for spec in specs):
        raise SetupError("--context-length is for a model that generates text.")
    for spec in specs:
        export = first_export(spec, placement)
        print(find_plan(export, compiler, gpu, retries=True) if compiler else export.graph, flush=True)
    prune()


def _compiler_for(target: str, index: int | None) -> tuple[Compiler, Gpu | None]:
    compiler, driver = next((each for each in find_compilers() if each.target == target), None), find_driver()
    if compiler is None:
        raise SetupError(f"--target {target} is not installed; run: pip install '{TENSORRT_REQUIREMENTS[target]}'")
    gpu = next((gpu for gpu in driver.gpus if gpu.index == (index or 0)), None)
    if gpu is None and (compiler.needs_gpu or index is not None):
        raise SetupError(f"Cannot compile for GPU {index or 0}: {driver.fault or 'there is none of that number'}.")
    if compiler.serves(gpu):
        return compiler, gpu
    if gpu and index is not None:
        raise SetupError(f"TensorRT-RTX does not target the {gpu.name}; use --target tensorrt.")
    return compiler, None
