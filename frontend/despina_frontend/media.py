"""Load the bytes of a request's files from URLs, data URIs or base64, within limits on count, size and time.

Against server-side request forgery (SSRF), only public addresses and the operator's allowed hosts are connected to, at
every redirect.
"""

import asyncio
import binascii
import io
import re
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

import httpx
from fastapi import Request

from despina_frontend.http.byte_budget import spend
from despina_frontend.media_cache import MediaCache
from despina_frontend.middleware.auth import scheduled_owner
from despina_wire.errors import RequestError, SetupError
from despina_wire.packing import MAX_MEDIA_BYTES, Blob, check_file_size
from despina_wire.requests import Attachment, ChatRequest

MAX_FILES = 500
FETCH_SECONDS = 120.0
"""For all the URLs of one request."""
MAX_REDIRECTS = 5
CONNECT_SECONDS = 5.0
SILENT_SECONDS = 15.0

_MAX_CONCURRENT_FILES = 4
_URL = re.compile(r"\s{0,64}https?://", re.IGNORECASE)
_DATA_URI = re.compile(r"\s{0,64}data:([^,]{0,256}),", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")

_CHUNK_CHARACTERS = 1 << 18
"""The decoder holds the GIL, so it gets this many characters at a time."""

_MAX_ADDRESSES = 4
_PORTS = {"http": 80, "https": 443}
# Some hosts refuse the agents of libraries. A compressed reply could grow past any limit in one step.
_HEADERS = {"user-agent": "Despina (media fetcher)", "accept-encoding": "identity"}
_PLAIN_ENCODINGS = ("", "identity", "aws-chunked", "utf-8", "binary")
"""Object stores repeat the label that a file was uploaded with."""

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_ALSO_INTERNAL = [ip_network(each) for each in ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "2001::/23")]
"""Ranges that some releases of Python call global, and the address at which an Azure machine finds its host."""


class Source(Blob):
    """A file as a request gives it: a URL, a data URI or base64. Its `data` is empty until a `FileLoader` loads it."""

    __slots__ = ("cache_key", "text", "uuid")

    def __init__(self, text: str, uuid: str = "") -> None:
        """With a `uuid`, the text may be empty."""
        super().__init__(b"")
        self.text = text
        self.uuid = uuid
        self.cache_key = b""
        """The uuid within the request's partition; see `CacheFields.key_files`."""

    @property
    def is_url(self) -> bool:
        return bool(_URL.match(self.text))


class FileLoader:
    def __init__(self, allowed_hosts: Iterable[str] = (), cache: MediaCache | None = None) -> None:
        self._allowed = AllowedHosts(allowed_hosts)
        self._cache = cache

    async def load(self, request: ChatRequest) -> None:
        await self.load_files([each for message in request.messages for each in message.attachments])

    async def load_files(self, attachments: list[Attachment]) -> None:
        """Fills in the `data` of every `Source`, and keeps those that have a uuid."""
        if len(attachments) > MAX_FILES:
            raise RequestError(f"A request may hold at most {MAX_FILES} files.", attachments[MAX_FILES].param)
        if not attachments:
            return
        sources = [(each.file, each.param) for each in attachments if isinstance(each.file, Source)]
        bare = [(source, param) for source, param in sources if source.uuid and not source.text]
        given = [(source, param) for source, param in sources if source.text or not source.uuid]
        latest = {source.cache_key: source for source, _ in given if source.cache_key}
        wanted = {source.cache_key for source, _ in sources if source.cache_key and (source.is_url or not source.text)}
        cached = await self._cache.find(scheduled_owner(), wanted) if self._cache else {}
        if lost := [param for source, param in bare if not (source.cache_key in latest or source.cache_key in cached)]:
            raise _not_cached(lost)

        loading, fresh = _Loading(self._allowed), []
        for source, param in given:
            # Another URL may hold another file, and only fetching it can tell.
            if source.is_url and (file := cached.get(source.cache_key)) and file.is_from(source.text):
                loading.take(source, file.data, param)
            else:
                fresh.append((source, param))
        await loading.fill_all(fresh)
        for source, param in bare:
            files = {other.data for other, _ in given if other.cache_key == source.cache_key}
            if len(files) > 1:
                raise RequestError(f"The uuid of '{param}' names different files in this request.", param)
            loading.take(source, files.pop() if files else cached[source.cache_key].data, param)
        new = [source for source, _ in fresh if latest.get(source.cache_key) is source]
        if new and self._cache:
            await self._cache.keep(scheduled_owner(), {each.cache_key: (each.data, each.text) for each in new})


def _not_cached(params: list[str]) -> RequestError:
    others = f", nor for {len(params) - 1} more after it" if params[1:] else ""
    cause = f"No file is cached for the uuid of '{params[0]}'{others}"
    return RequestError(f"{cause}; send the file again, with its uuid.", params[0], code="media_not_cached")


class _Loading:
    """The bytes and the time that one request has left."""

    def __init__(self, allowed: "AllowedHosts") -> None:
        self._allowed = allowed
        self._bytes_left = MAX_MEDIA_BYTES
        self._deadline = asyncio.get_running_loop().time() + FETCH_SECONDS
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_FILES)

    def take(self, source: Source, data: bytes, param: str) -> None:
        """A file that was not sent counts against the limits too, since it goes on to Triton."""
        self._reserve(len(data), param)
        source.data = data

    async def fill_all(self, sources: list[tuple[Source, str]]) -> None:
        tasks = [asyncio.create_task(self._fill(source, param)) for source, param in sources]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _fill(self, source: Source, param: str) -> None:
        async with self._semaphore:
            if source.is_url:
                source.data = await self._fetch(source.text, param)
            else:
                source.data = await asyncio.to_thread(decode_inline, source.text, param)
                source.text = ""  # It is larger than the file, and would live as long as the reply.
                self._reserve(len(source.data), param)
        check_file_size(source.data, param)

    async def _fetch(self, text: str, param: str) -> bytes:
        try:
            async with asyncio.timeout_at(self._deadline):
                return await _download(httpx.URL(text.strip()), self._allowed, lambda size: self._reserve(size, param))
        except TimeoutError:
            cause = f"the request's URLs did not all answer within {FETCH_SECONDS:g} seconds"
        except _Refused as error:
            cause = str(error)
        except (httpx.InvalidURL, ValueError):
            cause = "it is not a valid URL, or redirects to one that is not"
        except httpx.TimeoutException:
            cause = f"its host was silent for {SILENT_SECONDS:g} seconds"
        except (httpx.HTTPError, OSError):
            cause = "its host's reply was cut off, or was not valid HTTP"
        raise RequestError(f"The URL in '{param}' could not be fetched: {cause}.", param)

    def _reserve(self, size: int, param: str) -> None:
        if size > self._bytes_left:
            message = f"With '{param}', the request's files are larger than {MAX_MEDIA_BYTES >> 20} MiB."
            raise RequestError(message, param, status=413)
        self._bytes_left -= size
        spend(size)


def loader_of(request: Request) -> FileLoader:
    loader: FileLoader = request.app.state.loader
    return loader


def decode_inline(text: str, param: str) -> bytes:
    """Base64 in either alphabet, wrapped or not, padded or not. A data URI's declared type is ignored."""
    uri = _DATA_URI.match(text)
    if uri and not uri[1].rstrip().lower().endswith("base64") and uri.end() < len(text):
        raise RequestError(f"The data URI in '{param}' must have ';base64' before its comma.", param)
    file = io.BytesIO()
    try:
        for chunk in _whole_groups(text, uri.end() if uri else 0):
            file.write(binascii.a2b_base64(chunk, strict_mode=True))
    except ValueError:
        if uri:
            raise RequestError(f"The data URI in '{param}' does not hold valid base64.", param) from None
        message = f"The file in '{param}' is not an http(s) URL, a data URI or valid base64; paths are never opened."
        raise RequestError(message, param) from None
    return file.getvalue()


def _whole_groups(text: str, start: int) -> Iterator[bytes]:
    rest = b""
    for at in range(start, len(text), _CHUNK_CHARACTERS):
        chunk = rest + text[at : at + _CHUNK_CHARACTERS].encode("ascii").translate(_URL_SAFE, b" \t\r\n")
        # The last group is held back, since it may be the one with padding.
        end = max(len(chunk.rstrip(b"=")) - 1, 0) // 4 * 4
        rest = chunk[end:][:8]
        yield chunk[:end]
    rest = rest.rstrip(b"=")
    yield rest + b"=" * (-len(rest) % 4)


def is_public(address: str) -> bool:
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        inner = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        if inner is None and ip not in _GLOBAL_UNICAST:
            return False
        ip = inner or ip
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _ALSO_INTERNAL)


class AllowedHosts:
    """The operator's exceptions, each `host` or `host:port`. They match what a URL says, not what it resolves to."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = {_parse_entry(entry) for entry in entries}

    def has(self, host: str, port: int) -> bool:
        return not self._entries.isdisjoint({(_normalized(host), None), (_normalized(host), port)})


def _parse_entry(text: str) -> tuple[str, int | None]:
    with suppress(ValueError):
        return str(ip_address(text)), None
    with suppress(ValueError):
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.netloc == text and set(text).isdisjoint("@*, "):
            return _normalized(parts.hostname.encode("idna").decode()), parts.port
    raise SetupError(f"--allow-media-host takes one host or host:port, such as files.internal:9000, not '{text}'.")


def _normalized(host: str) -> str:
    with suppress(ValueError):
        return str(ip_address(host))
    return host.lower().removesuffix(".")


class _Refused(Exception):
    """Its text ends the sentence "The URL could not be fetched: ...", and never quotes the URL or the reply."""


async def _download(url: httpx.URL, allowed: AllowedHosts, reserve: Callable[[int], None]) -> bytes:
    """`reserve` gets a count of bytes before they are kept, and raises if they are too many."""
    for _ in range(MAX_REDIRECTS + 1):
        async with _get(url, allowed) as response:
            if not response.has_redirect_location:
                return await _content(response, reserve)
            url = url.join(response.headers["location"])
    raise _Refused(f"it redirects more than {MAX_REDIRECTS} times")


@asynccontextmanager
async def _get(url: httpx.URL, allowed: AllowedHosts) -> AsyncIterator[httpx.Response]:
    """Connects to the very address that was checked, so a name cannot resolve to another one in between."""
    addresses = await _checked_addresses(url, allowed)
    headers = _HEADERS | {"host": url.netloc.decode()}
    timeout = httpx.Timeout(SILENT_SECONDS, connect=CONNECT_SECONDS)
    cause = "its host could not be reached"
    # A client for each hop shares no cookie or connection, and takes no proxy or password from the environment.
    async with httpx.AsyncClient(verify=await asyncio.to_thread(_tls), timeout=timeout, trust_env=False) as client:
        for address in addresses[:_MAX_ADDRESSES]:
            extensions = {"sni_hostname": url.raw_host.decode()}
            request = client.build_request("GET", url.copy_with(host=address), headers=headers, extensions=extensions)
            try:
                response = await client.send(request, stream=True)
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    cause = "its host's certificate is not trusted"
                continue
            try:
                yield response
            finally:
                await response.aclose()
            return
    raise _Refused(cause)


async def _checked_addresses(url: httpx.URL, allowed: AllowedHosts) -> list[str]:
    if url.scheme not in _PORTS:
        raise _Refused("it redirects to a scheme other than http and https")
    host, port = url.raw_host.decode(), _PORTS[url.scheme] if url.port is None else url.port
    if not host or not 0 < port < 1 << 16:
        raise httpx.InvalidURL("host or port")
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError:
        raise _Refused("its host's name is not known") from None
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if not allowed.has(host, port) and not all(map(is_public, addresses)):
        raise _Refused("it leads to a private, loopback or link-local address, which needs --allow-media-host")
    return addresses


async def _content(response: httpx.Response, reserve: Callable[[int], None]) -> bytes:
    if response.status_code != 200:
        raise _Refused(f"its host answered {response.status_code}")
    if response.headers.get("content-encoding", "").lower() not in _PLAIN_ENCODINGS:
        raise _Refused("its host compressed the reply, though asked not to")
    length = response.headers.get("content-length", "")
    reserved = int(length) if length.isdecimal() else 0
    reserve(reserved)
    file = io.BytesIO()
    async for chunk in response.aiter_raw():
        if (more := file.tell() + len(chunk) - reserved) > 0:
            reserve(more)
            reserved += more
        file.write(chunk)
    return file.getvalue()


@cache
def _tls() -> ssl.SSLContext:
    """It honours SSL_CERT_FILE, and takes tens of milliseconds to make."""
    return httpx.create_ssl_context()
