"""One form of log for every process: plain sentences, or a JSON object on each line."""

import json
import logging
import os
import sys
import traceback
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime

FORMAT_VARIABLE = "DESPINA_LOG_FORMAT"
PROMPTS_VARIABLE = "DESPINA_LOG_PROMPTS"
"""These two carry the flags to the stages."""

log = logging.getLogger("despina")
request_log = logging.getLogger("despina.requests")
"""A line for each request and each stage that it passes. Only the JSON form has them."""
prompt_log = logging.getLogger("despina.prompts")
output_log = logging.getLogger("despina.outputs")
output_log.setLevel(logging.WARNING)

request_id: ContextVar[str] = ContextVar("request_id", default="")

_OWN_LINE = '{"time":'


def fields(**values: object) -> dict[str, object]:
    """For a logger's `extra`."""
    return {"fields": values}


def printable(encoded: str) -> str:
    """JSON with more escapes, so that its text can neither start a line, nor steer a terminal, nor turn its reading."""
    if encoded.isprintable():
        return encoded
    return encoded.translate({ord(each): _escaped(each) for each in set(encoded) if not each.isprintable()})


def _escaped(character: str) -> str:
    return "\\u" + character.encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")


def is_json() -> bool:
    return os.environ.get(FORMAT_VARIABLE) == "json"


def configure_logs(form: str, with_prompts: bool, with_outputs: bool = False) -> None:
    """For this process and its children. Only a frontend logs outputs."""
    os.environ[FORMAT_VARIABLE], os.environ[PROMPTS_VARIABLE] = form, "1" * with_prompts
    inherit_logs()
    output_log.setLevel(logging.INFO if with_outputs else logging.WARNING)


def inherit_logs() -> None:
    logging.basicConfig(level=logging.WARNING, handlers=[_Handler()], force=True)
    logging.captureWarnings(is_json())
    log.setLevel(logging.INFO)
    request_log.setLevel(logging.INFO if is_json() else logging.WARNING)
    prompt_log.setLevel(logging.INFO if os.environ.get(PROMPTS_VARIABLE) else logging.WARNING)


def relay(line: str, source: str) -> None:
    """Pass on a line that a child wrote."""
    if not is_json() or line.startswith(_OWN_LINE):
        with suppress(OSError):  # The terminal may have been closed, and the child must not block on its pipe.
            sys.stderr.write(line)
    elif text := line.rstrip().rpartition("\r")[2]:  # A progress bar's last state.
        is_fault = text.startswith("despina: ") or "error" in text.lower()
        level = logging.WARNING if is_fault else logging.INFO
        log.log(level, "%s", text.removeprefix("despina: "), extra=fields(source=source))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            is_news = record.levelno <= logging.INFO and not is_json()
            stream = sys.stdout if is_news else sys.stderr
            stream.write(f"{_as_json(record) if is_json() else _as_text(record)}\n")
            stream.flush()
        except Exception:
            self.handleError(record)


def _as_text(record: logging.LogRecord) -> str:
    text = f"{'despina: ' * (record.levelno > logging.INFO)}{record.getMessage().rstrip()}"
    return f"{text}{f' [{name}]' if (name := request_id.get()) else ''}\n{_trace(record)}".rstrip()


def _as_json(record: logging.LogRecord) -> str:
    """In ASCII, since a stage's streams may take nothing else."""
    time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
    line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
    line |= {"request_id": request_id.get(), "exception": _trace(record), **getattr(record, "fields", {})}
    return json.dumps({name: value for name, value in line.items() if value not in ("", None)}, separators=(",", ":"))


def _trace(record: logging.LogRecord) -> str:
    """Errors about a value tend to quote it, and it may be part of a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    if error is None:
        return ""
    quotes = isinstance(error, ValueError | LookupError | AssertionError) and not prompt_log.isEnabledFor(logging.INFO)
    cause = f"{type(error).__name__}: {'(--log-prompts shows its text)' if quotes else error}"
    return f"Traceback (most recent call last):\n{''.join(traceback.format_tb(error.__traceback__))}{cause}"
