"""Which hot paths there are, and which runners this machine has for them. It needs only torch and transformers."""

import os
import platform
import re
from dataclasses import asdict
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from despina_backends.selftest.comparison import Target

_GRAPHS = ("cpu", "onnxruntime", "tensorrt")
_PATHS = {
    "decoder": dict.fromkeys(_GRAPHS, "graphs:decoder") | {"torch": "decoders:in_torch"},
    "experts": dict.fromkeys(_GRAPHS, "graphs:decoder") | {"torch": "decoders:in_torch"},
    "recurrent": dict.fromkeys(("cpu", "torch"), "graphs:decoder"),
    "vision": dict.fromkeys(_GRAPHS, "graphs:vision_encoder"),
    "whisper": dict.fromkeys(_GRAPHS, "graphs:whisper"),
    "embeddings": dict.fromkeys(_GRAPHS, "graphs:embedder"),
    "reranker": dict.fromkeys(_GRAPHS, "graphs:reranker"),
    "qwen3-omni": dict.fromkeys(_GRAPHS, "graphs:omni"),
    "qwen2.5-omni": dict.fromkeys(_GRAPHS, "graphs:omni"),
    "qwen3-talker": dict.fromkeys(_GRAPHS, "graphs:talker"),
    "qwen2.5-talker": dict.fromkeys(_GRAPHS, "graphs:talker"),
    "stable-diffusion": dict.fromkeys((*_GRAPHS, "torch"), "images:picture"),
    "flux": {"torch": "images:picture"},
}
"""For each runner, the module and the function. A module is imported only if it runs, since its packages may lack."""

_PACKAGES = r"(despina|torch|transformers|triton|diffusers|numpy|onnx.*|tensorrt(.rtx)?(.cu\d+)?|nvidia.cudnn.*)$"


def survey(device: str) -> dict[str, Any]:
    """The device, facts for the report, and each path and runner with the reason to skip it, if there is one."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = "cuda:0" if device == "cuda" else device
    facts = {
        "System": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "CPU": f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}",
        "Packages": ", ".join(
            sorted({f"{each.name} {each.version}" for each in distributions() if re.match(_PACKAGES, each.name or "")})
        ),
        "Device": device,
    }
    if device != "cpu":
        gpu = torch.cuda.get_device_properties(device)
        facts["GPU"] = f"{gpu.name}, sm{gpu.major}{gpu.minor}, {gpu.total_memory >> 20} MiB"
    skips: dict[str, str] = {}
    if not _why_missing("graphs"):
        from despina_backends.selftest.graphs import survey_runners

        facts["Driver"], skips = survey_runners(device)
    cases = [
        (path, runner, _why_missing(function.partition(":")[0]) or skips.get(runner, ""))
        for path, functions in _PATHS.items()
        for runner, function in functions.items()
    ]
    return {"device": device, "facts": facts, "cases": cases}


def run_path(path: str, runner: str, device: str, folder: Path) -> dict[str, Any]:
    """A `Comparison`, as JSON. `folder` is for the checkpoint."""
    target = Target(path, runner, "cpu" if runner == "cpu" else device, folder)
    with torch.no_grad():
        return asdict(resolve_name(f"{__package__}.{_PATHS[path][runner]}")(target))


def _why_missing(module: str) -> str:
    try:
        import_module(f"{__package__}.{module}")
    except ModuleNotFoundError as error:
        if str(error.name).startswith("despina"):
            raise
        return f"{error.name} is not installed"
    return ""
