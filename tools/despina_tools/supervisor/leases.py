"""Which models requests use or wait for, and when each was last used."""

import math
from dataclasses import dataclass

from despina_wire.catalogue import LEASE_SECONDS, Lease


@dataclass
class OpenLease:
    ensembles: list[str]
    lapses_at: float
    is_granted: bool = False
    """Until then its request waits, and has not reached a stage."""


class Leases:
    def __init__(self) -> None:
        self._open: dict[str, OpenLease] = {}
        self._last_used: dict[str, float] = {}

    def record(self, lease: Lease, now: float) -> OpenLease:
        record = self._open.setdefault(lease.id, OpenLease([], now))
        self._last_used |= dict.fromkeys([*record.ensembles, *lease.ensembles], now)
        record.ensembles, record.lapses_at = lease.ensembles, now + LEASE_SECONDS
        if not lease.ensembles:
            del self._open[lease.id]
        return record

    def last_used(self, ensemble: str) -> float:
        return self._last_used.get(ensemble, -math.inf)

    def on(self, ensemble: str, now: float) -> list[OpenLease]:
        """The oldest first."""
        self._open = {key: lease for key, lease in self._open.items() if lease.lapses_at > now}
        return [lease for lease in self._open.values() if ensemble in lease.ensembles]

    def idle(self, ensembles: list[str], now: float) -> list[str]:
        """Those that no lease holds, the least recently used first."""
        return sorted((name for name in ensembles if not self.on(name, now)), key=self.last_used)
