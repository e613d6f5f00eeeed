"""Limit a request's time, and refuse new work while the server drains."""

import asyncio
from contextvars import ContextVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from despina_frontend.http.errors import error_response
from despina_frontend.middleware import Policy
from despina_wire.errors import unavailable
from despina_wire.events import Failed

TIMED_OUT = Failed(504, "The request took longer than this server's --request-timeout.", code="request_timeout")

deadline: ContextVar[float | None] = ContextVar("deadline", default=None)
"""On the event loop's clock. A call to Triton cancels itself at this time, also in the background."""

_GRACE_SECONDS = 1
"""Time for a call to report its own timeout. A request that outlasts it is stuck elsewhere, such as on its client."""


class DeadlineMiddleware:
    def __init__(self, app: ASGIApp, seconds: float) -> None:
        self._app = app
        self._seconds = seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":  # A session ends itself, with an event that says why.
            await self._app(scope, receive, send)
            return
        has_begun = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        deadline.set(due := asyncio.get_running_loop().time() + self._seconds)
        try:
            async with asyncio.timeout_at(due + _GRACE_SECONDS) as limit:
                await self._app(scope, receive, send_and_note)
        except TimeoutError:
            if not limit.expired():
                raise
            if not has_begun:
                await error_response(TIMED_OUT)(scope, receive, send)


class DrainMiddleware:
    """Requests that only read or cancel are still answered, so that a client can collect a background response."""

    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        self._app = app
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        policy, path = self._policy, scope["path"]
        is_new_work = scope["type"] == "websocket" or (scope["method"] == "POST" and not path.endswith("/cancel"))
        scope["policy"] = policy  # A session has to watch for the drain, or it would hold that up to the end.
        if policy.is_draining and (is_new_work or path in ("/health/ready", "/health")):
            response = error_response(unavailable("The server is shutting down.").event)
            response.headers["Connection"] = "close"
            await response(scope, receive, send)
            return
        is_awaited = not policy.is_draining
        policy.open_requests += is_awaited
        try:
            await self._app(scope, receive, send)
        finally:
            policy.open_requests -= is_awaited
