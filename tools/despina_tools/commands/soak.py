"""`despina soak`: send random requests to a server on this machine, and judge it by their errors and its metrics."""

import argparse
import asyncio
import base64
import json
import math
import random
import re
import struct
import time
import wave
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from ipaddress import ip_address
from statistics import median
from typing import Any
from urllib.parse import urlsplit

import httpx
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from despina_tools.arguments import Parser, api_key, take_api_keys, whole
from despina_wire.errors import SetupError

_MEMORY = ("process_resident_memory_bytes", "despina_triton_resident_bytes", "despina_model_resident_bytes")
_WORK = ("despina_slots_in_use", "despina_queue_length", "despina_stage_requests", "despina_open_calls")
_DEATHS = ("despina_model_deaths_total", "despina_triton_restarts_total")

STEADY_SHARE, SUDDEN_SHARE = 0.01, 0.02
"""The growth that fails a soak: in each of two quarters, or in the last alone."""
LEAST_SAMPLES = 60
"""A second apart. In less time, caches that fill look like a leak."""

_DISCONNECT_SHARE = 0.25
_REQUEST_SECONDS = 120
_SETTLE_SECONDS = 30

_WORDS = "river stone lamp window garden winter bread harbour letter morning field engine cloud street table".split()  # noqa: SIM905
_SCHEMA = {"type": "object", "properties": {"word": {"type": "string", "maxLength": 20}}, "required": ["word"]}
_CHAT_EXTRAS: list[dict[str, Any]] = [
    *({}, {}, {"n": 2}, {"logprobs": True}),
    {"tools": [{"type": "function", "function": {"name": "look_up", "parameters": _SCHEMA}}]},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "word", "schema": _SCHEMA}}},
]


@dataclass(frozen=True)
class SoakRequest:
    kind: str
    path: str
    options: dict[str, Any]
    """For httpx."""
    status: int = 200
    """Or 429, which is always fair."""


def _text(rng: random.Random, most: int) -> str:
    return " ".join(rng.choices(_WORDS, k=rng.randint(1, most)))


def _png(rng: random.Random) -> str:
    Image.frombytes("RGB", (64, 64), rng.randbytes(3) * 64 * 64).save(file := BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _tone(rng: random.Random) -> bytes:
    file, step = BytesIO(), rng.uniform(0.05, 0.3)
    with wave.open(file, "wb") as audio:
        audio.setparams((1, 2, 16_000, 0, "NONE", ""))
        audio.writeframes(struct.pack("<16000h", *(int(8000 * math.sin(step * index)) for index in range(16_000))))
    return file.getvalue()


def _chat(rng: random.Random, model: str, content: object = None) -> SoakRequest:
    body: dict[str, Any] = {"model": model, "messages": [{"role": "user", "content": content or _text(rng, 60)}]}
    body |= {"max_tokens": rng.randint(1, 48), "stream": rng.random() < 0.6, **rng.choice(_CHAT_EXTRAS)}
    return SoakRequest("vision" if content else "chat", "/v1/chat/completions", {"json": body})


def _vision(rng: random.Random, model: str) -> SoakRequest:
    image = {"type": "image_url", "image_url": {"url": _png(rng), "detail": "low"}}
    return _chat(rng, model, [image, {"type": "text", "text": _text(rng, 8)}])


def _response(rng: random.Random, model: str) -> SoakRequest:
    body = {"model": model, "input": _text(rng, 30), "max_output_tokens": 16, "store": False}
    return SoakRequest("response", "/v1/responses", {"json": body | {"stream": rng.random() < 0.5}})


def _completion(rng: random.Random, model: str) -> SoakRequest:
    body = {"model": model, "prompt": _text(rng, 60), "max_tokens": rng.randint(1, 32), "stream": rng.random() < 0.5}
    return SoakRequest("completion", "/v1/completions", {"json": body})


def _embedding(rng: random.Random, model: str) -> SoakRequest:
    texts = [_text(rng, 30) for _ in range(rng.randint(1, 8))]
    return SoakRequest("embedding", "/v1/embeddings", {"json": {"model": model, "input": texts}})


def _rerank(rng: random.Random, model: str) -> SoakRequest:
    body = {"model": model, "query": _text(rng, 8), "documents": [_text(rng, 60) for _ in range(rng.randint(1, 8))]}
    return SoakRequest("rerank", "/v1/rerank", {"json": body})


def _classification(rng: random.Random, model: str) -> SoakRequest:
    return SoakRequest("classification", "/classify", {"json": {"model": model, "input": _text(rng, 30)}})


def _speech(rng: random.Random, model: str) -> SoakRequest:
    body = {"model": model, "voice": "alloy", "input": _text(rng, 10)}
    return SoakRequest("speech", "/v1/audio/speech", {"json": body})


def _transcription(rng: random.Random, model: str) -> SoakRequest:
    options = {"data": {"model": model}, "files": {"file": ("tone.wav", _tone(rng))}}
    return SoakRequest("transcription", "/v1/audio/transcriptions", options)


def _image(rng: random.Random, model: str) -> SoakRequest:
    body = {"model": model, "prompt": _text(rng, 4), "size": "64x64", "num_inference_steps": 2}
    return SoakRequest("image", "/v1/images/generations", {"json": body | {"stream": rng.random() < 0.5}})


def _malformed(rng: random.Random, _model: str) -> SoakRequest:
    return SoakRequest("malformed", "/v1/chat/completions", {"content": b'{"messages": [' + rng.randbytes(20)}, 400)


RequestFactory = Callable[[random.Random, str], SoakRequest]

_FACTORIES: dict[str, list[RequestFactory]] = {
    "chat": [_chat, _chat, _chat, _response],
    "completion": [_completion],
    "vision": [_vision],
    "embedding": [_embedding],
    "score": [_rerank],
    "classify": [_classification],
    "speech": [_speech],
    "transcription": [_transcription],
    "image": [_image],
}


def request_mix(cards: list[dict[str, Any]]) -> list[tuple[RequestFactory, str]]:
    """From /v1/models. Only loaded ones, so that nothing is downloaded. A model that sees gets only images."""
    loaded = [card for card in cards if card.get("state") == "loaded"]
    jobs = [
        (job, card["id"]) for card in loaded for job in card["jobs"] if job == "vision" or "vision" not in card["jobs"]
    ]
    found = [(factory, model) for job, model in jobs for factory in _FACTORIES.get(job, ())]
    return [*found, (_malformed, "")] if found else []


def soak(arguments: list[str]) -> int:
    parser = Parser(prog="despina soak", description="Send mixed traffic with random disconnects, and look for leaks.")
    parser.add_argument("--url", type=loopback_url, default="http://127.0.0.1:8000", help="(default: %(default)s)")
    parser.add_argument("--seconds", type=whole(1, 86_400), default=600, help="(default: %(default)s)")
    parser.add_argument("--clients", type=whole(1, 1024), default=8, help="(default: %(default)s)")
    parser.add_argument("--seed", type=whole(0), default=0)
    parser.add_argument("--api-key", type=api_key, help="(default: the first in DESPINA_API_KEY)")
    options = parser.parse_args(arguments)
    try:
        return asyncio.run(_run(options))
    except httpx.HTTPStatusError as error:
        answer = error.response
        raise SetupError(f"{answer.url} answered {answer.status_code}: {answer.text[:200]}") from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError) as error:
        raise SetupError(f"{options.url} does not answer as Despina does ({type(error).__name__}).") from None


def loopback_url(text: str) -> str:
    """No name is looked up, since it could mean another machine later."""
    with suppress(ValueError):
        url = urlsplit(text)
        is_local = url.hostname == "localhost" or ip_address(url.hostname or "").is_loopback
        if is_local and url.scheme in ("http", "https") and url.port != 0 and "@" not in url.netloc:
            return text.rstrip("/").removesuffix("/v1")
    raise argparse.ArgumentTypeError(f"'{text}' is not a URL on loopback, such as http://127.0.0.1:8000")


@dataclass(frozen=True)
class Snapshot:
    memory: float
    work: float
    deaths: float


class Soak:
    def __init__(self, client: httpx.AsyncClient) -> None:
        self._client = client
        self.outcomes: Counter[tuple[str, str]] = Counter()
        self.faults: Counter[str] = Counter()

    async def read(self) -> Snapshot:
        page = (await self._client.get("/metrics")).raise_for_status().text
        samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
        totals = (sum(each.value for each in samples if each.name in names) for names in (_MEMORY, _WORK, _DEATHS))
        return Snapshot(*totals)

    async def run_client(self, rng: random.Random, choices: list[tuple[RequestFactory, str]], end: float) -> None:
        while time.monotonic() < end:
            factory, model = rng.choice(choices)
            request, disconnects = factory(rng, model), rng.random() < _DISCONNECT_SHARE
            try:
                async with asyncio.timeout(10 ** rng.uniform(-3, 0.3) if disconnects else _REQUEST_SECONDS):
                    outcome = await self._send(request)
            except TimeoutError:
                outcome = "left" if disconnects else self._fault(request, f"no end within {_REQUEST_SECONDS} s")
            except httpx.HTTPError as error:
                outcome = self._fault(request, type(error).__name__)
            self.outcomes[request.kind, outcome] += 1
            if outcome in ("busy", "fault"):
                await asyncio.sleep(0.1)

    async def settle(self) -> Snapshot:
        for _ in range(2 * _SETTLE_SECONDS):
            await asyncio.sleep(0.5)
            if not (snapshot := await self.read()).work:
                break
        return snapshot

    async def _send(self, request: SoakRequest) -> str:
        response = await self._client.post(request.path, **request.options)
        if response.status_code == 429:
            return "busy"
        if response.status_code != request.status:
            return self._fault(request, f"{response.status_code} {response.text[:200]}")
        if error := stream_error(response):
            return self._fault(request, error[:200])
        return "served"

    def _fault(self, request: SoakRequest, cause: str) -> str:
        self.faults[f"{request.kind}: {cause}"] += 1
        return "fault"


def stream_error(response: httpx.Response) -> str | None:
    """The event that failed a stream, whose status was sent before that."""
    is_stream = response.headers.get("Content-Type", "").startswith("text/event-stream")
    for data in re.findall(r"(?m)^data: (\{.*)", response.text) if is_stream else ():
        if (event := json.loads(data)).get("error") or event.get("type") == "response.failed":
            return str(data)
    return None


async def _run(options: argparse.Namespace) -> int:
    key = options.api_key or next(iter(take_api_keys()), "")
    headers, limits = {"Authorization": f"Bearer {key}"} if key else {}, httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(
        base_url=options.url, headers=headers, limits=limits, timeout=_REQUEST_SECONDS + 1, trust_env=False
    ) as client:
        if not (choices := request_mix((await client.get("/v1/models")).raise_for_status().json()["data"])):
            raise SetupError(f"{options.url} has no model loaded.")
        run, sizes, end = Soak(client), [], time.monotonic() + options.seconds
        first = await run.read()
        rng = [random.Random(f"{options.seed} {index}") for index in range(options.clients)]
        clients = asyncio.gather(*(run.run_client(each, choices, end) for each in rng))
        try:
            while not clients.done():
                sizes.append((await run.read()).memory)
                await asyncio.wait([clients], timeout=1)
            clients.result()
        finally:
            clients.cancel()
        return _report(run, first, await run.settle(), sizes)


def _report(run: Soak, first: Snapshot, last: Snapshot, sizes: list[float]) -> int:
    columns = ("served", "left", "busy", "fault")
    print(f"{'':14}{''.join(f'{name:>8}' for name in columns)}")
    for kind in sorted({kind for kind, _ in run.outcomes}):
        print(f"{kind:14}{''.join(f'{run.outcomes[kind, name]:8}' for name in columns)}")
    for cause, count in run.faults.most_common(10):
        print(f"{count} times {cause}")
    checks = {
        "Faults": (not run.faults, str(run.faults.total())),
        "Restarts": (last.deaths == first.deaths, f"{last.deaths - first.deaths:g}"),
        "Slots and calls left open": (not last.work, f"{last.work:g}"),
        "Memory": judge_memory(sizes),
    }
    for name, (has_passed, found) in checks.items():
        print(f"{'ok' if has_passed else 'FAILED':7}{name}: {found}")
    return int(not all(has_passed for has_passed, _ in checks.values()))


def judge_memory(sizes: list[float]) -> tuple[bool, str]:
    """The first quarter is for caches to fill. Each later one is held against the one before it."""
    if len(sizes) < LEAST_SAMPLES:
        return True, "not judged in so short a run"
    quarter = len(sizes) // 4
    second, third, last = (median(sizes[len(sizes) - back * quarter :][:quarter]) for back in (3, 2, 1))
    earlier, later = third / second - 1, last / third - 1
    said = f"{second / 2**20:.0f}, {third / 2**20:.0f} and {last / 2**20:.0f} MiB in the last three quarters"
    return min(earlier, later) < STEADY_SHARE and later < SUDDEN_SHARE, f"{said} ({earlier:+.1%}, {later:+.1%})"
