"""The `parameters` of the see stage's config.pbtxt."""

from typing import Annotated

from msgspec import Meta

from despina_backends.gpu.options import DeviceOptions
from despina_backends.options import Positive


class SeeOptions(DeviceOptions, kw_only=True):
    threads: Positive | None = None
    max_queued: Annotated[int, Meta(ge=0)] = 256
    embedding_cache_mb: Annotated[int, Meta(ge=0)] = 64
