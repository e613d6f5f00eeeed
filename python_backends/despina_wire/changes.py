"""Changes to what is served. Anyone who reaches Triton's ports can send these, so each carries a secret."""

import hashlib
import hmac
from typing import Annotated

from msgspec import Meta

from despina_wire.base import Record

STAGE_SECRET_VARIABLE = "DESPINA_STAGE_SECRET"
"""Tells stages by what they know the supervisor."""
Line = Annotated[str, Meta(max_length=4096, pattern=r"^[^\x00-\x1f\x85\u2028\u2029]*\Z")]


class Change(Record, kw_only=True):
    """From a frontend to the supervisor. Sending it again asks how it has gone, and starts nothing."""

    id: Annotated[str, Meta(max_length=64)]
    admin_key: str
    model: Line
    """The source to serve, or the id to remove."""
    removes: bool = False
    replaces: Line = ""
    name: Line = ""
    base: Line = ""
    """These two are for an adapter."""


class AdapterChange(Record, kw_only=True, tag_field="job", tag="change_adapter"):
    """From the supervisor to a `generate` stage. A status of 501 says that only a new load can do it."""

    secret: str
    name: str
    path: str = ""
    """With none, the adapter is removed."""


def is_secret(given: str, secret: str) -> bool:
    """In constant time. Where no secret is set, nothing passes."""
    digests = (hashlib.sha256(each.encode(errors="replace")).digest() for each in (given, secret))
    return hmac.compare_digest(*digests) and bool(secret)
