"""Files that are named with a uuid, from a chat's body to their bytes. Each loader stands for one frontend."""

import time

import pytest

from despina_frontend import media, media_cache
from despina_frontend.api.chat.schema import ChatCompletionRequest
from despina_frontend.api.schema import parse
from despina_frontend.media import FileLoader
from despina_frontend.media_cache import MediaCache
from despina_frontend.middleware.auth import current_owner
from despina_frontend.store.store import open_store, unavailable
from despina_wire.errors import RequestError
from support.media import data_uri, file_server
from support.servers import user

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

BUDGET = 1 << 20


@pytest.fixture
async def store(tmp_path):
    async with open_store(f"sqlite:///{tmp_path}/store.db", 30) as opened:
        yield opened


@pytest.fixture
def loader(store):
    return FileLoader(["127.0.0.1"], MediaCache(store, BUDGET))


def image(uuid, file=None):
    return {
        "type": "image_url",
        "image_url": {"url": data_uri(file) if isinstance(file, bytes) else file},
        "uuid": uuid,
    }


async def load(loader, *parts, owner="me", headers=None, **fields):
    current_owner.set(owner)
    chat = parse(ChatCompletionRequest, {"messages": user(list(parts))} | fields).to_wire(headers or {})
    await loader.load(chat)
    return [each.file.data for each in chat.messages[0].attachments]


async def cached(loader, uuid, **options):
    try:
        return (await load(loader, image(uuid), **options))[0]
    except RequestError as error:
        assert (error.event.status, error.event.code) == (400, "media_not_cached")
        assert error.event.param == "messages[0].content[0]" and "send the file again" in error.event.message
        return None


@pytest.mark.parametrize("key", ["image_url", "video_url", "audio_url", "input_audio"])
async def test_every_kind_of_file_may_be_left_out_in_each_of_vllms_ways(loader, key):
    await load(loader, {"type": key, key: {"url": data_uri(b"file")}, "uuid": "a"})
    for empty in (None, {}, "", {"url": ""}, {"url": None}, {"data": "", "format": "wav"}):
        for part in ({"type": key, key: empty}, {key: empty}, {"type": key}):
            assert await load(loader, part | {"uuid": "a"}) == [b"file"]
    assert await cached(loader, "a") == (b"file" if key == "image_url" else None)


@pytest.mark.parametrize(
    "other",
    [
        {"owner": "you"},
        {"headers": {"x-tenant-id": "b"}},
        {"cache_salt": "b"},
        {"extra_key": "b"},
        {"sampling_params_list": [{"cache_salt": "b"}]},
    ],
)
async def test_another_partition_neither_reads_nor_replaces_a_file(loader, other):
    await load(loader, image("a", b"mine"))
    assert await cached(loader, "a", **other) is None
    await load(loader, image("a", b"theirs"), **other)
    assert [await cached(loader, "a"), await cached(loader, "a", **other)] == [b"mine", b"theirs"]


async def test_a_new_file_replaces_the_old_on_every_frontend(loader, store):
    second = FileLoader([], MediaCache(store, BUDGET))
    for each in (loader, second):
        await load(each, image("a", b"old"))
    assert await cached(loader, "a") == await cached(second, "a") == b"old"
    assert await load(second, image("a", b"new"), cache_prompt=False) == [b"new"]
    assert [await cached(loader, "a"), await cached(second, "a")] == [None, b"new"]
    await load(loader, image("a", bytes(BUDGET)))  # It is too large to keep.
    assert [await cached(loader, "a"), await cached(second, "a")] == [None, None]


async def test_a_file_that_the_store_could_not_record_is_not_taken(loader, store, monkeypatch):
    async def refuse(_):
        raise unavailable()

    monkeypatch.setattr(store, "write", refuse)
    with pytest.raises(RequestError, match="unavailable"):
        await load(loader, image("a", b"new"))
    assert await load(loader, image(None, b"plain")) == [b"plain"]


async def test_a_url_is_fetched_once_and_another_url_anew(loader):
    with file_server() as files:
        files.files |= {"/1": b"one", "/2": b"two"}
        for path in ("/1", "/1", "/2", "/2"):
            assert await load(loader, image("a", files.url + path)) == [files.files[path]]
        assert [path for path, _ in files.asked] == ["/1", "/2"]
    assert await cached(loader, "a") == b"two"


async def test_a_requests_own_file_comes_before_the_cached_one(loader):
    await load(loader, image("a", b"old"))
    assert await load(loader, image("a"), image("a", b"new"), image("a")) == [b"new"] * 3
    assert await load(loader, image("a", b"1"), image("a", b"2")) == [b"1", b"2"]
    assert await cached(loader, "a") == b"2"
    with pytest.raises(RequestError, match="different files"):
        await load(loader, image("a", b"1"), image("a", b"2"), image("a"))


async def test_a_key_that_floods_the_cache_evicts_only_down_to_an_equal_share(loader):
    file = bytes(BUDGET // 8)
    for name in "abcdefgh":
        await load(loader, image(name, file))
    assert await cached(loader, "a")
    for number in range(20):
        await load(loader, image(f"n{number}", file), owner="you")
    assert [name for name in "abcdefgh" if await cached(loader, name)] == list("afgh")
    assert [number for number in range(20) if await cached(loader, f"n{number}", owner="you")] == [16, 17, 18, 19]


async def test_cached_files_count_against_a_requests_limit(loader, monkeypatch):
    await load(loader, image("a", bytes(1000)))
    monkeypatch.setattr(media, "MAX_MEDIA_BYTES", 2500)
    with pytest.raises(RequestError, match=r"content\[2\].*larger"):
        await load(loader, *[image("a")] * 3)


async def test_a_uuid_expires_unless_its_file_is_sent_again(loader, monkeypatch):
    start = time.time()
    await load(loader, image("a", b"a"), image("b", b"b"))
    monkeypatch.setattr(time, "time", lambda: start + media_cache.KEEP_SECONDS / 2)
    await load(loader, image("a", b"a"))
    monkeypatch.setattr(time, "time", lambda: start + media_cache.KEEP_SECONDS + 60)
    assert [await cached(loader, "a"), await cached(loader, "b")] == [b"a", None]


async def test_with_no_cache_a_uuid_needs_its_file():
    assert await load(FileLoader(), image("a", b"file")) == [b"file"]
    assert await cached(FileLoader(), "a") is None
