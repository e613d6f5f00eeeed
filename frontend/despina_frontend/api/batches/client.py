"""Send a batch's requests through the application in this process, until each has an answer that is final."""

import asyncio
import json
import random
import uuid
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import NamedTuple

from starlette.types import ASGIApp, Message

from despina_frontend.middleware import Policy
from despina_frontend.store.records import Batch
from despina_frontend.triton.gateway import Gateway
from despina_wire.errors import NO_KV_CACHE_CODE
from despina_wire.logs import log, request_id
from despina_wire.owners import is_batch

_RETRIED = (429, 503)
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.25, 4.0
_SUSPECT_DEATHS, _MAX_DEATHS = 2, 5
"""A request may be what kills its stage. Once it has seen a few deaths it runs apart from other suspects, and after
more it fails, or it would take the model from live requests until its batch expired."""
_MAX_SHORTAGES = 3
"""A request for which the KV cache has no room even alone may never fit."""
_REQUESTS_PER_SLOT = 1.25
"""A little more than the slots, so that the next request is tokenized when one falls free."""
_LEAST_SLOTS = 32
_JOBS = {"/v1/completions": "completion", "/v1/embeddings": "embedding"}
"""The other endpoints chat."""


class Answer(NamedTuple):
    status: int
    request_id: str
    body: bytes


class BatchClient:
    def __init__(self, app: ASGIApp, gateway: Gateway, policy: Policy) -> None:
        """`app` stands inside the checks of keys and origins, and has a byte budget that live requests do not share."""
        self._app = app
        self._gateway = gateway
        self._policy = policy
        self._suspects = asyncio.Lock()
        self._served_so_far: set[tuple[str, ...]] = set()

    @property
    def has_live_requests(self) -> bool:
        """Those that use a model. A client that polls its batch does not slow it."""
        calls = (each for replica in self._gateway.replicas for each in replica.calls.items())
        return any(count and not is_batch(ensemble) for ensemble, count in calls)

    @property
    def max_open_requests(self) -> int:
        """As many as keep every replica busy."""
        slots = (
            max(
                [
                    _LEAST_SLOTS,
                    *(model.description.max_sequences for model in each.catalogue.models if model.description),
                ]
            )
            for each in self._gateway.replicas
        )
        return int(max(_LEAST_SLOTS, sum(slots)) * _REQUESTS_PER_SLOT)

    def models_for(self, endpoint: str) -> list[str]:
        """The default comes first."""
        served = (model for replica in self._gateway.replicas for model in replica.catalogue.models)
        ids = tuple(dict.fromkeys(model.id for model in served if _JOBS.get(endpoint, "chat") in model.jobs))
        self._served_so_far.add(ids)
        return list(ids)

    def can_run(self, batch: Batch) -> bool:
        """Servers of one machine share the default store, and another's models would give wrong answers.

        A model that has been swapped or removed here since still counts, as it does for a batch that is running.
        """
        self.models_for(batch.endpoint)
        wanted = batch.models
        return not wanted or any(wanted[0] in ids[:1] and {*wanted} <= {*ids} for ids in self._served_so_far)

    async def answer(
        self, batch: Batch, cache_key: str, body: bytes, wait_out: Callable[[float], Awaitable[None]]
    ) -> Answer:
        """`cache_key` stands for the API key, which is not stored, in partitioning the prefix cache.

        `wait_out` sleeps between two tries at a model that is down.
        """
        headers = {"authorization": cache_key} | ({} if batch.tenant is None else {"x-tenant-id": batch.tenant})
        pause, num_deaths, num_shortages = _FIRST_RETRY_SECONDS, 0, 0
        while True:
            async with self._suspects if num_deaths >= _SUSPECT_DEATHS else nullcontext():
                deaths_before = self._count_deaths()
                answer = await self._send(batch, headers, body)
            num_deaths += answer.status == 503 and self._count_deaths() > deaths_before
            num_shortages += answer.status == 503 and json.loads(answer.body)["error"]["code"] == NO_KV_CACHE_CODE
            if answer.status not in _RETRIED or num_deaths == _MAX_DEATHS or num_shortages == _MAX_SHORTAGES:
                return answer
            await (wait_out if answer.status == 503 else asyncio.sleep)(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LAST_RETRY_SECONDS)

    def _count_deaths(self) -> int:
        return sum(model.deaths for replica in self._gateway.replicas for model in replica.catalogue.models)

    async def _send(self, batch: Batch, headers: dict[str, str], body: bytes) -> Answer:
        request_id.set(name := f"req_{uuid.uuid4().hex}")
        scope = {
            "type": "http",
            "method": "POST",
            "path": batch.endpoint.removeprefix("/v1"),
            "query_string": b"",
            "headers": [(header.encode(), value.encode("latin-1")) for header, value in headers.items()],
            "policy": self._policy,
            "owner": batch.owner,
        }
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        try:
            await self._app(scope, incoming.get, send)
        except Exception:  # The application has answered it with a 500.
            log.exception("A batch's request failed")
        return Answer(sent[0]["status"], name, b"".join(message.get("body", b"") for message in sent))
