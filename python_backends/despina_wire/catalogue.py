"""What frontends and the supervisor tell each other, through the `control` model."""

import os
from typing import Annotated, Literal

import msgspec

from despina_wire.events import Described, Failed

LEASE_SECONDS = 30.0
"""A lease that is not renewed for this long lapses, so a frontend that was killed holds nothing."""
POLL_SECONDS = 1.0
"""How often a frontend asks for the catalogue."""
NOTICE_SECONDS = 2.5 * POLL_SECONDS
"""By then every frontend has heard of a change."""
METRICS_QUERY = b'{"metrics":true}'
"""In place of a lease, it asks for the catalogue with its `metrics`."""
LOAD_SOCKET_VARIABLE = "DESPINA_LOAD_SOCKET"
"""Tells stages where to send their `StageLoad`."""


class StageLoad(msgspec.Struct):
    stage: str
    requests: int
    running: int
    waiting: int
    """These two count sequences in a stage that has slots, and requests elsewhere."""
    outage: str = ""
    """Why it refuses work for now, although it is loaded."""
    batch_requests: int = 0
    """Those of `requests` that make way for live ones."""


class ServedModel(msgspec.Struct):
    id: str
    ensemble: str
    jobs: list[str]
    cancel_at: list[str]
    """The stages that must be told when a client leaves."""
    created: int
    loads_at_start: bool = True
    state: Literal["unloaded", "loading", "loaded", "restarting", "failed"] = "unloaded"
    failure: str = ""
    """Why its last load failed, or why it is restarting."""
    description: Described | None = None
    """Present once the model has been loaded."""
    parent: str | None = None
    """Set if this is a LoRA adapter: the model that it changes."""
    alias: str = ""
    """Set by a frontend: the operator's other name for it, by which a request asked for it."""
    first_id: str = ""
    """That of its Triton's first model at the start, which `--served-model-name` means whatever comes and goes."""
    former_ids: list[str] = []
    """Those of the models whose place it has taken. They stand for it."""
    deaths: int = 0
    """When this grows, the requests that it had will never end."""
    loads: list[StageLoad] = []
    text_ensemble: str = ""
    """Of a model that speaks by itself: its ensemble without the stages that do so. The two load together."""
    voice_stages: list[str] = []
    """Those stages."""

    @property
    def name(self) -> str:
        """What a reply calls it."""
        return self.alias or self.id

    def stages(self, *, is_spoken: bool) -> list[str]:
        return [stage for stage in self.cancel_at if is_spoken or stage not in self.voice_stages]

    @property
    def outage(self) -> str:
        return next((load.outage for load in self.loads if load.outage), "")

    @property
    def fault(self) -> str:
        """As a sentence."""
        if self.outage:
            return f"The model '{self.id}' is down. {self.outage}"
        verb = "is restarting" if self.state == "restarting" else "cannot load"
        return f"The model '{self.id}' {verb}: {self.failure.rstrip('.')}." if self.failure else ""

    @property
    def is_missed(self) -> bool:
        """Whether it should serve now, and does not. A failure stands while the model is tried again."""
        return bool(self.outage) or (bool(self.failure) and (self.loads_at_start or self.state == "restarting"))


class Lease(msgspec.Struct):
    """Loads models, joins them into one ensemble, and keeps them loaded. Sending it again renews it."""

    id: str
    ensembles: Annotated[list[str], msgspec.Meta(max_length=3)] = []
    """In the order that a request passes them. With none, the lease ends."""


class Catalogue(msgspec.Struct):
    models: list[ServedModel]
    has_started: bool = False
    """The models that load at the start have done so."""
    may_unload: bool = False
    granted: str = ""
    """The ensemble for the lease that was sent. Empty while its models load."""
    refused: Failed | None = None
    is_draining: bool = False
    """It finishes what it has, and wants no more."""
    metrics: str = ""
    """In Prometheus's text form, if they were asked for."""
    retiring: list[ServedModel] = []
    """Replaced or removed, they finish the requests that they have."""
    changed: str = ""
    """The id that the `Change` which was sent has changed. Empty until it is done."""


def why_not_ready(catalogue: Catalogue) -> str:
    if catalogue.is_draining:
        return "The server is shutting down."
    if not catalogue.has_started:
        return "The server is loading its models."
    return next((model.fault for model in catalogue.models if model.is_missed), "")


def dismissal_address(process_id: int) -> str:
    """A datagram to it makes that stage exit between two responses.

    Killed in the middle of one, it may hold a lock that it shares with Triton, which then aborts.
    """
    return f"\0{os.environ.get(LOAD_SOCKET_VARIABLE, '')}-{process_id}"
