"""The client of the upstream: a vLLM server, or anything that speaks its protocol."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp
import msgspec

from despina_backends.core.options import ENGINE_KEY_VARIABLE
from despina_backends.llm.models.config import TextModel
from despina_wire.errors import RequestError, SetupError, busy, unavailable
from despina_wire.logs import log

CHECK_SECONDS = 1.0
_ANSWER_SECONDS = 20
"""vLLM answers from the loop that also streams, so a busy one is slow."""
_KEEPALIVE_SECONDS = 2
"""Less than uvicorn's 5, so that no request meets a connection just as it is closed."""
_USAGE_SECONDS = 1
_CHECKED_TOKENS = 8192
"""In one request."""

_Answer = TypeVar("_Answer")
Body = dict[str, Any]


class UpstreamError(RequestError):
    """The upstream cannot serve. Clients see the message, so its address and its own words are only in `detail`."""

    def __init__(self, cause: str, detail: object = "", *, may_pass: bool = True) -> None:
        super().__init__(f"The model's engine {cause}.")
        self.event = unavailable(str(self)).event
        self.cause, self.detail = cause, str(detail)
        self.may_pass = may_pass
        """Otherwise the operator must act."""

    def explained(self, url: str) -> str:
        return f"The engine at {url} {self.cause}{self.detail and f' ({self.detail})'}."


class SilenceError(UpstreamError):
    """Unlike after any other fault, its open streams may never end."""


class RefusalError(RequestError):
    """The upstream's own 400, which names the field in its own words."""


class _Problem(msgspec.Struct):
    message: str = ""
    param: str | None = None
    code: int | str | None = None


class _Logprob(msgspec.Struct):
    logprob: float
    token: str = ""
    rank: int | None = None
    top_logprobs: list["_Logprob"] = []


class _Logprobs(msgspec.Struct):
    """Completions fill the first, and chats the second. A token's name is `token_id:N`."""

    top_logprobs: list[dict[str, float]] = []
    content: list[_Logprob] | None = None

    def at(self, position: int) -> dict[int, float]:
        """By token id: those of the sampled token, and of the likeliest."""
        if self.content:
            entry = self.content[position]
            named = {each.token: each.logprob for each in (*entry.top_logprobs, entry)}
        else:
            named = self.top_logprobs[position]
        return {int(name.removeprefix("token_id:")): logprob for name, logprob in named.items()}


class Output(msgspec.Struct, gc=False):
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    prompt_logprobs: list[dict[int, _Logprob] | None] | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _PromptDetails | None = None


class Chunk(msgspec.Struct, gc=False):
    """An event of a stream, or a whole answer."""

    choices: list[Output] = []
    usage: _Usage | None = None
    error: _Problem | None = None


class _Card(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _Cards(msgspec.Struct):
    data: list[_Card]


class _Detokenized(msgspec.Struct):
    prompt: str


_decode_chunk = msgspec.json.Decoder(Chunk).decode


@dataclass(frozen=True)
class UpstreamModel:
    name: str
    context_length: int
    adapters: list[str]


class Upstream:
    """It belongs to the event loop that makes it."""

    def __init__(self, url: str) -> None:
        self.url = url
        key = os.environ.get(ENGINE_KEY_VARIABLE)
        self._session = aiohttp.ClientSession(
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=_ANSWER_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    async def check_health(self) -> None:
        async with _in_time(), self._request("/health"):
            pass

    async def find_model(self, name: str) -> UpstreamModel:
        """The one of that name, or the only one."""
        async with _in_time():
            cards = (await self.ask("/v1/models", None, _Cards)).data
        bases = [card for card in cards if not card.parent]
        named = [card for card in bases if name in (card.id, card.root)]
        if not named and len(bases) != 1:
            raise UpstreamError(f"has no model '{name}'", ", ".join(card.id for card in bases), may_pass=False)
        card = (named or bases)[0]
        if not card.max_model_len:
            raise UpstreamError("does not state its model's max_model_len", may_pass=False)
        return UpstreamModel(card.id, card.max_model_len, [each.id for each in cards if each.parent == card.id])

    async def check_tokenizer(self, name: str, model: TextModel) -> None:
        """Only ids cross, so what must agree is the text of each. Decoders differ in spaces, which are left out."""
        texts: dict[int, str] = {}
        for token_id, data in enumerate(model.vocabulary.all_bytes(model.vocab_size)):
            with suppress(UnicodeDecodeError):  # How a part of a character is shown differs too.
                texts[token_id] = data.decode()
        known, different = list(texts), UpstreamError("has a different tokenizer", may_pass=False)
        for start in range(0, len(known), _CHECKED_TOKENS):
            token_ids = known[start : start + _CHECKED_TOKENS]
            async with _in_time():
                try:
                    answer = await self.ask("/detokenize", {"model": name, "tokens": token_ids}, _Detokenized)
                except RefusalError as error:  # As a rule it has fewer tokens.
                    raise UpstreamError(different.cause, error, may_pass=False) from None
            if "".join(answer.prompt.split()) != "".join("".join(map(texts.__getitem__, token_ids)).split()):
                raise different

    async def ask(self, path: str, body: Body | None, kind: type[_Answer]) -> _Answer:
        async with self._request(path, body) as response:
            return msgspec.json.decode(await response.read(), type=kind)

    @asynccontextmanager
    async def stream(self, path: str, body: Body) -> AsyncIterator["Stream"]:
        """Leaving early closes the connection, which aborts the work."""
        async with self._request(path, body) as response:
            yield Stream(response.content)

    @asynccontextmanager
    async def _request(self, path: str, body: Body | None = None) -> AsyncIterator[aiohttp.ClientResponse]:
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        with _explaining():
            async with self._session.request(method, self.url + path, data=data, allow_redirects=False) as response:
                if response.status != 200:
                    problem = None
                    with suppress(msgspec.DecodeError):
                        problem = _decode_chunk(await response.read()).error
                    raise _refusal(response.status, problem or _Problem(), path)
                yield response


class Stream:
    """One choice's server-sent events."""

    def __init__(self, content: aiohttp.StreamReader) -> None:
        self._content = content
        self._rest = b""
        self._num_cached_tokens = 0

    async def read(self) -> list[Output]:
        """All that has arrived, so that a backlog goes on as one batch."""
        if not (data := await self._content.readany()):
            raise UpstreamError("broke off the reply")
        *lines, self._rest = (self._rest + data).split(b"\n")
        outputs = []
        for line in lines:
            if line.startswith(b"data: {"):
                chunk = _decode_chunk(line[6:])
                if problem := chunk.error:  # vLLM checks some fields only once it has sent its headers.
                    raise _refusal(problem.code if isinstance(problem.code, int) else 500, problem, "a stream")
                if details := chunk.usage and chunk.usage.prompt_tokens_details:
                    self._num_cached_tokens = details.cached_tokens or 0
                outputs += chunk.choices
        return outputs

    async def read_cached_tokens(self) -> int:
        """The usage comes last. Reading to the end also keeps the connection, and a fault here spoils no reply."""
        with suppress(TimeoutError, RequestError, aiohttp.ClientError):
            async with asyncio.timeout(_USAGE_SECONDS):
                while not self._content.at_eof():
                    await self.read()
        return self._num_cached_tokens


def _refusal(status: int, problem: _Problem, path: str) -> RequestError:
    if status in (400, 413, 422):
        return RefusalError(problem.message[:500] or f"Status {status}.", problem.param)
    if status == 429:
        return busy("The model's engine is busy")
    if status in (401, 403):
        return UpstreamError("refuses the key", f"set --engine-key or {ENGINE_KEY_VARIABLE}", may_pass=False)
    if status < 500:
        return UpstreamError("does not answer as vLLM would", f"status {status} for {path}", may_pass=False)
    return UpstreamError("has failed, or is not ready", f"status {status} for {path}")


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientResponseError as error:  # Its own text may quote headers.
        raise UpstreamError("does not answer as vLLM would", type(error).__name__, may_pass=False) from None
    except aiohttp.ClientError as error:
        raise UpstreamError("cannot be reached", error) from None
    except msgspec.DecodeError as error:
        raise UpstreamError("does not answer as vLLM would", error, may_pass=False) from None


@asynccontextmanager
async def _in_time() -> AsyncIterator[None]:
    """For our own checks, whose refusal is the upstream's fault and no client's."""
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            yield
    except UpstreamError:
        raise
    except RequestError as error:
        raise UpstreamError("refuses a check", error, may_pass=not isinstance(error, RefusalError)) from None
    except TimeoutError:
        raise SilenceError(f"has not answered for {_ANSWER_SECONDS} s") from None


async def verify(upstream: Upstream, name: str, model: TextModel, context_length: int | None) -> UpstreamModel:
    """Raises unless the upstream can serve this model now."""
    await upstream.check_health()
    found = await upstream.find_model(name)
    if found.context_length < (context_length or 0):
        cause = f"takes {found.context_length} tokens, and the context length here is {context_length}"
        raise UpstreamError(cause, may_pass=False)
    await upstream.check_tokenizer(found.name, model)
    return found


async def wait_for_upstream(url: str, name: str, model: TextModel, context_length: int | None) -> UpstreamModel:
    """A server that was started beside us may take many minutes to load."""
    upstream, said = Upstream(url), ""
    try:
        while True:
            try:
                found = await verify(upstream, name, model, context_length)
            except UpstreamError as error:
                if not error.may_pass:
                    raise SetupError(error.explained(url)) from None
                if said != error.cause:
                    log.warning("%s Waiting for it.", error.explained(url))
                said = error.cause
                await asyncio.sleep(CHECK_SECONDS)
                continue
            if found.name != name:
                log.warning("The engine at %s calls its one model '%s'; it is served as '%s'.", url, found.name, name)
            return found
    finally:
        await upstream.close()
