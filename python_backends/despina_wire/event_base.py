"""What the events of every job are made of."""

import msgspec


class BaseEvent(msgspec.Struct, tag_field="event", tag=str.lower, omit_defaults=True):
    pass


class StageReport(msgspec.Struct):
    name: str
    time_ms: float
    units_in: int
    unit_in: str
    units_out: int
    unit_out: str


class RunsOn(msgspec.Struct, omit_defaults=True):
    name: str
    """Of a stage, or of a part of one, as in `hear.encoder`."""
    runner: str
    device: str
    precision: str
    note: str = ""
    """Why it does not run on something better."""
