"""Decide which models leave a GPU so that another can load, and how large its KV cache is. This is only arithmetic.

A KV cache on a GPU is allocated once. To shrink it, its model leaves and loads again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from despina_backends.core.kind import KVPool


class Use(IntEnum):
    """A model's claim to stay, the strongest first."""

    JOINED = 0
    """One request passes both it and the newcomer."""
    BUSY = 1
    RECENT = 2
    STALE = 3


@dataclass(frozen=True)
class Tenant:
    """One model on one GPU."""

    name: str
    fixed_bytes: int
    """Its weights, and what its stages need to work."""
    pool: KVPool = field(default_factory=KVPool)
    use: Use = Use.BUSY
    pool_bytes: int | None = None
    """What its KV cache has. With `None`, it is not loaded."""

    @property
    def least_bytes(self) -> int:
        return self.fixed_bytes + self.pool.least_bytes

    def bytes_beside(self, use: Use) -> int:
        """How far it shrinks, so that a model in such use can stay."""
        pool, held = self.pool, self.pool_bytes
        if use is Use.STALE:
            return self.fixed_bytes + (pool.wanted_bytes if held is None else held)
        floor = max(pool.least_bytes, pool.wanted_bytes // 2 if use is Use.RECENT else 0)
        return self.fixed_bytes + min(floor, held or floor)


@dataclass
class Plan:
    leaving: list[str] = field(default_factory=list)
    shrinking: list[str] = field(default_factory=list)
    """These leave too, and come back at once with a smaller KV cache."""
    pool_bytes: int = 0
    """For the newcomer's KV cache."""


def plan_load(capacity: int, newcomer: Tenant, others: Sequence[Tenant], headroom: int = 0) -> Plan:
    """`others` are loaded or about to be, the most recently used first.

    The KV cache leaves `headroom` free, as far as it can and still have its wanted size.
    """
    plan, staying = Plan(), list[Tenant]()
    for other in sorted(others, key=lambda each: each.use):
        if sum(each.bytes_beside(other.use) for each in (newcomer, *staying, other)) <= capacity:
            staying.append(other)
        elif other.pool_bytes is not None:
            plan.leaving.append(other.name)

    room = capacity - sum(each.fixed_bytes for each in (newcomer, *staying))
    shares = _shares(room, [newcomer, *staying])
    sizes = {each.name: shares[each.name] if each.pool_bytes is None else each.pool_bytes for each in staying}
    # A restart stalls a model's requests, so the newcomer makes do with half of its share.
    enough = max(newcomer.pool.least_bytes, shares[newcomer.name] // 2)
    for name in sorted(sizes, key=lambda name: shares[name] - sizes[name]):
        if room - sum(sizes.values()) < enough and sizes[name] > shares[name]:
            plan.shrinking.append(name)
            sizes[name] = shares[name]

    pool, free = newcomer.pool, room - sum(sizes.values())
    plan.pool_bytes = max(pool.least_bytes, min(free, pool.most_bytes, max(pool.wanted_bytes, free - headroom)))
    return plan


def _shares(room: int, tenants: list[Tenant]) -> dict[str, int]:
    """Each KV cache gets its least, and of the rest in proportion to what it wants."""
    rest = max(0, room - sum(each.pool.least_bytes for each in tenants))
    wanted = sum(each.pool.wanted_bytes for each in tenants) or 1
    return {
        each.name: min(each.pool.most_bytes, each.pool.least_bytes + rest * each.pool.wanted_bytes // wanted)
        for each in tenants
    }
