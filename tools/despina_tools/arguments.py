"""What the subcommands share in reading a command line."""

import argparse
import json
import os
import re
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import Any, NoReturn

from despina_backends.core.options import DEVICE_PATTERN
from despina_wire.errors import SetupError
from despina_wire.packing import MODALITIES

KEY_VARIABLE = "DESPINA_API_KEY"
"""Not OPENAI_API_KEY, which would then reach every server that someone measures."""
ADMIN_KEY_VARIABLE = "DESPINA_ADMIN_KEY"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"despina: {message}; see '{self.prog} --help'.\n")

    def given(self, arguments: list[str]) -> dict[str, Any]:
        """The values of only those flags that were given."""
        parsed = vars(self.parse_args(arguments))
        return {name: value for name, value in parsed.items() if value not in (None, []) and value is not False}


def refuse(given: Container[str], names: Iterable[str], condition: str) -> None:
    """A flag that would do nothing is a mistake."""
    for name in names:
        if name in given:
            raise SetupError(f"{'MODEL' if name == 'models' else flag(name)} has no effect {condition}.")


def whole(low: int, high: int = 2**31) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            limits = f"{low} or more" if high == 2**31 else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"'{text}' is not a whole number, {limits}")
        return int(text)

    return parse


def number(text: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d*)?|\.\d+", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a number, 0 or more")
    return float(text)


def size(text: str) -> int:
    """Bytes, from a size such as 512M or 1.5GiB. A bare number is in MiB, as in the other flags."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?(?:([MGT])(?:I?B)?)?", text.strip().upper())
    if not match or not (count := int(float(match[1]) * 1024 ** (2 + "MGT".index(match[2] or "M")))):
        raise argparse.ArgumentTypeError(f"'{text}' is not a size, such as 4G or 1500M")
    return count


def folder(text: str) -> Path:
    if not (text and (path := Path(text).expanduser()).is_dir()):
        raise argparse.ArgumentTypeError(f"'{text}' is not a folder")
    return path.resolve()


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def device(text: str) -> tuple[str, str]:
    """What it is for, which is empty for all stages, and the device."""
    name, _, value = text.rpartition("=")
    if not re.match(DEVICE_PATTERN, value):
        raise argparse.ArgumentTypeError(f"'{value}' is not auto, cpu, cuda or cuda:N")
    return name, value


def assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"'{text}' is not ENSEMBLE=MODEL")
    return name, value


def model_name(text: str) -> str:
    if text.strip() in ("", "default"):
        raise argparse.ArgumentTypeError(f"'{text}' always means the first model for a job; choose another name")
    return text.strip()


def alias(text: str) -> tuple[str, str]:
    name, _, model = text.partition("=")
    if not (name and model.strip()):
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=MODEL")
    return model_name(name), model.strip()


def adapters_by_modality(text: str) -> dict[str, str]:
    """From a JSON object, as vLLM takes it."""
    try:
        pairs = json.loads(text, object_pairs_hook=tuple)
    except ValueError:
        pairs = None
    if not (
        isinstance(pairs, tuple) and all(isinstance(each, str) and each.isprintable() and each for _, each in pairs)
    ):
        raise argparse.ArgumentTypeError("""give a JSON object of names or folders, such as '{"image": "./adapter"}'""")
    for modality, _ in pairs:
        if modality not in MODALITIES:
            raise argparse.ArgumentTypeError(f"{modality!r} is not one of {', '.join(MODALITIES)}")
    if len(by_modality := dict(pairs)) < len(pairs):
        raise argparse.ArgumentTypeError("a modality is given twice")
    return by_modality


def host_and_port(text: str) -> str:
    match = re.fullmatch(r"(?:[A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})", text)
    if not (match and 0 < int(match[1]) < 65536):
        raise argparse.ArgumentTypeError(f"'{text}' is not HOST:PORT")
    return text


def server_url(text: str) -> str:
    """Without the `/v1` that OpenAI's clients take. The error does not show it, since it may hold a password."""
    match = re.fullmatch(r"(https?://(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::(\d{1,5}))?(?:/[\w.~%/-]*)?)", text, re.ASCII)
    if not match or int(match[2] or 0) > 65535:
        raise argparse.ArgumentTypeError("give a URL such as http://vllm:8000, with no password and no query")
    return re.sub(r"(?<!/)/v1$", "", text.rstrip("/"))


def host_name(text: str) -> str:
    """As in a `Host` header, whose port does not count."""
    if not (match := re.fullmatch(r"(\*|[a-z0-9_.-]*[a-z0-9_])\.?(?::\d+)?", text.lower())):
        raise argparse.ArgumentTypeError(f"'{text}' is not * or a host's name, such as llm.example.com")
    return match[1]


def origin(text: str) -> str:
    """As a browser sends it."""
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", plain := text.lower().rstrip("/")):
        raise argparse.ArgumentTypeError(f"'{text}' is not * or an origin, such as https://chat.example.com")
    return plain


def api_key(text: str) -> str:
    """The error does not show it."""
    if not re.fullmatch(r"[!-~]+", key := text.strip()):
        raise argparse.ArgumentTypeError("an API key is not empty, and has only ASCII with no spaces")
    return key


def take_api_keys() -> list[str]:
    """From the environment, where no child then inherits them."""
    listed = os.environ.pop(KEY_VARIABLE, "")
    try:
        # A value of only separators is refused as an empty key, or the server would be open by mistake.
        return [api_key(key) for key in re.findall(r"[^,\s]+", listed) or [""]] if listed else []
    except argparse.ArgumentTypeError as error:
        raise SetupError(f"{KEY_VARIABLE} cannot be used: {error}.") from None


def take_key(variable: str) -> str:
    try:
        return api_key(key) if (key := os.environ.pop(variable, "")) else ""
    except argparse.ArgumentTypeError as error:
        raise SetupError(f"{variable} cannot be used: {error}.") from None
