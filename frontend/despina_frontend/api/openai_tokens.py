"""Read the token ids of OpenAI's tokenizer, which LangChain sends to be embedded in place of text."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from threading import Thread

import tiktoken

from despina_frontend.http.body import check_text_size
from despina_frontend.triton.gateway import Gateway
from despina_wire.catalogue import ServedModel
from despina_wire.embedding import EmbeddingRequest
from despina_wire.errors import RequestError
from despina_wire.events import Tokenized
from despina_wire.logs import log
from despina_wire.requests import TokenizeRequest

ENCODING = "cl100k_base"
"""That of all of OpenAI's embedding models."""
_MAX_TOKENS = 8192
"""In one input, as at OpenAI."""
_WAIT_SECONDS = 10


class OpenAiTokens:
    """tiktoken downloads the vocabulary when it is first needed, unless its cache has it."""

    def __init__(self) -> None:
        self._loading: Future[tiktoken.Encoding | None] | None = None

    async def as_text(self, gateway: Gateway, model: ServedModel, request: EmbeddingRequest) -> list[str | list[int]]:
        """The request's inputs, with no token ids left."""
        special, probe = await asyncio.gather(*(_tokenize(gateway, model, text) for text in ("", "a")))
        if all(isinstance(given, str) or _is_framed(given, special, probe) for _, given in request.inputs()):
            cause = f"'input' looks like token ids of '{model.id}', but the request names one of OpenAI's models"
            raise RequestError(f"{cause}; name it by its id, or send text.", "input")
        if not (encoding := await self._encoding()):
            raise RequestError(
                "'input' holds the token ids of OpenAI's tokenizer, whose vocabulary this server cannot download. "
                "Send text, which LangChain does with check_embedding_ctx_length=False; or give the server a "
                f"TIKTOKEN_CACHE_DIR that holds {ENCODING}.",
                "input",
            )
        return await asyncio.to_thread(list, _decoded(encoding, request))

    async def _encoding(self) -> tiktoken.Encoding | None:
        if not self._loading or (self._loading.done() and not self._loading.result()):
            self._loading = Future()
            # The download has no time limit, so it must hold up neither a shared thread nor the exit.
            Thread(target=lambda loading: loading.set_result(_load()), args=[self._loading], daemon=True).start()
        done, _ = await asyncio.wait([asyncio.wrap_future(self._loading)], timeout=_WAIT_SECONDS)
        return done.pop().result() if done else None


def _load() -> tiktoken.Encoding | None:
    try:
        return tiktoken.get_encoding(ENCODING)
    except (OSError, ValueError) as error:
        log.warning("Cannot fetch tiktoken's %s, so its token ids are refused: %s", ENCODING, error)
        return None


async def _tokenize(gateway: Gateway, model: ServedModel, text: str) -> list[int]:
    with gateway.call(model, TokenizeRequest(prompt=text, add_special_tokens=True)) as call:
        (token_ids,) = [event.token_ids async for event in call if isinstance(event, Tokenized)]
    return token_ids


def _is_framed(token_ids: list[int], special: list[int], probe: list[int]) -> bool:
    """Whether they have the special tokens that the model put at one or both ends of the probe."""
    ends = [end for end in (0, -1) if special and probe[end] == special[end]]
    return bool(ends) and all(token_ids[end] == special[end] for end in ends)


def _decoded(encoding: tiktoken.Encoding, request: EmbeddingRequest) -> Iterator[str]:
    """One id can stand for 128 characters, so the text has the limit of a body."""
    size = 0
    for param, given in request.inputs():
        if isinstance(given, list) and len(given) > _MAX_TOKENS:
            raise RequestError(f"'{param}' has over {_MAX_TOKENS} of OpenAI's token ids; split it.", param)
        try:
            text = given if isinstance(given, str) else encoding.decode(given)
        except KeyError:
            cause = f"The model is named as one of OpenAI's, but '{param}' holds an id that {ENCODING} does not have"
            raise RequestError(f"{cause}; send text.", param) from None
        check_text_size(size := size + len(text))
        yield text
