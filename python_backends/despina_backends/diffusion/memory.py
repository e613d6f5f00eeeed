"""Make work that needs too much memory raise an error. Left alone, the kernel would kill the stage for it."""

import re
import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from despina_backends.machine import free_memory
from despina_wire.errors import RequestError

_SIGNS = re.compile(r"allocate memory|bad_alloc|out of memory|could not (create|execute) a primitive", re.IGNORECASE)
"""How torch, oneDNN and ONNX Runtime say it."""
_USABLE_SHARE = 0.9


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or (not isinstance(error, RequestError) and bool(_SIGNS.search(str(error))))


class MemoryGuard:
    """While any thread works under it, the process cannot grow by more than is free, or than `most_mb`."""

    def __init__(self, most_mb: int | None) -> None:
        self._most_bytes = (most_mb or 1 << 40) << 20
        self._unguarded = resource.getrlimit(resource.RLIMIT_DATA)
        self._lock = threading.Lock()
        self._num_working = 0

    @contextmanager
    def working(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            message = "The server ran out of memory for this request; ask for a smaller 'size', or 'vae_use_tiling'."
            raise RequestError(message, "size", status=507, code="out_of_memory") from None
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        soft, hard = self._unguarded
        with self._lock:
            self._num_working += change
            if not self._num_working:
                resource.setrlimit(resource.RLIMIT_DATA, self._unguarded)
            elif change > 0:
                limit = psutil.Process().memory_info().data + min(int(free_memory() * _USABLE_SHARE), self._most_bytes)
                resource.setrlimit(resource.RLIMIT_DATA, (limit if soft < 0 else min(limit, soft), hard))
