"""The `despina` command."""

import argparse
import os
import sys
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import asdict

from despina_backends.diffusion.options import DiffusionOptions
from despina_backends.text.options import EngineOptions
from despina_tools.arguments import Parser, flag, folder, size, whole
from despina_tools.platform_check import require_supported_platform
from despina_tools.settings import Settings
from despina_wire.errors import SetupError

_PORT = whole(0, 65535)
_NUMERIC_PARAMETERS = {
    "threads": (1, "threads for the model (default: one for each core)"),
    "context_length": (2, "tokens in a prompt and its reply (default: the model's)"),
    "max_sequences": (1, "choices generated at once"),
    "max_queued": (0, "requests that may wait beyond those, before a 429"),
    "step_tokens": (1, "tokens in one step; fewer keeps streams smoother beside a long prompt"),
    "kv_cache_mb": (1, "most memory for running sequences (default: half of the machine's)"),
    "draft_tokens": (0, "most tokens guessed ahead in a step; 0 turns it off"),
    "prefix_cache_mb": (0, "most memory for prefixes kept between requests"),
    "max_pixels": (1, "most pixels in a picture that is made"),
    "batch_pixels": (1, "most pixels, over all pictures, in one pass of a denoiser"),
    "work_memory_mb": (1, "most memory that an image stage may take for a request (default: what is free)"),
}
_PARAMETERS = ("precision", "trust_request_chat_template", "no_safety_checker", *_NUMERIC_PARAMETERS)


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="despina", description="An OpenAI-compatible inference server on NVIDIA Triton.")
    parser.add_argument("--version", action="version", version=f"despina {version('despina')}")
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser("serve", help="serve models")
    commands.add_parser("bench", help="measure a server's latency and throughput")  # It reads its own flags.
    serve.add_argument("models", nargs="*", metavar="MODEL", help="a Hugging Face id or a folder")
    serve.add_argument(
        "--model-repository", type=Path, metavar="DIR", help="instead of the one that comes with Despina"
    )
    serve.add_argument("--host", help="where the API listens (default: 127.0.0.1)")
    serve.add_argument("--port", type=_PORT, help="(default: 8000; 0 picks a free one)")
    serve.add_argument("--store", metavar="URL", help="PostgreSQL or SQLite, for responses (default: a file of yours)")
    serve.add_argument("--store-days", type=whole(0), metavar="N", help="days they are kept (default: 30; 0: forever)")
    serve.add_argument(
        "--allow-media-host", action="append", metavar="HOST", help="fetch media from it, even if it is private"
    )
    serve.add_argument("--output-root", type=folder, metavar="DIR", help="let requests save pictures under it")

    triton = serve.add_argument_group("Triton")
    form = triton.add_mutually_exclusive_group()
    form.add_argument("--triton-only", action="store_true", help="run Triton and its supervisor, with no API")
    form.add_argument("--frontend-only", action="store_true", help="run the API, for a Triton that runs elsewhere")
    triton.add_argument("--triton-host", metavar="HOST", help="where Triton listens (default: 127.0.0.1)")
    triton.add_argument("--triton-port", type=_PORT, metavar="PORT", help="its gRPC port (default: a free one)")
    triton.add_argument("--triton-http-port", type=_PORT, metavar="PORT", help="its HTTP port (default: a free one)")
    triton.add_argument("--verbose", action="store_true", help="show all of Triton's log")

    models = serve.add_argument_group("models")
    models.add_argument("--precision", choices=["int8", "fp32", "int4"], help="(default: int8 for a graph)")
    models.add_argument("--trust-request-chat-template", action="store_true", help="let requests bring a template")
    models.add_argument("--lora", action="append", metavar="NAME=PATH", help="a LoRA for the first model of its kind")
    models.add_argument("--no-safety-checker", action="store_true", help="do not run an image model's own")
    models.add_argument("--memory-budget", type=size, metavar="SIZE", help="unload idle models beyond it, such as 4G")
    defaults = asdict(DiffusionOptions(checkpoint="")) | asdict(EngineOptions(checkpoint=""))
    for name, (low, meaning) in _NUMERIC_PARAMETERS.items():
        default = defaults[name]
        suffix = "" if default is None else f" (default: {default})"
        models.add_argument(flag(name), type=whole(low), metavar="N", help=meaning + suffix)
    return parser


def read_settings(arguments: list[str] | None = None) -> Settings:
    parsed = vars(build_parser().parse_args(arguments))
    given = {name: value for name, value in parsed.items() if value not in (None, []) and value is not False}
    del given["command"]
    if "frontend_only" in given:
        _refuse(
            given,
            "frontend_only",
            ("models", "model_repository", "triton_http_port", "verbose", "lora", "memory_budget", *_PARAMETERS),
        )
        if not given.get("triton_port"):
            raise SetupError("--frontend-only needs --triton-port, the gRPC port of the Triton to use.")
    if "triton_only" in given:
        _refuse(given, "triton_only", ("host", "port", "store", "store_days", "allow_media_host", "output_root"))
    parameters = {name: str(given.pop(name)).lower() for name in _PARAMETERS if name in given}
    return Settings(parameters=parameters, **given)


def _refuse(given: dict[str, object], form: str, names: tuple[str, ...]) -> None:
    for name in names:
        if name in given:
            raise SetupError(f"{'MODEL' if name == 'models' else flag(name)} has no effect with {flag(form)}.")


def _serve() -> None:
    settings = read_settings()
    if not settings.frontend_only:
        require_supported_platform()
    # gRPC reads these on import. Our children all exec, so its handlers for fork only make noise.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    from despina_tools.serve import serve

    serve(settings)


def main() -> None:
    try:
        if sys.argv[1:2] == ["bench"]:
            from despina_tools.bench.command import bench

            sys.exit(bench(sys.argv[2:]))
        _serve()
    except SetupError as error:
        sys.exit(f"despina: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
