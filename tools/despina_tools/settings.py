"""The settings of `despina serve`, and the flags and environment variables that give them."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from msgspec.structs import asdict

from despina_backends.core.options import ENGINE_KEY_VARIABLE, Precision
from despina_backends.diffusion.kind import DiffusionOptions
from despina_backends.llm.options import EngineOptions
from despina_frontend.middleware import REQUEST_SECONDS
from despina_tools.arguments import (
    ADMIN_KEY_VARIABLE,
    Parser,
    adapters_by_modality,
    alias,
    api_key,
    assignment,
    device,
    flag,
    folder,
    host_and_port,
    host_name,
    model_name,
    number,
    origin,
    refuse,
    server_url,
    size,
    take_api_keys,
    take_key,
    whole,
)
from despina_wire.errors import SetupError

DRAIN_SECONDS = 25
"""Within the 30 that Kubernetes allows by default."""

_DESCRIPTION = "Serve models through an OpenAI-compatible API."
_PORT = whole(0, 65535)
_NUMERIC_PARAMETERS = {
    "threads": (1, "threads for the model (default: one for each core)"),
    "context_length": (2, "tokens in a prompt and its reply (default: the model's, and at most 8192 on a GPU)"),
    "max_sequences": (1, "choices generated at once"),
    "max_queued": (0, "requests that may wait beyond those, before a 429"),
    "step_tokens": (1, "tokens in one step; fewer keeps streams smooth beside a prefill (default: 128; GPU: 1024)"),
    "kv_cache_mb": (1, "most memory for the KV cache (default: what is free)"),
    "draft_tokens": (0, "most tokens that speculative decoding proposes in a step; 0 turns it off"),
    "prefix_cache_mb": (0, "most memory for idle prefixes, beyond that (default: what sequences leave)"),
    "max_voice_downloads": (0, "voices that requests may have downloaded, beyond the allowed ones (default: 8)"),
    "max_pixels": (1, "most pixels in a generated image"),
    "batch_pixels": (1, "most pixels, over all images, in one pass of a denoiser"),
    "work_memory_mb": (1, "most memory that an image stage may take for a request (default: what is free)"),
}
_FRONTEND_FLAGS = (
    *("host", "port", "store", "store_days", "allow_media_host", "mm_processor_cache_gb", "output_root"),
    *("api_key", "cors_origin", "request_timeout", "enable_log_outputs"),
    *("alias", "served_model_name"),
)
_COMMON_FLAGS = (
    *("frontend_only", "triton_address", "triton_host", "triton_port"),
    *("admin_key", "allow_host", "drain_seconds", "log_format", "log_prompts"),
)
"""Every flag that is in neither list is for the half that runs Triton."""


@dataclass(frozen=True)
class Settings:
    models: list[str] = field(default_factory=list)
    model_repository: Path | None = None
    parameters: dict[str, str] = field(default_factory=dict)
    """The flags that have no field here. They are laid over the `parameters` of every stage that knows them."""
    checkpoints: dict[str, str] = field(default_factory=dict)
    """By ensemble."""
    devices: dict[str, str] = field(default_factory=dict)
    """By model, ensemble or stage."""
    lora: list[str] = field(default_factory=list)
    """Each is NAME=PATH, for the first model of its kind."""
    default_mm_loras: dict[str, str] = field(default_factory=dict)
    """By modality, an adapter's name or folder."""
    draft_model: str = ""
    engine_url: str = ""
    """These two are for the first language model."""
    engine_key: str = field(default="", repr=False)
    memory_budget: int | None = None
    """In bytes."""
    gpu_memory: int | None = None
    """The same, on each GPU."""
    alias: dict[str, str] = field(default_factory=dict)
    served_model_name: list[str] = field(default_factory=list)
    allow_media_host: list[str] = field(default_factory=list)
    mm_processor_cache_gb: float = 0.5
    """For the files that requests name with a uuid."""
    output_root: Path | None = None
    """The one folder that requests may have their images written in."""
    store: str | None = None
    """A database URL. By default, SQLite in the user's data folder."""
    store_days: int = 30
    host: str = "127.0.0.1"
    port: int = 8000
    triton_host: str = "127.0.0.1"
    triton_port: int = 0
    triton_http_port: int = 0
    triton_address: list[str] = field(default_factory=list)
    """Each is HOST:PORT, where the host may stand for several Tritons."""
    status_port: int = 0
    api_key: list[str] = field(default_factory=list, repr=False)
    admin_key: str = field(default="", repr=False)
    cors_origin: list[str] = field(default_factory=list)
    allow_host: list[str] = field(default_factory=list)
    """Names by which clients may call a server that takes no key."""
    request_timeout: int = REQUEST_SECONDS
    drain_seconds: int = DRAIN_SECONDS
    log_format: str = "text"
    log_prompts: bool = False
    enable_log_outputs: bool = False
    triton_only: bool = False
    frontend_only: bool = False
    verbose: bool = False

    @property
    def triton_grpc(self) -> str:
        return address(self.triton_host, self.triton_port)


def address(host: str, port: int) -> str:
    """How a client on this machine reaches what listens there."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def read_settings(arguments: list[str], command: str = "despina serve", description: str = _DESCRIPTION) -> Settings:
    given = _build_parser(command, description).given(arguments)
    _check_mode(given)
    if "triton_only" not in given:  # These are secrets, which a command line would show to every user.
        given = {"api_key": take_api_keys(), "store": os.environ.pop("DESPINA_STORE", "") or None} | given
    if given.setdefault("admin_key", take_key(ADMIN_KEY_VARIABLE)) in given.get("api_key", ()):
        raise SetupError("The --admin-key is an API key too, so clients could change the server; choose another.")
    if "engine_url" in given:
        given.setdefault("engine_key", take_key(ENGINE_KEY_VARIABLE))
    else:
        refuse(given, ["engine_key"], "without --engine-url")
    given["alias"] = _aliases(given.get("alias", []), given.get("served_model_name", []))
    checkpoints, devices = dict(given.pop("checkpoint", ())), dict(given.pop("device", ()))
    parameters = {"device": devices.pop("")} if "" in devices else {}
    for name in given.keys() - Settings.__dataclass_fields__:
        parameters[name] = "true" if (value := given.pop(name)) is True else str(value)
    return Settings(parameters=parameters, devices=devices, checkpoints=checkpoints, **given)


def _aliases(pairs: list[tuple[str, str]], served_names: list[str]) -> dict[str, str]:
    for name, count in Counter([*(name for name, _ in pairs), *served_names]).items():
        if count > 1:
            raise SetupError(f"The name '{name}' is given twice, by --alias or --served-model-name.")
    return dict(pairs)


def _build_parser(command: str, description: str) -> Parser:
    serve = Parser(prog=command, description=description)
    serve.add_argument("models", nargs="*", metavar="MODEL", help="a Hugging Face id[:QUANT], a folder or a GGUF file")
    serve.add_argument(
        "--model-repository", type=Path, metavar="DIR", help="instead of the one that comes with Despina"
    )
    serve.add_argument("--host", help="where the API listens (default: 127.0.0.1)")
    serve.add_argument("--port", type=_PORT, help="(default: 8000; 0 picks a free one)")
    serve.add_argument(
        "--alias", action="append", type=alias, metavar="NAME=MODEL", help="another name for it; * matches any text"
    )
    serve.add_argument(
        "--served-model-name", action="extend", nargs="+", type=model_name, metavar="NAME", help="for the first model"
    )
    serve.add_argument("--store", metavar="URL", help="PostgreSQL or SQLite, for responses (default: a file of yours)")
    serve.add_argument("--store-days", type=whole(0), metavar="N", help="days they are kept (default: 30; 0: forever)")
    serve.add_argument(
        "--allow-media-host", action="append", metavar="HOST", help="fetch media from it, even if it is private"
    )
    serve.add_argument(
        "--mm-processor-cache-gb",
        type=number,
        metavar="GIB",
        help=f"for files that have a uuid (default: {Settings.mm_processor_cache_gb}; 0: none)",
    )
    serve.add_argument("--output-root", type=folder, metavar="DIR", help="let requests save images under it")

    operation = serve.add_argument_group("operation")
    operation.add_argument(
        "--api-key", action="append", type=api_key, metavar="KEY", help="require one (default: from DESPINA_API_KEY)"
    )
    operation.add_argument(
        "--admin-key", type=api_key, metavar="KEY", help=f"for /admin/models (default: from {ADMIN_KEY_VARIABLE})"
    )
    operation.add_argument("--cors-origin", action="append", type=origin, metavar="ORIGIN", help="let its pages call")
    operation.add_argument(
        "--allow-host", action="append", type=host_name, metavar="NAME", help="a name that clients call this server by"
    )
    seconds: dict[str, Any] = {"type": whole(0), "metavar": "SECONDS"}
    operation.add_argument("--request-timeout", **seconds, help=f"(default: {Settings.request_timeout}; 0: none)")
    operation.add_argument("--drain-seconds", **seconds, help=f"after SIGTERM (default: {Settings.drain_seconds})")
    operation.add_argument("--log-format", choices=["text", "json"], help="json also logs each request (default: text)")
    operation.add_argument("--log-prompts", action="store_true", help="log what requests say")
    operation.add_argument("--enable-log-outputs", action="store_true", help="log the text of replies")

    triton = serve.add_argument_group("Triton")
    mode = triton.add_mutually_exclusive_group()
    mode.add_argument("--triton-only", action="store_true", help="run Triton and its supervisor, with no API")
    mode.add_argument("--frontend-only", action="store_true", help="run the API, for a Triton that runs elsewhere")
    triton.add_argument("--triton-host", metavar="HOST", help="where Triton listens (default: 127.0.0.1)")
    triton.add_argument("--triton-port", type=_PORT, metavar="PORT", help="its gRPC port (default: a free one)")
    triton.add_argument("--triton-http-port", type=_PORT, metavar="PORT", help="its HTTP port (default: a free one)")
    triton.add_argument(
        "--triton-address", action="append", type=host_and_port, metavar="HOST:PORT", help="one of several to use"
    )
    triton.add_argument("--status-port", type=whole(1, 65535), metavar="PORT", help="for a Triton's probes and metrics")
    triton.add_argument("--verbose", action="store_true", help="show all of Triton's log")

    models = serve.add_argument_group("models")
    models.add_argument(
        "--checkpoint", action="append", type=assignment, metavar="ENSEMBLE=MODEL", help="change a repository's model"
    )
    models.add_argument(
        "--device", action="append", type=device, metavar="[NAME=]DEVICE", help="auto, cpu or cuda:N; for all, or one"
    )
    runners = ["auto", "tensorrt", "onnxruntime", "torch"]
    models.add_argument("--runner", choices=runners, help="the first to try; tensorrt is a demand (default: auto)")
    models.add_argument("--engines", type=folder, metavar="DIR", help="what `despina build --out` wrote")
    models.add_argument("--precision", choices=get_args(Precision), help="(default: int8 for a graph; GPU: half)")
    models.add_argument("--draft-model", metavar="MODEL", help="a small model that drafts for the first language model")
    models.add_argument(
        "--engine-url", type=server_url, metavar="URL", help="a vLLM server that runs the first language model"
    )
    models.add_argument("--engine-key", type=api_key, metavar="KEY", help="its key (default: from DESPINA_ENGINE_KEY)")
    models.add_argument("--trust-request-chat-template", action="store_true", help="let requests bring a template")
    models.add_argument("--global-priority", action="store_true", help="let `priority` put one key before another")
    models.add_argument("--lora", action="append", metavar="NAME=PATH", help="a LoRA for the first model of its kind")
    models.add_argument(
        "--default-mm-loras", type=adapters_by_modality, metavar="JSON", help="adapters for image, video and audio"
    )
    for prefix, value, meaning in (
        ("--", "true", "leave the tools out of such a prompt (the default)"),
        ("--no-", "false", "keep them in it, as vLLM does"),
    ):
        name = "exclude-tools-when-tool-choice-none"
        models.add_argument(prefix + name, dest=name.replace("-", "_"), action="store_const", const=value, help=meaning)
    models.add_argument("--no-safety-checker", action="store_true", help="do not run an image model's own")
    models.add_argument("--allowed-voices", metavar="NAMES", help="may always be downloaded; such as 'de_DE-*,fr_*'")
    models.add_argument(
        "--memory-budget", type=size, metavar="SIZE", help="for all models' weights and caches, such as 4G"
    )
    models.add_argument("--gpu-memory", type=size, metavar="SIZE", help="the same, on each GPU (default: what is free)")
    defaults = asdict(DiffusionOptions(checkpoint="")) | asdict(EngineOptions(checkpoint=""))
    for name, (low, meaning) in _NUMERIC_PARAMETERS.items():
        default = defaults.get(name)
        suffix = "" if default is None else f" (default: {default})"
        models.add_argument(flag(name), type=whole(low), metavar="N", help=meaning + suffix)
    return serve


def _check_mode(given: dict[str, object]) -> None:
    if "frontend_only" in given:
        refuse(given, sorted(given.keys() - {*_FRONTEND_FLAGS, *_COMMON_FLAGS}), "with --frontend-only")
        if "triton_address" in given:
            refuse(given, ("triton_host", "triton_port"), "with --triton-address")
        elif not given.get("triton_port"):
            raise SetupError("--frontend-only needs --triton-address or --triton-port, for the gRPC of its Triton.")
    elif "triton_address" in given:
        raise SetupError("--triton-address needs --frontend-only.")
    if "triton_only" in given:
        refuse(given, _FRONTEND_FLAGS, "with --triton-only")
    elif "status_port" in given:
        raise SetupError("--status-port needs --triton-only; the API has the same routes.")
