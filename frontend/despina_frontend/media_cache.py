"""Keep the files that requests name with a `uuid`, so that a later request need give only that.

The bytes stay in this frontend's memory. The store holds a keyed hash of each uuid's latest file, by which every
frontend knows whether its own copy is that one.
"""

import asyncio
import hashlib
import hmac
import time
from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from despina_frontend.store.store import Store

KEEP_SECONDS = 86400
"""How long a uuid lasts after its file was last sent or fetched."""
_LEAST_BYTES = 16 << 10
"""What even the smallest file counts as, which bounds the number of entries."""
_RENEWAL_SECONDS = 3600
"""A file that comes with every turn is written to the store only this often."""


@dataclass(frozen=True)
class CachedFile:
    data: bytes
    digest: bytes
    origin: bytes
    """A hash of the URL that it came from, or of an empty one."""
    recorded_at: float

    @property
    def size(self) -> int:
        return max(len(self.data), _LEAST_BYTES)

    def is_from(self, url: str) -> bool:
        return self.origin == _origin(url)


class MediaCache:
    """Each key is the hash of a uuid and its partition. All methods belong to the event loop."""

    def __init__(self, store: Store, budget_bytes: int) -> None:
        self._store = store
        self._budget_bytes = self._free_bytes = budget_bytes
        self._files: dict[str, OrderedDict[bytes, CachedFile]] = {}
        """By owner, the least recently used first."""
        self._held_bytes: dict[str, int] = {}

    async def find(self, owner: str, keys: Collection[bytes]) -> dict[bytes, CachedFile]:
        """Those that are here, and that have neither expired nor been replaced through another frontend."""
        own = self._files.get(owner, OrderedDict())
        if not (held := {key: own[key] for key in keys if key in own}):
            return {}
        names = {key: _record_name(owner, key) for key in held}
        latest = await self._store.read(lambda database: database.files(owner, list(names.values())))
        found = {key: file for key, file in held.items() if latest.get(names[key]) == file.digest}
        for key in found:
            if key in self._files.get(owner, ()):
                self._files[owner].move_to_end(key)
        return found

    async def keep(self, owner: str, sent: Mapping[bytes, tuple[bytes, str]]) -> None:
        """`sent` has each file, and its URL if any. If the store is down this raises, or an old file would live on."""
        now, known = time.time(), await self.find(owner, sent)
        digests = await asyncio.to_thread(lambda: {key: hmac.digest(key, sent[key][0], "sha256") for key in sent})
        fresh = {
            key: file.recorded_at
            for key, file in known.items()
            if file.digest == digests[key] and now < file.recorded_at + _RENEWAL_SECONDS
        }
        if records := {_record_name(owner, key): digests[key] for key in sent if key not in fresh}:
            await self._store.write(lambda database: database.replace_files(owner, records, int(now) + KEEP_SECONDS))
        for key, (data, url) in sent.items():
            self._put(owner, key, CachedFile(data, digests[key], _origin(url), fresh.get(key, now)))

    def _put(self, owner: str, key: bytes, file: CachedFile) -> None:
        """Room is taken from whoever holds the most, so an owner loses nothing while another has more."""
        if key in self._files.get(owner, ()):
            self._remove(owner, key)
        if file.size > self._budget_bytes // 2:
            return
        self._files.setdefault(owner, OrderedDict())[key] = file
        self._held_bytes[owner] = self._held_bytes.get(owner, 0) + file.size
        self._free_bytes -= file.size
        while self._free_bytes < 0:
            largest = max(self._held_bytes, key=self._held_bytes.__getitem__)
            self._remove(largest, next(iter(self._files[largest])))

    def _remove(self, owner: str, key: bytes) -> None:
        size = self._files[owner].pop(key).size
        self._free_bytes += size
        self._held_bytes[owner] -= size
        if not self._files[owner]:
            del self._files[owner], self._held_bytes[owner]


def _record_name(owner: str, key: bytes) -> str:
    return hashlib.sha256(b"media:%b:%b" % (owner.encode(), key)).hexdigest()


def _origin(url: str) -> bytes:
    return hashlib.sha256(url.encode()).digest()
