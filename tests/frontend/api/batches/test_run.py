"""A batch over a real store, before an application that fails as each line tells it to."""

import asyncio
import time
from collections import Counter
from types import SimpleNamespace

from fastapi import Request, Response

from despina_frontend.api.batches import client
from despina_frontend.api.batches.run import BatchRun
from despina_frontend.http.errors import error_response
from despina_frontend.middleware import Policy
from despina_frontend.store.records import Batch, Upload
from despina_frontend.store.store import open_store
from despina_wire.errors import NO_KV_CACHE_CODE
from despina_wire.events import Failed
from support.batches import CHAT, line


def test_lines_that_cannot_be_answered_hold_up_no_other(tmp_path, monkeypatch):
    async def app(scope, receive, send):
        tries[model := (await Request(scope, receive).json())["model"]] += 1
        reply = Response(b"not JSON" if model == "broken" else b"{}")
        if model == "huge" or (model == "down" and not tries["up"]):
            reply = error_response(Failed(503, "No.", code=NO_KV_CACHE_CODE if model == "huge" else None))
        await reply(scope, receive, send)

    async def run():
        async with open_store(f"sqlite:///{tmp_path}/store.db", 0) as store, asyncio.timeout(60):
            await store.write(lambda db: (db.uploads.write("me", file, 0, content), db.batches.create(batch)))
            sender = client.BatchClient(app, SimpleNamespace(replicas=[]), Policy())
            await BatchRun(batch, b"", store, sender, lambda: 1).run()
            return await store.read(lambda database: database.batches.find("me", batch.id))

    monkeypatch.setattr(client, "_FIRST_RETRY_SECONDS", 0.05)
    models, tries = [*["down"] * 100, "huge", "broken", "up"], Counter()
    content = "\n".join(line(str(index), model=model) for index, model in enumerate(models)).encode()
    file, unset = Upload("f", "f", "batch", len(content), 0, None, "f"), ("tenant", "output_seconds", "metadata")
    times = {"completion_window": "24h", "created_at": 0, "expires_at": int(time.time()) + 3600}
    batch = Batch(id="b", owner="me", endpoint=CHAT, input=file, **times, **dict.fromkeys(unset))
    ended = asyncio.run(run())
    assert (ended.status, ended.progress.completed, ended.progress.failed) == ("completed", 101, 2)
    assert (tries["huge"], tries["broken"]) == (3, 1)
