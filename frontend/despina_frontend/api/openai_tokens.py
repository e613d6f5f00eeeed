"""Read the token ids of OpenAI's tokenizer, which LangChain sends to be embedded in place of text."""

import asyncio
from concurrent.futures import Future
from threading import Thread

import tiktoken

from despina_frontend.triton.gateway import Gateway
from despina_wire.catalogue import ServedModel
from despina_wire.embedding import EmbeddingRequest
from despina_wire.errors import RequestError
from despina_wire.events import Tokenized
from despina_wire.logs import log
from despina_wire.requests import TokenizeRequest

ENCODING = "cl100k_base"
"""That of all of OpenAI's embedding models."""
_WAIT_SECONDS = 10


class OpenAiTokens:
    """tiktoken downloads the vocabulary when it is first needed, unless its cache has it."""

    def __init__(self) -> None:
        self._loading: Future[tiktoken.Encoding | None] | None = None

    async def as_text(self, gateway: Gateway, model: ServedModel, request: EmbeddingRequest) -> list[str | list[int]]:
        """The request's inputs, with no token ids left."""
        with gateway.call(model, TokenizeRequest(prompt="", add_special_tokens=True)) as call:
            (special,) = [event.token_ids async for event in call if isinstance(event, Tokenized)]
        for param, given in request.inputs():
            if isinstance(given, list) and _is_framed(given, special):
                cause = f"'{param}' looks like token ids of '{model.id}', but the request names one of OpenAI's models"
                raise RequestError(f"{cause}; name it by its id, or send text.", param)
        if not (encoding := await self._encoding()):
            raise RequestError(
                "'input' holds the token ids of OpenAI's tokenizer, whose vocabulary this server cannot download. "
                "Send text, which LangChain does with check_embedding_ctx_length=False; or give the server a "
                f"TIKTOKEN_CACHE_DIR that holds {ENCODING}.",
                "input",
            )
        return await asyncio.to_thread(lambda: [_decode(encoding, *each) for each in request.inputs()])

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


def _is_framed(token_ids: list[int], special: list[int]) -> bool:
    """Whether they have the special tokens that a model puts at a text's ends, of which it may have only one."""
    return bool(special) and (token_ids[0] == special[0]) + (token_ids[-1] == special[-1]) >= len(special[:2])


def _decode(encoding: tiktoken.Encoding, param: str, given: str | list[int]) -> str:
    try:
        return given if isinstance(given, str) else encoding.decode(given)
    except KeyError:
        cause = f"The model is named as one of OpenAI's, but '{param}' holds an id that {ENCODING} does not have"
        raise RequestError(f"{cause}; send text.", param) from None
