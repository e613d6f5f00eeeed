"""Assemble the FastAPI application."""

from fastapi import FastAPI
from opentelemetry.trace import Tracer
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from despina_frontend.api import completions, embeddings, files, openapi, pages, ranking, speech, status, tokenize
from despina_frontend.api.batches import router as batches
from despina_frontend.api.chat import router as chat
from despina_frontend.api.images import router as images
from despina_frontend.api.images.outputs import Outputs
from despina_frontend.api.messages import router as messages
from despina_frontend.api.openai_tokens import OpenAiTokens
from despina_frontend.api.realtime import router as realtime
from despina_frontend.api.realtime.client_secrets import has_client_secret
from despina_frontend.api.responses import router as responses
from despina_frontend.api.responses.service import ResponseService
from despina_frontend.api.transcriptions import router as transcriptions
from despina_frontend.http.byte_budget import ByteBudgetMiddleware
from despina_frontend.http.errors import handle_errors
from despina_frontend.media import FileLoader
from despina_frontend.middleware import Policy
from despina_frontend.middleware.access_log import AccessLogMiddleware
from despina_frontend.middleware.admin import AdminKeyMiddleware
from despina_frontend.middleware.auth import ApiKeyMiddleware, OriginMiddleware, is_signed_request
from despina_frontend.middleware.limits import DeadlineMiddleware, DrainMiddleware
from despina_frontend.tracing import TracingMiddleware
from despina_frontend.triton.gateway import Gateway


class _PathMiddleware:
    """Routes answer with or without `/v1` before them, and a slash after."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].rstrip("/") or "/"
        scope = {**scope, "path": path.removeprefix("/v1") if path.startswith("/v1/") else path}
        await self._app(scope, receive, send)


def create_app(gateway: Gateway, service: ResponseService, loader: FileLoader, outputs: Outputs) -> FastAPI:
    # `openapi` and `pages` serve the description and /docs in place of FastAPI, whose page needs a CDN.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.gateway = gateway
    app.state.responses = service
    app.state.loader = loader
    app.state.outputs = outputs
    app.state.openai_tokens = OpenAiTokens()
    app.state.realtime_sessions = realtime.SessionLimit()
    app.add_middleware(ByteBudgetMiddleware)
    handle_errors(app)
    jobs = (chat, completions, responses, messages, realtime, images, transcriptions, speech, embeddings, ranking)
    for routes in (*jobs, tokenize, files, batches, status, openapi, pages):
        app.include_router(routes.router)
    app.include_router(status.unserved)
    return app


def guarded(app: ASGIApp, policy: Policy, tracer: Tracer | None = None) -> ASGIApp:
    """From the inside out. These stand outside FastAPI, so that its answer to an exception passes them too."""
    app = DrainMiddleware(DeadlineMiddleware(app, policy.request_seconds) if policy.request_seconds else app, policy)
    keyed = ApiKeyMiddleware(app, policy.api_keys, _is_public)
    app = AdminKeyMiddleware(app, keyed, policy.admin_key) if policy.admin_key else keyed
    if policy.cors_origins:
        shown = ["x-request-id", "request-id", "retry-after", "x-should-retry", "content-disposition"]
        app = CORSMiddleware(app, policy.cors_origins, allow_methods=["*"], allow_headers=["*"], expose_headers=shown)
    app = OriginMiddleware(app, policy)
    return _PathMiddleware(AccessLogMiddleware(TracingMiddleware(app, tracer) if tracer else app))


def _is_public(scope: Scope) -> bool:
    """The pages and the description need no API key. A signed URL or a client secret is checked by its route."""
    if scope["type"] == "websocket":
        return scope["path"] == realtime.PATH and has_client_secret(scope)
    return scope["path"] in pages.PATHS or scope["path"] == openapi.PATH or is_signed_request(scope)
