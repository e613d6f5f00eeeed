"""Find a checkpoint's files in a folder, in Hugging Face's cache, or on its hub.

An id may be pinned to a commit, a tag or a branch, as OWNER/NAME@REVISION. The hub's client is imported late,
to keep 25 MB out of every stage that is handed a folder.
"""

import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from despina_backends.core.machine import reachable
from despina_backends.core.progress import download_bar
from despina_wire.errors import SetupError
from despina_wire.logs import log

PATH_STARTS = ("/", ".", "~")
_BRANCH = "main"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_ANSWER_SECONDS = 10
_PAUSES = (1, 2, 4)
"""Seconds between tries, unless the hub asks for more."""
_LONGEST_PAUSE = 60
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)

_Answer = TypeVar("_Answer")

_named_gaps: set[Path] = set()


@dataclass(frozen=True)
class _Listing:
    revision: str
    """What to ask the hub for. A mirror may know a commit only by its branch."""
    commit: str
    names: list[str]
    is_whole: bool = True


def local_folder(source: str) -> Path | None:
    """`None` means that `source` is a Hugging Face id."""
    path = reachable(source)
    if path.is_dir():
        return path
    if path.exists() or source.startswith(PATH_STARTS):
        raise SetupError(f"'{source}' is not a folder; give a checkpoint's folder, a GGUF file or a Hugging Face id.")
    return None


def split_revision(model_id: str) -> tuple[str, str]:
    """The repository, and the revision to serve."""
    repository, is_pinned, revision = model_id.partition("@")
    if is_pinned and not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", revision):
        raise SetupError(f"'{model_id}' has no revision after its @; give a commit, a tag or a branch.")
    return repository, revision or _BRANCH


def download(model_id: str, patterns: Sequence[str], *, but: Sequence[str] = (), usual: Sequence[str] = ()) -> Path:
    """The snapshot's folder, with every file of the repository that matches. The hub is asked only if one is missing.

    Another program may have fetched only some, so the cache is trusted only beside the repository's list of files.
    With neither a list nor a hub, it is still known to be partial if it lacks a `usual` file.
    Where a mirror has dropped the cached commit, the folder is a new one: ask at once for all that must lie together.
    """
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    def missing(folder: Path, names: list[str]) -> list[str]:
        wanted = filter_repo_objects(names, allow_patterns=list(patterns), ignore_patterns=list(but))
        return [name for name in wanted if not (folder / name).is_file()]

    with _explained(model_id):
        cached = _cached_snapshot(model_id)
    names = _cached_names(model_id, cached) if cached else None
    absent = missing(cached, names) if cached and names else []
    if cached and names and not absent:
        return cached
    listing = _listing(model_id, cached.name if cached else None, is_needed=bool(absent or not cached))
    if isinstance(listing, Exception) and _status(listing) == 404:
        with _explained(model_id, absent):
            try:
                listing = _resolve(model_id, partial(_probe, model_id, [*patterns, *absent], listing))
            except Exception as error:
                if error is not listing:
                    raise
    if isinstance(listing, Exception):
        if cached and not absent:
            gaps = _gaps(cached, patterns)
            _warn_of_gaps(model_id, cached, gaps, listing)
            if not (absent := [name for name in gaps if name in usual]):
                return cached
        with _explained(model_id, absent):
            raise listing
    folder = _repository(model_id) / "snapshots" / listing.commit
    with _explained(model_id, absent):
        return _fetch(model_id, listing, folder, partial(missing, names=listing.names))


def file_names(model_id: str) -> list[str]:
    """As `download` knows them. With no hub they are those in the cache, and a mirror may list none."""
    with _explained(model_id):
        cached = _cached_snapshot(model_id)
    if cached and (names := _cached_names(model_id, cached)):
        return names
    listing = _listing(model_id, cached.name if cached else None, is_needed=not cached)
    if not isinstance(listing, Exception):
        return listing.names
    if cached:
        return [str(path.relative_to(cached)) for path in cached.rglob("*")]
    if _status(listing) == 404:
        return []
    with _explained(model_id):
        raise listing


def has_downloaded(model_id: str, names: Sequence[str]) -> bool:
    cached = _cached_snapshot(model_id)
    return cached is not None and all((cached / name).is_file() for name in names)


def download_start(model_id: str, name: str, num_bytes: int, target: Path) -> int:
    """Write at least a file's first bytes, and return the size of all of it."""
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import _http, build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Accept-Encoding": "identity", "Range": f"bytes=0-{num_bytes - 1}"}
    request = partial(_http.http_stream_backoff, "GET", headers=headers, timeout=_ANSWER_SECONDS)
    repository, revision = split_revision(model_id)
    if revision != _BRANCH and not isinstance(listing := _listing(model_id, None, True), Exception):
        revision = listing.revision
    url = hf_hub_url(repository, name, revision=revision)
    with _explained(model_id), request(url) as response, target.open("wb") as file:
        hf_raise_for_status(response)
        for piece in response.iter_bytes():
            file.write(piece)
            if file.tell() > num_bytes:  # A mirror may ignore the range.
                break
        size = response.headers.get("content-range") or response.headers["content-length"]
        return int(size.rpartition("/")[2])


def _repository(model_id: str) -> Path:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    return Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=split_revision(model_id)[0], repo_type="model")


def _cached_snapshot(model_id: str) -> Path | None:
    repository, revision = _repository(model_id), split_revision(model_id)[1]
    with suppress(FileNotFoundError):
        commit = revision if _COMMIT.fullmatch(revision) else (repository / "refs" / revision).read_text().strip()
        if commit and (snapshot := repository / "snapshots" / commit).is_dir():
            return snapshot
    return None


def _names_file(snapshot: Path) -> Path:
    """In the hub's cache, so that it is copied and deleted with the model."""
    return snapshot.parents[1] / "despina" / f"{snapshot.name}.json"


def _cached_names(model_id: str, snapshot: Path) -> list[str] | None:
    """The list that we kept, or that `hf download` did."""
    from huggingface_hub import errors, get_cached_repo_tree

    with suppress(OSError, ValueError):
        return list(json.loads(_names_file(snapshot).read_bytes()))
    with suppress(errors.CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(split_revision(model_id)[0], revision=snapshot.name)]
    return None


@cache
def _listing(model_id: str, commit: str | None, is_needed: bool) -> _Listing | Exception:
    """Of the cached commit if the hub still has it, so that a model is never updated unasked.

    A failure is remembered too, or each of a model's groups of files would wait for a silent hub.
    """
    try:
        newest = _resolve(model_id, lambda each: _patiently(model_id, partial(_list, model_id, each), is_needed))
        if commit in (None, newest.commit):
            return newest
        try:
            return _patiently(model_id, partial(_list, model_id, str(commit)), is_needed)
        except Exception as error:
            return newest if _status(error) == 404 else error
    except Exception as error:  # The hub's client lets its HTTP library's own errors through.
        return error


def _resolve(model_id: str, ask: Callable[[str], _Listing]) -> _Listing:
    """A mirror that knows no commits still serves a pinned one while its branch is there."""
    revision = split_revision(model_id)[1]
    try:
        return ask(revision)
    except Exception as error:
        if _status(error) == 404 and _COMMIT.fullmatch(revision) and (newest := ask(_BRANCH)).commit == revision:
            return newest
        raise


def _probe(model_id: str, patterns: Sequence[str], absence: Exception, revision: str) -> _Listing:
    """From a mirror that lists nothing, what can be asked for by name. With none of it, `absence` is raised."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    commits = {}
    for name in (pattern for pattern in patterns if "*" not in pattern):
        url = hf_hub_url(split_revision(model_id)[0], name, revision=revision)
        try:
            commits[name] = _patiently(model_id, partial(get_hf_file_metadata, url)).commit_hash
        except errors.HfHubHTTPError as error:
            if _status(error) != 404:
                raise
    if not commits:
        raise absence
    return _Listing(revision, str(commits[min(commits)]), list(commits), is_whole=False)


def _patiently(model_id: str, ask: Callable[[], _Answer], is_needed: bool = True) -> _Answer:
    """A model that may be whole does not wait long on a machine that has no network."""
    import httpx2
    from huggingface_hub import errors

    for pause in _PAUSES:
        try:
            return ask()
        except httpx2.TransportError as error:
            if not is_needed:
                raise
            cause, asked = _reason(error), ""
        except errors.HfHubHTTPError as error:
            if _status(error) not in _PASSING_STATUSES:
                raise
            cause, asked = f"status {_status(error)}", error.response.headers.get("retry-after", "")
        seconds = min(max(pause, int(asked) if asked.isdecimal() else 0), _LONGEST_PAUSE)
        log.warning("The hub gave no answer for '%s' (%s); trying again in %d s.", model_id, cause, seconds)
        time.sleep(seconds)
    return ask()


def _list(model_id: str, revision: str) -> _Listing:
    from huggingface_hub import list_repo_files, model_info

    repository = split_revision(model_id)[0]
    info = model_info(repository, revision=revision, timeout=_ANSWER_SECONDS)
    names = [file.rfilename for file in info.siblings or ()] or list_repo_files(repository, revision=revision)
    return _Listing(revision, str(info.sha), names)


def _fetch(model_id: str, listing: _Listing, folder: Path, missing: Callable[[Path], list[str]]) -> Path:
    """File by file, as transformers does: `snapshot_download` asks by commit, which some mirrors do not answer."""
    from huggingface_hub import hf_hub_download

    repository, revision = split_revision(model_id)

    def fetch(name: str) -> Path:
        path = hf_hub_download(repository, name, revision=listing.revision, tqdm_class=download_bar(model_id, name))
        return Path(path).parents[name.count("/")]

    for _ in range(2):  # The branch may move meanwhile.
        with ThreadPoolExecutor(8) as pool:
            *_earlier, folder = folder, *pool.map(fetch, missing(folder))
    if _COMMIT.fullmatch(revision) and folder.name != revision:
        raise FileNotFoundError(f"the hub gives the commit {folder.name} in its place")
    if absent := missing(folder):
        raise FileNotFoundError(f"the hub gives {absent[0]} from another commit than the rest")
    if listing.is_whole:
        with suppress(OSError):  # A cache that others filled may be read-only.
            _names_file(folder).parent.mkdir(exist_ok=True)
            _names_file(folder).write_text(json.dumps(listing.names))
    return folder


def _gaps(snapshot: Path, patterns: Sequence[str]) -> list[str]:
    """With no list and no hub, a file that is not there may or may not exist."""
    known_absent = snapshot.parents[1] / ".no_exist" / snapshot.name
    return [each for each in patterns if not any(snapshot.glob(each)) and not any(known_absent.glob(each))]


def _warn_of_gaps(model_id: str, snapshot: Path, gaps: list[str], cause: Exception) -> None:
    if new := [each for each in gaps if snapshot / each not in _named_gaps]:
        _named_gaps.update(snapshot / each for each in new)
        message = "The cache of '%s' has no %s, and the hub cannot say whether it should (%s); `hf download` fills it."
        log.warning(message, model_id, ", ".join(new), _reason(cause))


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _reason(error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    text = str(error.__cause__ or error) or type(error).__name__
    return text.strip().partition("\n")[0].partition(". ")[0].rstrip(".").removesuffix(": None")


@contextmanager
def _explained(model_id: str, absent: Sequence[str] = ()) -> Iterator[None]:
    from huggingface_hub import errors

    lack = f"The cache of '{model_id}' lacks {', '.join(absent)}. " if absent else ""
    try:
        yield
    except SetupError:
        raise
    except errors.GatedRepoError:
        raise SetupError(f"{lack}'{model_id}' is gated; accept its terms on Hugging Face, and set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        message = f"'{model_id}' is neither a folder nor a model on Hugging Face; check its name, or set HF_TOKEN."
        raise SetupError(lack + message) from None
    except Exception as error:
        if _status(error) == 404 and "@" in model_id:
            repository, revision = split_revision(model_id)
            cause = f"The hub has no revision '{revision}' of '{repository}'"
            raise SetupError(f"{lack}{cause}; check it, and that any mirror serves more than {_BRANCH}.") from None
        subject = f"{lack}The rest" if absent else f"'{model_id}' is not a folder, and"
        raise SetupError(f"{subject} cannot be downloaded: {_reason(error)}.") from None
