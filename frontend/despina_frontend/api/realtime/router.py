"""The /realtime WebSocket, and /realtime/client_secrets."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import APIRouter, Request, WebSocket
from fastapi.responses import JSONResponse
from typing_extensions import TypedDict

from despina_frontend.api.openapi import describe
from despina_frontend.api.realtime.client_secrets import Grant, has_client_secret, issue, redeem
from despina_frontend.api.realtime.connection import Connection, new_id
from despina_frontend.api.realtime.conversation import Conversation
from despina_frontend.api.realtime.models import first_settings
from despina_frontend.api.realtime.schema import ClientSecretRequest
from despina_frontend.api.realtime.session import Session
from despina_frontend.api.realtime.state import SessionState
from despina_frontend.api.sampling import CacheFields
from despina_frontend.api.schema import read_request
from despina_frontend.http.body import Body
from despina_frontend.http.errors import error_response
from despina_frontend.metrics import OPEN_SESSIONS
from despina_frontend.middleware.auth import current_owner, owner_of, presented_key
from despina_frontend.store.store import store_of
from despina_frontend.triton.gateway import gateway_of
from despina_wire.errors import RequestError, busy, logged_failure

PATH = "/realtime"
MAX_SESSIONS = 64

_SUBPROTOCOL = "realtime"
_POLICY_VIOLATION, _TRY_AGAIN_LATER = 1008, 1013

router = APIRouter()


class SessionLimit:
    """When it is reached, an owner who has less than an equal share is still admitted, up to twice as many in all."""

    def __init__(self, max_sessions: int = MAX_SESSIONS) -> None:
        self._max_sessions = max_sessions
        self._open: Counter[str] = Counter()

    @contextmanager
    def place(self, owner: str) -> Iterator[None]:
        total, share = self._open.total(), self._max_sessions // len({owner, *self._open})
        if total >= self._max_sessions * (2 if self._open[owner] < share else 1):
            raise busy(f"The server has its limit of {self._max_sessions} sessions")
        self._open[owner] += 1
        try:
            with OPEN_SESSIONS.track_inprogress():
                yield
        finally:
            self._open -= Counter([owner])


@router.websocket(PATH)
async def open_session(socket: WebSocket) -> None:
    """A browser cannot read why a handshake was refused, so all but a bad key is told in an event."""
    app, policy, key = socket.app.state, socket.scope["policy"], presented_key(socket.headers)
    try:
        if has_client_secret(socket.scope) and key not in policy.api_keys:
            grant = await redeem(store_of(socket), key, policy.api_keys)
        else:
            grant = Grant(owner_of(socket), CacheFields().cache_partition(socket.headers), {})
    except RequestError as error:
        await socket.send_denial_response(error_response(error.event))
        return
    current_owner.set(grant.owner)
    await socket.accept(_SUBPROTOCOL if _SUBPROTOCOL in socket.scope["subprotocols"] else None)
    connection, code = Connection(socket), _POLICY_VIOLATION
    try:
        with app.realtime_sessions.place(grant.owner):
            settings, models = await first_settings(app.gateway, _asked_in_url(socket) | grant.session)
            state = SessionState(app.gateway, connection, Conversation(connection), settings, models, grant.cache_salt)
            code = await Session(state, app.loader, policy).run()
    except Exception as error:
        connection.emit_error(cause := logged_failure(error))
        code = _TRY_AGAIN_LATER if cause.status in (429, 503) else _POLICY_VIOLATION
    finally:
        await connection.close(code)


@router.get(PATH, include_in_schema=False)
async def refuse_plain_request() -> None:
    raise RequestError("/v1/realtime is a WebSocket; a proxy before it must pass the Upgrade header on.", status=426)


class ClientSecret(TypedDict):
    value: str
    expires_at: int
    session: Body


@router.post(
    f"{PATH}/client_secrets",
    summary="Make a short-lived key for the /realtime WebSocket",
    openapi_extra=describe(json=ClientSecretRequest, returns=ClientSecret, example={"expires_after": {"seconds": 600}}),
)
async def create_client_secret(request: Request) -> JSONResponse:
    body = await read_request(request, ClientSecretRequest)
    settings, models = await first_settings(gateway_of(request), body.session)
    expires_at = int(time.time()) + body.expires_after.seconds
    # With its key's salt, a secret's holder could test guesses at that key's other prompts by `cached_tokens`.
    grant = Grant(owner_of(request), secrets.token_hex(32), body.session)
    value = await issue(store_of(request), grant, expires_at)
    session = {"id": new_id("sess"), **settings.body(models.chat_id)}
    return JSONResponse(ClientSecret(value=value, expires_at=expires_at, session=session))


def _asked_in_url(socket: WebSocket) -> Body:
    query = socket.query_params
    if query.get("call_id"):
        raise RequestError("'call_id' joins a WebRTC or SIP call, and this server has none.", "call_id")
    named = {"model": query["model"]} if query.get("model") else {}
    if query.get("intent") == "transcription":
        return {"type": "transcription", "audio": {"input": {"transcription": named} if named else {}}}
    return named
