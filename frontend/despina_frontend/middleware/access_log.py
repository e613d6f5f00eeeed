"""Give each request an id, count it in the metrics, and write its line of the access log."""

import re
import time
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from despina_frontend.http.errors import is_anthropic
from despina_frontend.metrics import OPEN_REQUESTS, REQUEST_TIME, REQUESTS
from despina_frontend.middleware.auth import HEALTH_PATHS
from despina_wire.logs import fields, request_id, request_log

_VALID_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
FIRST_MESSAGES = ("http.response.start", "websocket.http.response.start", "websocket.accept")
UNLOGGED_PATHS = (*HEALTH_PATHS, "/metrics")


class AccessLogMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given_id = Headers(scope=scope).get("x-request-id", "")
        request_id.set(name := given_id if _VALID_ID.fullmatch(given_id) else f"req_{uuid.uuid4().hex}")
        began, status = time.perf_counter(), 499

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] in FIRST_MESSAGES:
                status = message.get("status", 101)
                names = [b"x-request-id", b"request-id"] if is_anthropic(scope) else [b"x-request-id"]
                ids = [(header, name.encode()) for header in names]
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
            await send(message)

        if scope["path"] in UNLOGGED_PATHS:
            await self._app(scope, receive, send_with_id)
            return
        try:
            with OPEN_REQUESTS.track_inprogress():
                await self._app(scope, receive, send_with_id)
        finally:
            # The route's pattern, since a path may be anything, or a secret.
            route, seconds = getattr(scope.get("route"), "path", "none"), time.perf_counter() - began
            REQUESTS.labels(route, status).inc()
            REQUEST_TIME.labels(route).observe(seconds)
            extra = fields(method=scope.get("method", "GET"), route=route, status=status, ms=round(seconds * 1000, 1))
            request_log.info("request", extra=extra)
