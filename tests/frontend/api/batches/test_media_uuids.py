import asyncio
from collections import defaultdict
from types import SimpleNamespace

from despina_frontend.media import FileLoader, Source
from despina_frontend.middleware.auth import current_owner, in_batch
from despina_wire.requests import Attachment


def test_a_batch_does_not_replace_the_file_of_a_live_uuid():
    async def find(owner, keys):
        return {}

    async def keep(owner, files):
        kept[owner].update(files)

    async def send(text, is_batch):
        current_owner.set("me")
        in_batch.set(is_batch)
        source = Source(text, "logo")
        source.cache_key = "logo"
        await loader.load_files([Attachment(kind="image", file=source, param="image")])

    kept, loader = defaultdict(dict), FileLoader((), SimpleNamespace(find=find, keep=keep))
    asyncio.run(send("AAAA", False))
    asyncio.run(send("////", True))
    assert kept["me"]["logo"][0] == b"\0\0\0" and len(kept) == 2
