"""Gather the items that the model reads: the stored turns before a request, and its input with references resolved."""

import asyncio
from collections.abc import Iterable

import msgspec

from despina_frontend.api.responses.items import ITEM_ID, LocatedItem, stored_items, with_distinct_ids
from despina_frontend.api.responses.schema import ResponseRequest
from despina_frontend.api.responses.translation import Translation, translate
from despina_frontend.api.schema import parse
from despina_frontend.http.body import MAX_BODY_BYTES, MAX_BODY_WITH_FILES_BYTES, Body
from despina_frontend.http.byte_budget import in_thread_if_large, spend
from despina_frontend.media import MAX_FILES
from despina_frontend.store.records import Entry, Turn
from despina_frontend.store.store import Store
from despina_wire.errors import RequestError
from despina_wire.packing import MAX_MEDIA_BYTES
from despina_wire.requests import MAX_MESSAGES

_PREVIOUS = "previous_response_id"
_ITEM_BYTES = 1024
"""About what the objects of an item take, beside its text."""
_TRUNCATION_LIMITS = (MAX_MESSAGES - 1, MAX_BODY_BYTES, MAX_FILES, MAX_MEDIA_BYTES * 4 // 3)
"""On items, less one for the instructions; on text; on images; and on their base64."""
_ROLES_ALWAYS_KEPT = ("system", "developer")


async def gather_items(store: Store, owner: str, body: ResponseRequest) -> tuple[list[LocatedItem], Turn]:
    """The items for the model, and what the request adds to the store."""
    previous_id = body.previous_response_id or None
    spend(len(body.input) * _ITEM_BYTES if isinstance(body.input, list) else 0)
    own = await in_thread_if_large(lambda: stored_items(body.input))
    referred = await _resolve_references(store, owner, own)
    earlier = await _previous_entries(store, owner, previous_id) if previous_id else []
    taken = {entry.id for entry in earlier}
    kept = list(range(len(own)))
    if body.truncation == "auto":
        earlier, kept = await asyncio.to_thread(_truncate, earlier, own, referred)
    _check_size(earlier, list(referred.values()))
    loaded = await load_items(store, [*earlier, *referred.values()])
    for index, item in zip(referred, loaded[len(earlier) :], strict=True):
        if item is None:
            raise _item_not_found(f"{own[index][0]}.id")
        own[index] = own[index][0], item
    inputs = await in_thread_if_large(lambda: with_distinct_ids([item for _, item in own], taken))
    sources = {inputs[index]["id"]: entry.source_id for index, entry in referred.items()}
    history = [(_PREVIOUS, item) for item in loaded[: len(earlier)] if item]
    return [*history, *(own[index] for index in kept)], Turn(owner, previous_id, inputs, sources)


async def load_items(store: Store, wanted: list[Entry]) -> list[Body | None]:
    """The items count against the byte budget before they are read. None is an item that has just been deleted."""
    if not wanted:
        return []
    spend(sum(entry.size + _ITEM_BYTES for entry in wanted))
    return await store.read(lambda database: database.items(wanted))


def saved_request(fields: Body, translation: Translation) -> bytes:
    """What `restore_request` needs beside the stored items. The salt stands for the API key, which is not stored."""
    settings = {name: value for name, value in fields.items() if name != "input"}
    return msgspec.json.encode([settings, translation.chat.cache_salt])


async def restore_request(store: Store, owner: str, response_id: str, saved: bytes) -> Translation:
    """The request of a stored response. It lacks any earlier turn that has been deleted since."""
    settings, cache_salt = msgspec.json.decode(saved, type=tuple[Body, str])
    body = parse(ResponseRequest, settings)
    entries = await store.read(lambda database: database.conversation(owner, response_id, with_output=False))
    if body.truncation == "auto":
        entries = [entries[index] for index in await asyncio.to_thread(newest_that_fit, entries)]
    items = [("input", item) for item in await load_items(store, entries) if item]
    translation = await asyncio.to_thread(translate, body, {}, items)
    translation.chat.cache_salt = cache_salt
    return translation


def history_gone(turn: Turn) -> RequestError:
    """The error for a turn whose history was deleted, or expired, while its request waited."""
    return _previous_not_found() if turn.previous_id else _item_not_found("input")


async def _previous_entries(store: Store, owner: str, response_id: str) -> list[Entry]:
    if await store.read(lambda database: database.is_running(owner, response_id)):
        raise RequestError(f"'{_PREVIOUS}' names a response that is still in progress.", _PREVIOUS)
    entries = await store.read(lambda database: database.conversation(owner, response_id, with_output=True))
    if not entries and await store.read(lambda database: database.is_running(owner, response_id)) is None:
        raise _previous_not_found()
    return entries


async def _resolve_references(store: Store, owner: str, items: list[LocatedItem]) -> dict[int, Entry]:
    """The stored entry for each reference, by its index in the input."""
    references = {index: item["id"] for index, (_, item) in enumerate(items) if item["type"] == "item_reference"}
    ids = set(filter(ITEM_ID.fullmatch, references.values()))
    found = await store.read(lambda database: database.find_items(owner, ids)) if ids else {}
    unused = set(found)
    for index, item_id in references.items():
        param = f"{items[index][0]}.id"
        if item_id not in found:
            raise _item_not_found(param)
        if item_id not in unused:
            raise RequestError(f"'{param}' refers to an item a second time.", param)
        unused.remove(item_id)
    return {index: found[item_id] for index, item_id in references.items()}


def _truncate(
    earlier: list[Entry], own: list[LocatedItem], referred: dict[int, Entry]
) -> tuple[list[Entry], list[int]]:
    """The earlier entries that are kept, and the indices of the request's own items that are."""
    given = (referred.get(index) or Entry.of("", item)[0] for index, (_, item) in enumerate(own))
    kept, start = newest_that_fit([*earlier, *given]), len(earlier)
    return [earlier[index] for index in kept if index < start], [index - start for index in kept if index >= start]


def newest_that_fit(items: list[Entry]) -> list[int]:
    """The indices of the items that fit a request's limits. The prompt stage later cuts those to the context.

    Whole turns are dropped first, and then the steps of the last turn, so that a tool call keeps its output.
    """
    last_user = max((index for index, item in enumerate(items) if item.role == "user"), default=-1)
    stays = [item.role in _ROLES_ALWAYS_KEPT or index == last_user for index, item in enumerate(items)]
    totals = [sum(column) for column in zip(*map(_costs, items), strict=True)]
    start = 0
    for index, item in enumerate(items):
        is_step = index > last_user and items[index - 1].role == "tool" != item.role
        if index == 0 or item.role == "user" or is_step:
            start = index
            if all(total <= limit for total, limit in zip(totals, _TRUNCATION_LIMITS, strict=True)):
                break
        if not stays[index]:
            totals = [total - cost for total, cost in zip(totals, _costs(item), strict=True)]
    return [index for index in range(len(items)) if index >= start or stays[index]]


def _costs(item: Entry) -> Iterable[int]:
    return (1, 0, item.num_images, item.size) if item.num_images else (1, item.size, 0, 0)


def _check_size(earlier: list[Entry], referred: list[Entry]) -> None:
    """What is loaded may be as large as a body."""
    limit = f"more than {MAX_BODY_WITH_FILES_BYTES >> 20} MiB of stored items"
    if sum(entry.size for entry in referred) > MAX_BODY_WITH_FILES_BYTES:
        raise RequestError(f"'input' refers to {limit}.", "input", status=413)
    if sum(entry.size for entry in (*earlier, *referred)) > MAX_BODY_WITH_FILES_BYTES:
        raise RequestError(f"""'{_PREVIOUS}' brings {limit}; set 'truncation' to "auto".""", _PREVIOUS, status=413)


def _previous_not_found() -> RequestError:
    message = f"'{_PREVIOUS}' names no stored response."
    return RequestError(message, _PREVIOUS, status=404, code="previous_response_not_found")


def _item_not_found(param: str) -> RequestError:
    message = f"'{param}' names no stored item; nothing is stored when 'store' is false."
    return RequestError(message, param, status=404, code="item_not_found")
