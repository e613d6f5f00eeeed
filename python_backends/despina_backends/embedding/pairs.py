"""Turn queries and documents into what a model reads: joined by its tokenizer or its chat template, or apart.

A pair that is too long loses the tokens that it would in sentence-transformers' `CrossEncoder`. But where those are
of the query, it is refused unless the request has `truncate_prompt_tokens`.
"""

from collections.abc import Iterator
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from despina_backends.core.batching import Tokens
from despina_backends.embedding.config import EmbeddingConfig
from despina_backends.embedding.input_processor import EmbeddingInputProcessor
from despina_backends.llm.chat.template import load_templates
from despina_backends.llm.tokenizer import named_tokens
from despina_backends.llm.truncation import cut
from despina_wire.embedding import ScoreRequest
from despina_wire.errors import RequestError, SetupError, cannot_honour

_MAX_QUERY_TOKENS = 1 << 20
_CUT_QUERY = "shorten it, or set 'max_tokens_per_query'"


class Sequence(NamedTuple):
    tokens: Tokens
    is_truncated: bool


class _Text(NamedTuple):
    text: str
    token_ids: list[int]
    is_truncated: bool


class Layout:
    """Where a tokenizer puts its special tokens around one text or two, and the type that it gives each token."""

    def __init__(self, tokenizer: Tokenizer, num_texts: int, with_types: bool) -> None:
        probe = tokenizer.encode("a", "a" if num_texts == 2 else None)
        runs = groupby(zip(probe.sequence_ids, probe.type_ids, probe.ids, strict=True), lambda token: token[:2])
        self._parts = [(text, kind, [token[2] for token in run]) for (text, kind), run in runs]
        self._with_types = with_types
        self.num_added = probe.sequence_ids.count(None)

    def join(self, *texts: list[int] | Tokens) -> Tokens:
        parts = [np.array(special if text is None else texts[text], np.int32) for text, _, special in self._parts]
        token_ids = np.concatenate(parts)
        if not self._with_types:
            return token_ids
        types = np.repeat(np.array([kind for _, kind, _ in self._parts], np.int32), list(map(len, parts)))
        return np.column_stack([token_ids, types])


class JoinedPairs:
    """For a cross-encoder whose tokenizer joins the two texts."""

    def __init__(self, processor: EmbeddingInputProcessor, with_types: bool) -> None:
        self._processor = processor
        self._layout = Layout(processor.tokenizer, 2, with_types)

    def read(self, request: ScoreRequest) -> list[Sequence]:
        _refuse_template_fields(request)
        processor, side, num_added = self._processor, request.truncation_side, self._layout.num_added
        length = processor.max_length(request.truncate_prompt_tokens, num_added + 1)
        room, pairs = (length or processor.context_length) - num_added, []
        for index, (query, document) in enumerate(_read_pairs(processor, request, processor.prompt)):
            lengths = len(query.token_ids), len(document.token_ids)
            kept = _longest_first(*lengths, room)
            if not length and kept[0] < lengths[0]:
                remedy = f"{_CUT_QUERY} or 'truncate_prompt_tokens'"
                raise processor.too_long(sum(lengths) + num_added, request.query_of(index)[0], remedy)
            if kept != lengths and not (length or request.cuts_documents):
                raise processor.too_long(sum(lengths) + num_added, request.document_of(index)[0])
            tokens = self._layout.join(cut(query.token_ids, kept[0], side), cut(document.token_ids, kept[1], side))
            pairs.append(_sequence(tokens, kept != lengths or query.is_truncated or document.is_truncated, request))
        return pairs


class TemplatedPairs:
    """For one whose chat template writes them, as messages with the roles `query` and `document`."""

    def __init__(self, processor: EmbeddingInputProcessor, config: EmbeddingConfig) -> None:
        self._processor = processor
        self._variables = named_tokens(config.checkpoint) | (config.template_variables or {})
        if not (template := load_templates(config.checkpoint).get("default")):
            raise SetupError(f"Cannot serve {config.checkpoint.folder}: it has no chat template to write a pair with.")
        self._template = template
        try:
            probes = {self._render(*pair, processor.prompt, {}) for pair in (("a", "b"), ("c", "b"), ("a", "d"))}
        except RequestError:
            probes = set()
        if len(probes) < 3:
            cause = "its chat template does not write messages with the roles 'query' and 'document'"
            raise SetupError(f"Cannot serve {config.checkpoint.folder}: {cause}.")
        self._reads_instructions = self._render("a", "b", "One", {}) != self._render("a", "b", "Other", {})

    def read(self, request: ScoreRequest) -> list[Sequence]:
        processor, variables = self._processor, dict(request.chat_template_kwargs)
        if not isinstance(instruction := variables.pop("instruction", request.instruction), str):
            raise RequestError("'chat_template_kwargs.instruction' must be a string.", "chat_template_kwargs")
        if instruction and not self._reads_instructions:
            raise cannot_honour("instruction", "this model's template has no place for one")
        if unread := sorted(variables.keys() - (self._template.variables - {"messages"})):
            raise cannot_honour("chat_template_kwargs", f"this model's template takes no '{unread[0][:64]}'")
        instruction = processor.read_end(instruction or processor.prompt, "right", "instruction")[0]
        length = processor.max_length(request.truncate_prompt_tokens, 1)
        limit, pairs = length or processor.context_length, []

        def encode(query: str, document: str) -> list[int]:
            return processor.encode(self._render(query, document, instruction, variables))

        @cache
        def frame(query: str) -> tuple[int, int]:
            """How many tokens stand before the document, and after it. The model answers at the last of those."""
            one, other = encode(query, "a"), encode(query, "0 1")
            return _num_shared(one, other), _num_shared(one[::-1], other[::-1])

        for index, (query, document) in enumerate(_read_pairs(processor, request, "")):
            token_ids = encode(query.text, document.text)
            if is_long := len(token_ids) > limit:
                before, after = frame(query.text)
                if before + after >= limit:
                    param = "truncate_prompt_tokens" if limit < processor.context_length else request.query_of(index)[0]
                    found = f"the query and its prompt take {before + after} tokens of {limit}"
                    message = f"'{param}' leaves no room for a document: {found}; {_CUT_QUERY}."
                    raise RequestError(message, param, code="context_length_exceeded")
                if not (length or request.cuts_documents):
                    raise processor.too_long(len(token_ids), request.document_of(index)[0])
                end = len(token_ids) - after
                kept = cut(token_ids[before:end], limit - before - after, request.truncation_side)
                token_ids = token_ids[:before] + kept + token_ids[end:]
            is_truncated = is_long or query.is_truncated or document.is_truncated
            pairs.append(_sequence(np.array(token_ids, np.int32), is_truncated, request))
        return pairs

    def _render(self, query: str, document: str, instruction: str, variables: dict[str, Any]) -> str:
        """Templates for sentence-transformers take an instruction as a system message, and vLLM's as a variable."""
        contents = ({"system": instruction} if instruction else {}) | {"query": query, "document": document}
        own: dict[str, Any] = {"messages": [{"role": role, "content": text} for role, text in contents.items()]}
        own |= {"instruction": instruction} if instruction else {}
        return self._template.render(self._variables | variables | own, "chat_template_kwargs")


def read_apart(processor: EmbeddingInputProcessor, request: ScoreRequest) -> list[Sequence]:
    """For an embedding model: the queries, and then the documents."""
    _refuse_template_fields(request)
    length, side = processor.max_length(request.truncate_prompt_tokens, processor.num_added), request.truncation_side
    room = (length or processor.context_length) - processor.num_added

    def read(param: str, text: str, most: int, may_cut: bool) -> Sequence:
        _, token_ids, is_truncated = _read(processor, param, text, most, side, processor.prompt)
        if len(token_ids) > room and not (length or may_cut):
            raise processor.too_long(len(token_ids) + processor.num_added, param)
        if not (kept := processor.with_affixes(cut(token_ids, room, side))):
            raise RequestError(f"'{param}' gives no tokens.", param)
        return Sequence(np.array(kept, np.int32), is_truncated or len(token_ids) > room)

    queries = map(request.query_of, range(len(request.queries)))
    documents = map(request.document_of, range(len(request.documents)))
    return [
        *(read(*each, request.max_tokens_per_query, False) for each in queries),
        *(read(*each, request.max_tokens_per_doc, request.cuts_documents) for each in documents),
    ]


def _read_pairs(
    processor: EmbeddingInputProcessor, request: ScoreRequest, prompt: str
) -> Iterator[tuple[_Text, _Text]]:
    """One at a time, so that a request is refused at its first bad pair. The prompt goes before each query."""
    side = request.truncation_side
    for index in range(len(request.documents)):
        if index < len(request.queries):
            query = _read(processor, *request.query_of(index), request.max_tokens_per_query, side, prompt)
        if not index and not request.queries[1:]:
            _check_repeats(min(len(query.token_ids), processor.context_length), request)
        yield query, _read(processor, *request.document_of(index), request.max_tokens_per_doc, side, "")


def _check_repeats(num_tokens: int, request: ScoreRequest) -> None:
    """A query is read again with each document, so a small request could ask for any amount of work."""
    if num_tokens * len(request.documents) > _MAX_QUERY_TOKENS:
        found = f"A query of {num_tokens} tokens with {len(request.documents)} documents"
        message = f"{found} is read as over {_MAX_QUERY_TOKENS} tokens; send fewer '{request.params[1]}' at once."
        raise RequestError(message, request.params[1])


def _read(processor: EmbeddingInputProcessor, param: str, text: str, most: int, side: str, prompt: str) -> _Text:
    """As much of a text as may be needed, within its first `most` tokens if that is not 0."""
    if most:
        start, token_ids = processor.read_end(text, "right", param, least=most if side == "left" else 0)
        if len(token_ids) > most:
            text = start[: processor.tokenizer.encode(start, add_special_tokens=False).offsets[most - 1][1]]
            return _Text(text, processor.encode(prompt + text) if prompt else token_ids[:most], True)
        if not prompt:
            return _Text(start, token_ids, False)
    return _Text(*processor.read_end(text, side, param, prompt), False)


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each of two texts keeps: the longer is cut until they are level, and then both."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _num_shared(one: list[int], other: list[int]) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _sequence(tokens: Tokens, is_truncated: bool, request: ScoreRequest) -> Sequence:
    if not len(tokens):
        raise RequestError(f"'{request.params[0]}' gives no tokens.", request.params[0])
    return Sequence(tokens, is_truncated)


def _refuse_template_fields(request: ScoreRequest) -> None:
    for param in ("instruction", "chat_template_kwargs"):
        if getattr(request, param):
            raise cannot_honour(param, "this model has no template for pairs; write it into the query")
