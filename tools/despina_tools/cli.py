"""The `despina` command. It imports only the subcommand that was named, so that each starts quickly."""

import os
import sys
from collections.abc import Callable
from importlib.metadata import version

from despina_tools.arguments import Parser
from despina_wire.errors import SetupError
from despina_wire.logs import is_json, log

COMMANDS = {
    "serve": "serve models",
    "pull": "download and build models, to serve them later with no network",
    "build": "export a model, and compile it with TensorRT",
    "bench": "measure a server's latency and throughput",
    "soak": "load a server on this machine, and look for faults and leaks",
    "doctor": "check what Despina needs of this machine",
    "selftest": "run every hot path on random weights, against the CPU, and write a report",
}


def main() -> None:
    parser = Parser(prog="despina", description="An OpenAI-compatible inference server on NVIDIA Triton.")
    parser.add_argument("--version", action="version", version=f"despina {version('despina')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, meaning in COMMANDS.items():
        commands.add_parser(name, help=meaning)
    command = parser.parse_args(sys.argv[1:2]).command
    # gRPC reads these on import. Our children all exec, so its handlers for fork only make noise.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        sys.exit(_import_command(command)(sys.argv[2:]))
    except SetupError as error:
        if is_json():
            log.error("%s", error)
        sys.exit(1 if is_json() else f"despina: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _import_command(name: str) -> Callable[[list[str]], int | None]:
    """Each parses its own flags, and returns the exit status."""
    run: Callable[[list[str]], int | None]
    match name:
        case "serve":
            from despina_tools.commands.serve import serve as run
        case "pull":
            from despina_tools.commands.pull import pull as run
        case "build":
            from despina_tools.commands.build import build as run
        case "bench":
            from despina_tools.commands.bench.command import bench as run
        case "soak":
            from despina_tools.commands.soak import soak as run
        case "selftest":
            from despina_tools.commands.selftest import selftest as run
        case _:
            from despina_tools.commands.doctor import doctor as run
    return run
