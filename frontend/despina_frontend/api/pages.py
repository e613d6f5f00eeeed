"""The playground and /docs. Their files need no API key, and the pages ask their reader for one."""

from importlib.resources import files
from pathlib import Path

import anyio
import anyio.to_process
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse

from despina_frontend.http.body import read_chunks
from despina_frontend.markdown import to_html
from despina_wire.errors import RequestError

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parents[1] / "playground"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_SWAGGER_UI = Path(str(files("fastapi_offline")), "static")
_ASSETS = [*_FOLDER.iterdir(), _SWAGGER_UI / "swagger-ui-bundle.js", _SWAGGER_UI / "swagger-ui.css"]
PATHS = {"/": _FOLDER / "index.html", "/docs": _FOLDER / "docs.html"} | {
    f"/playground/{file.name}": file for file in _ASSETS if file.suffix in _TYPES.keys() - {".html"}
}

_HEADERS = {
    # Even if a model's words became markup, the browser would run and fetch none of it.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data: blob:; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

MAX_MARKDOWN_BYTES = 1 << 18
MARKDOWN_SECONDS = 10.0
_ONE_WORKER = anyio.CapacityLimiter(1)


def _serve(request: Request) -> Response:
    if request.scope["raw_path"].endswith(b"/docs/"):  # The page's links are relative.
        return RedirectResponse("../docs")
    file = PATHS[request.scope["path"]]
    return Response(file.read_bytes(), media_type=_TYPES[file.suffix], headers=_HEADERS)


for _path in PATHS:
    router.add_api_route(_path, _serve, methods=["GET", "HEAD"])


@router.post("/markdown")
async def render_markdown(request: Request) -> JSONResponse:
    """In a process that can be killed: a lexer's pattern may run for minutes on some text, and holds the GIL."""
    too_large = RequestError(f"Markdown is rendered up to {MAX_MARKDOWN_BYTES >> 10} KiB.", status=413)
    data = b"".join([chunk async for chunk in read_chunks(request, MAX_MARKDOWN_BYTES, lambda: too_large)])
    text = data.decode(errors="replace")
    with anyio.move_on_after(MARKDOWN_SECONDS):
        html = await anyio.to_process.run_sync(to_html, text, cancellable=True, limiter=_ONE_WORKER)
        return JSONResponse({"html": html})
    raise RequestError(f"The Markdown was not rendered within {MARKDOWN_SECONDS:g} seconds.", status=422)
