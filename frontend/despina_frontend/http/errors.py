"""Every error leaves in OpenAI's form, or in Anthropic's for the clients of that API."""

import re
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from despina_wire.errors import RequestError, failure
from despina_wire.events import Failed
from despina_wire.logs import request_id

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_LENGTHS = re.compile(r"is (\d+) tokens, but the prompt has (\d+) tokens")
"""In the message of `context_exceeded`, where the prompt was counted."""


def is_anthropic(scope: Scope) -> bool:
    """On routes that both APIs have, such as /models, the header of Anthropic's clients tells."""
    return f"{scope['path']}/".startswith("/messages/") or "anthropic-version" in Headers(scope=scope)


def error_body(event: Failed) -> dict[str, Any]:
    kind = "server_error" if event.status >= 500 else "invalid_request_error"
    if event.status == 429:
        kind = "rate_limit_error"
    return {"error": {"message": event.message, "type": kind, "param": event.param, "code": event.code}}


def anthropic_error_body(event: Failed) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(event.status, "api_error" if event.status >= 500 else "invalid_request_error")
    message = event.message
    if event.code == "context_length_exceeded":  # Claude Code compacts its history at these words, by these numbers.
        lengths = _LENGTHS.search(message)
        message = f"prompt is too long: {f'{lengths[2]} tokens > {lengths[1]} maximum' if lengths else message}"
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": request_id.get()}


class _ErrorResponse(JSONResponse):
    """It takes its form when it is sent, so that no route or middleware need know who is asking."""

    def __init__(self, event: Failed, headers: dict[str, str] | None) -> None:
        super().__init__(error_body(event), event.status, headers)
        self._event = event

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if is_anthropic(scope):
            self.body = self.render(anthropic_error_body(self._event))
            self.headers["content-length"] = str(len(self.body))
        await super().__call__(scope, receive, send)


def error_response(event: Failed) -> JSONResponse:
    # The SDKs retry any 5xx unless told not to, and waiting brings neither a missing route nor a smaller image.
    final = {"X-Should-Retry": "false"}
    headers = {429: {"Retry-After": "1"}, 501: final, 503: {"Retry-After": "2"}, 504: final, 507: final}
    headers[408] = {"Connection": "close"}  # Or the rest of the body would still be waited for.
    return _ErrorResponse(event, headers.get(event.status))


def handle_errors(app: FastAPI) -> None:
    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer)


async def _answer(request: Request, error: Exception) -> JSONResponse:
    if not isinstance(error, HTTPException):
        return error_response(failure(error))
    message = f"{error.detail}: {request.method} {request.url.path[:200]}."
    response = error_response(Failed(error.status_code, message))
    response.headers.update(error.headers or {})
    return response
