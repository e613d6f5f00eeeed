"""Short-lived keys, which a server hands to a browser. They open sessions, and nothing else.

A secret is random. It gives both the name of a file in the store and the key that the file is encrypted with, so every
frontend can check it, and the store holds nothing that can be used or read without it.
"""

import base64
import hashlib
import re
import secrets
from typing import TYPE_CHECKING, Any

import msgspec
from starlette.datastructures import Headers
from starlette.types import Scope

from despina_frontend.middleware.auth import owner_of_key, presented_key
from despina_frontend.store.store import Store
from despina_wire.errors import RequestError

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

_SECRET = re.compile(r"ek_[0-9a-f]{40}")


class Grant(msgspec.Struct):
    """Whose sessions they are, and the settings that they start with."""

    owner: str
    cache_salt: str
    session: dict[str, Any]


def has_client_secret(scope: Scope) -> bool:
    return bool(_SECRET.fullmatch(presented_key(Headers(scope=scope))))


async def issue(store: Store, grant: Grant, expires_at: int) -> str:
    secret = f"ek_{secrets.token_hex(20)}"
    sealed = {_file_name(secret): _cipher(secret).encrypt(msgspec.json.encode(grant))}
    await store.write(lambda database: database.keep_files(grant.owner, sealed, expires_at))
    return secret


async def redeem(store: Store, secret: str, api_keys: list[str]) -> Grant:
    """A secret dies with the key that made it."""
    for sealed in (await store.read(lambda database: database.files(None, [_file_name(secret)]))).values():
        grant = msgspec.json.decode(_cipher(secret).decrypt(sealed), type=Grant)
        if not api_keys or grant.owner in map(owner_of_key, api_keys):
            return grant
    raise RequestError("The client secret has expired, or is not this server's.", status=401, code="invalid_api_key")


def _file_name(secret: str) -> str:
    return hashlib.sha256(f"name:{secret}".encode()).hexdigest()


def _cipher(secret: str) -> "Fernet":
    from cryptography.fernet import Fernet  # Most servers never need it, and are spared its memory.

    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(f"key:{secret}".encode()).digest()))
