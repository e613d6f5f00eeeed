"""Keep the routes that change the server for the admin key."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from despina_frontend.http.errors import error_response
from despina_frontend.middleware.auth import presented_key
from despina_wire.changes import is_secret
from despina_wire.events import Failed

_PREFIX = "/admin/"


class AdminKeyMiddleware:
    """The admin key opens these routes and no others, and no API key opens these."""

    def __init__(self, app: ASGIApp, keyed_app: ASGIApp, key: str) -> None:
        """`keyed_app` is `app` behind the API keys."""
        self._app = app
        self._keyed_app = keyed_app
        self._key = key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope["path"].startswith(_PREFIX):
            await self._keyed_app(scope, receive, send)
        elif is_secret(presented_key(Headers(scope=scope)), self._key):
            await self._app(scope, receive, send)
        else:
            message = "This route needs the --admin-key; send 'Authorization: Bearer KEY'."
            response = error_response(Failed(401, message, code="invalid_api_key"))
            response.headers["WWW-Authenticate"] = "Bearer"
            await response(scope, receive, send)
