"""The base classes and field types that all requests and events share."""

import time
from typing import Annotated

import msgspec
from msgspec import Meta

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Owner = Annotated[str, Meta(max_length=256)]
"""Each owner gets a fair share of the model. The frontend gives a hash of the API key."""


class Record(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """Refuses a field that it does not know, so a caller who skips the frontend loses none silently."""


class BaseEvent(msgspec.Struct, tag_field="event", omit_defaults=True):
    """An event states its own `tag`, which is its name in JSON and must never change."""


class StageReport(msgspec.Struct):
    name: str
    time_ms: float
    units_in: int
    unit_in: str
    units_out: int
    unit_out: str
    ended_ns: int = msgspec.field(default_factory=time.time_ns)
    """Since 1970, by the clock of the stage's machine."""


class RunsOn(msgspec.Struct, omit_defaults=True):
    name: str
    """Of a stage, or of a part of one, as in `hear.encoder`."""
    runner: str
    device: str
    precision: str
    note: str = ""
    """Why it does not run on something better."""


class Failed(BaseEvent, tag="failed"):
    status: int
    """As in HTTP."""
    message: str
    param: str | None = None
    code: str | None = None
