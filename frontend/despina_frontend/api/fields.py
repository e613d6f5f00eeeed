"""Read fields.toml, the table that says of every known request field whether it is honoured, a hint or refused."""

import threading
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from despina_wire.errors import RequestError, cannot_honour
from despina_wire.logs import log

TABLE: dict[str, Any] = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Row:
    kind: Literal["honoured", "aliases", "hints", "refused"]
    subject: str = ""
    """The field that an alias sets, or the feature that the server lacks for a refused field."""
    neutral_values: tuple[object, ...] = ()

    def refuses(self, value: object) -> bool:
        """A refused field passes with a value that asks for nothing."""
        if self.kind != "refused":
            return False
        if isinstance(value, dict):
            value = {name: item for name, item in value.items() if item is not None}
        return value not in (None, "", [], {}, *self.neutral_values)


@cache
def section(name: str) -> dict[str, Row]:
    """The fields of one route, or of one object in a request. Its own rows override those that it includes."""
    included = {field: row for each in TABLE[name].get("includes", []) for field, row in section(each).items()}
    return included | own_rows(name)


def own_rows(name: str) -> dict[str, Row]:
    given = TABLE[name]
    rows = {field: Row(kind) for kind in ("honoured", "hints") for field in given.get(kind, "").split()}
    rows |= {alias: Row("aliases", field) for alias, field in given.get("aliases", {}).items()}
    for feature, listed in given.get("refused", {}).items():
        for group in listed if isinstance(listed, list) else [listed]:
            for fields, values in ({group: []} if isinstance(group, str) else group).items():
                rows |= dict.fromkeys(fields.split(), Row("refused", feature, tuple(values)))
    return rows


class UnknownFields:
    """Names in the log, once each, the fields that no row knows. Clients choose them, so there are bounds."""

    MAX_NAMES = 1024
    MAX_AT_ONCE = 16
    MAX_LENGTH = 64

    def __init__(self) -> None:
        self._named: set[tuple[str, str]] = set()
        self._lock = threading.Lock()  # Large bodies are parsed in threads.

    def report(self, table: str, names: Iterable[str]) -> None:
        """`names` are those of one object that its section lacks."""
        with self._lock:
            if (room := self.MAX_NAMES - len(self._named)) <= 0:
                return
            unseen = (cut for name in names if (table, cut := name[: self.MAX_LENGTH]) not in self._named)
            new = dict.fromkeys(islice(unseen, min(room, self.MAX_AT_ONCE)))
            self._named.update((table, name) for name in new)
        if new:
            last = " No more will be named." if len(new) == room else ""
            log.warning(
                "Unknown fields are ignored (%s): %s.%s", TABLE[table]["about"], ", ".join(map(ascii, new)), last
            )


unknown_fields = UnknownFields()


def lacking(feature: str) -> str:
    return f"this server does not support {feature}"


def unsupported(param: str, feature: str) -> RequestError:
    return cannot_honour(param, lacking(feature))
