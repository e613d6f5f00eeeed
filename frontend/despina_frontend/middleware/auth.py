"""Decide who may call the server: by API key, by signed URL, or by origin where there are no keys."""

import hashlib
import hmac
from collections.abc import Callable, Iterable
from contextvars import ContextVar

from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from despina_frontend.http.errors import error_response, is_anthropic
from despina_frontend.middleware import Policy
from despina_wire.events import Failed
from despina_wire.origins import is_own_origin, refusal
from despina_wire.owners import BATCH_PREFIX

HEALTH_PATHS = ("/health/live", "/health/ready", "/health")
FILES_PATH = "/images/files/"
"""Generated images. A signed URL opens one with no API key, since a browser can send none."""
KEY_SUBPROTOCOL = "openai-insecure-api-key."
"""A browser can give a WebSocket no header, so it offers a subprotocol of this name and the key."""

current_owner: ContextVar[str] = ContextVar("current_owner", default="")
"""`owner_of` the request that this task serves, for code that has no request at hand."""
in_batch: ContextVar[bool] = ContextVar("in_batch", default=False)


def scheduled_owner() -> str:
    """`current_owner` as the engines know it, who put a batch's work behind all that is live."""
    return BATCH_PREFIX * in_batch.get() + current_owner.get()


def presented_key(headers: Headers) -> str:
    words = headers.get("authorization", "").split()
    return " ".join(words[1:] if words and words[0].lower() == "bearer" else words)


def owner_of(request: HTTPConnection) -> str:
    """A hash of the API key, which names the tenant for fair scheduling and in the store.

    Requests with no key share one owner. Stored rows hold this value, so the way it is derived must never change.
    A batch's request has no key at hand, and its scope names the owner.
    """
    return request.scope.get("owner") or owner_of_key(presented_key(request.headers))


def owner_of_key(key: str) -> str:
    return hashlib.sha256(f"despina owner:{key}".encode()).hexdigest()


class ApiKeyMiddleware:
    """Answers 401 before any of the body is read. A server with no keys accepts any."""

    def __init__(self, app: ASGIApp, keys: Iterable[str], is_public: Callable[[Scope], bool]) -> None:
        self._app = app
        self._digests = [_digest(key) for key in keys]
        self._is_public = is_public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for offered in scope.get("subprotocols", ()):
            if offered.startswith(KEY_SUBPROTOCOL):
                header = b"authorization", f"Bearer {offered.removeprefix(KEY_SUBPROTOCOL)}".encode()
                scope["headers"] = [*scope["headers"], header]
        headers = MutableHeaders(scope=scope)
        if "x-api-key" in headers and not presented_key(headers):  # Anthropic's header. Inside, there is only one.
            headers["authorization"] = f"Bearer {headers['x-api-key']}"
        request = HTTPConnection(scope)
        key = presented_key(request.headers)
        given = _digest(key)  # Comparing digests hides a key's length, and summing hides which key matched.
        is_known = sum(hmac.compare_digest(given, digest) for digest in self._digests)
        if is_known or not self._digests or scope["path"] in HEALTH_PATHS or self._is_public(scope):
            current_owner.set(owner_of(request))
            await self._app(scope, receive, send)
            return
        cause = "The API key is not one of this server's" if key else "This server needs an API key"
        form = "x-api-key: KEY" if is_anthropic(scope) else "Authorization: Bearer KEY"
        response = error_response(Failed(401, f"{cause}; send '{form}'.", code="invalid_api_key"))
        response.headers["WWW-Authenticate"] = "Bearer"
        await response(scope, receive, send)


class OriginMiddleware:
    """Protects a server that has no API key from other sites' pages, by the Host and Origin headers.

    CORS does not apply to a WebSocket, so its origin is checked on a server with keys too.
    """

    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        self._app = app
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, policy = Headers(scope=scope), self._policy
        host, origin, reached_at = headers.get("host", ""), headers.get("origin"), scope["server"][0]
        refused = None
        if not policy.api_keys:
            refused = refusal(host, origin, reached_at, policy.allowed_hosts, policy.cors_origins)
        elif scope["type"] == "websocket" and not any(
            is_own_origin(origin, name, policy.cors_origins) for name in (host, *policy.allowed_hosts)
        ):
            refused = Failed(403, "'Origin' is another site's; add that with --cors-origin.", code="origin_not_allowed")
        await (error_response(refused) if refused else self._app)(scope, receive, send)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def is_signed_request(scope: Scope) -> bool:
    """Such a request skips the key check, and so gets nothing unless its signature is right."""
    is_read = scope.get("method") in ("GET", "HEAD") and scope["path"].startswith(FILES_PATH)
    return is_read and "signature" in QueryParams(scope["query_string"])


def signed_query(secret: bytes, name: str, expires_at: int) -> str:
    return f"expires={expires_at}&signature={_signature(secret, name, str(expires_at))}"


def has_valid_signature(secret: bytes, name: str, query: QueryParams, now: float) -> bool:
    expires_at = query.get("expires", "")
    is_ours = hmac.compare_digest(query["signature"].encode(), _signature(secret, name, expires_at).encode())
    return is_ours and now < int(expires_at)


def _signature(secret: bytes, name: str, expires_at: str) -> str:
    return hmac.new(secret, f"{name}:{expires_at}".encode(), "sha256").hexdigest()
