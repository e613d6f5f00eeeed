"""Reading an upload, on the application with no Triton behind it."""

import tempfile
from pathlib import Path

import httpx
import pytest

from despina_frontend.app import create_app
from despina_frontend.files.loader import FileLoader

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture
def full_disk(monkeypatch):
    with Path("/dev/full").open("r+b", buffering=0) as full:
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: full)
        yield


async def test_an_upload_that_finds_no_room_on_disk_is_a_429_like_any_other(full_disk):
    app = create_app(None, None, FileLoader([]), None)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://despina") as client:
        refused = await client.post("/audio/transcriptions", files={"file": bytes(2 << 20)})
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    error = refused.json()["error"]
    assert error["code"] == "rate_limit_exceeded"
    assert "no room on disk" in error["message"]
