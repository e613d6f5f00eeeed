"""The two kinds of error that reach a person: a refused request, and a server that cannot start."""

import re

import msgspec

from despina_wire.base import Failed
from despina_wire.logs import log

UNSUPPORTED_CODE = "unsupported_parameter"
NO_KV_CACHE_CODE = "kv_cache_exhausted"


class SetupError(Exception):
    """A fault that the operator can mend. Its message is one sentence, shown with no traceback."""


class RequestError(Exception):
    """Ends one request. It crosses Triton as a `Failed` event, and leaves the frontend as an OpenAI error."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.event = Failed(status, message, param, code)

    @classmethod
    def from_event(cls, event: Failed) -> "RequestError":
        return cls(event.message, event.param, status=event.status, code=event.code)


def failure(error: Exception) -> Failed:
    """The event for any exception. An unexpected one gives only its type, as its text may quote a prompt."""
    if isinstance(error, RequestError):
        return error.event
    return Failed(500, f"The server failed with {type(error).__name__}; its log has the details.")


def logged_failure(error: Exception) -> Failed:
    """As `failure`, and an unexpected exception goes to the log."""
    if not isinstance(error, RequestError):
        log.error("A request failed", exc_info=error)
    return failure(error)


def unavailable(message: str) -> RequestError:
    return RequestError(message, status=503, code="model_unavailable")


def busy(cause: str) -> RequestError:
    return RequestError(f"{cause}; try again shortly.", status=429, code="rate_limit_exceeded")


def cannot_honour(param: str, reason: str) -> RequestError:
    return RequestError(f"'{param}' cannot be honoured: {reason}.", param, code=UNSUPPORTED_CODE)


def context_exceeded(context_length: int, found: str, param: str) -> RequestError:
    """LangChain looks for the code in the message, and LiteLLM the first words."""
    message = f"This model's maximum context length is {context_length} tokens, but the prompt {found}"
    return RequestError(f"{message} (context_length_exceeded).", param, code="context_length_exceeded")


def invalid(error: msgspec.ValidationError, parent: str = "") -> RequestError:
    """Turn msgspec's complaint about the value at `parent` into an error that names the field."""
    problem, path = re.findall(r"(?s)^(.*?)(?: - at (?:`key` in )?`\$([^`]*)`)?$", str(error))[0]
    path = parent + path.removesuffix("[...]")
    if named := re.fullmatch(r"(?s)Object (missing required|contains unknown) field `(.*)`", problem):
        param = f"{path}.{named[2][:64]}".lstrip(".")
        return RequestError(f"{'Missing required' if 'missing' in named[1] else 'Unknown'} field '{param}'.", param)
    param = path.lstrip(".")
    problem = problem[:1].lower() + problem[1:160].replace("`", "")
    return RequestError(f"Invalid '{param or 'request'}': {problem}.", param or None)
