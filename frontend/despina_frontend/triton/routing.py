"""Choose the replicas for a request, by prefix-cache affinity and load. Frontends agree without sharing any state."""

import hashlib
import random
from dataclasses import dataclass

import msgspec

from despina_frontend.middleware.auth import in_batch
from despina_frontend.triton.replicas import Replica, Target, not_ready, removed
from despina_wire.catalogue import ServedModel
from despina_wire.errors import RequestError
from despina_wire.owners import BATCH_PREFIX
from despina_wire.requests import ChatRequest, CompletionRequest

_KEY_LENGTH = 256
"""How much of a completion's prompt is its routing key, in characters or tokens."""
_TOLERATED_LEAD = 8
"""A replica is also busy with this many requests more than twice the idlest one's."""


@dataclass(frozen=True)
class ReplicaLoad:
    """The load of one replica on the models that a request needs."""

    address: str
    requests: int
    is_full: bool = False
    is_loaded: bool = True
    has_fault: bool = False


def route(replicas: list[Replica], models: list[ServedModel], request: msgspec.Struct) -> list[Target]:
    """The replicas that can take the request, the best first."""
    holders = holders_of(replicas, models)
    if not holders and all(holders_of(replicas, [model]) for model in models):
        names = " and ".join(f"'{model.id}'" for model in models)
        raise RequestError(f"This request passes through {names}, and no one Triton serves them all.", "model")
    if not holders and replicas and all(replica.is_serving for replica in replicas):
        raise removed(next(model for model in models if not holders_of(replicas, [model])))
    serving = {replica.address: (replica, own) for replica, own in holders if replica.is_serving}
    if not serving:
        raise not_ready([replica for replica, _ in holders])
    # The 503 of a replica that lacks a model would hide another's 429.
    serving = {at: each for at, each in serving.items() if not any(own.is_missed for own in each[1])} or serving
    if len(serving) == 1:
        return list(serving.values())
    ranked = rank_replicas([_load_of(*each) for each in serving.values()], prefix_key(request))
    return [serving[address] for address in ranked]


def holders_of(replicas: list[Replica], models: list[ServedModel]) -> list[Target]:
    """The replicas that have all of these models."""
    found = [(replica, [own for model in models if (own := replica.record_of(model))]) for replica in replicas]
    return [(replica, own) for replica, own in found if len(own) == len(models)]


def _load_of(replica: Replica, models: list[ServedModel]) -> ReplicaLoad:
    """What the replica last reported, plus what this frontend has sent it since. Only a batch sees a batch's load."""
    counts, is_full = [], False
    for model in models:
        own, at_refresh = replica.calls[model.ensemble], replica.calls_at_refresh[model.ensemble]
        reported = sum(load.requests - load.batch_requests for load in model.loads)
        batched = replica.calls[BATCH_PREFIX + model.ensemble] if in_batch.get() else 0
        counts.append(own + max(0, reported - at_refresh) + batched)
        max_sequences = model.description.max_sequences if model.description else 0
        last = model.stages(is_spoken=False)[-1]
        has_queue = any(load.waiting for load in model.loads if load.stage == last)
        is_full |= bool(max_sequences) and (has_queue or counts[-1] >= max_sequences)
    is_loaded, has_fault = all(model.state == "loaded" for model in models), any(model.failure for model in models)
    return ReplicaLoad(replica.address, max(counts), is_full, is_loaded, has_fault)


def prefix_key(request: msgspec.Struct) -> bytes:
    """The same for every turn of a conversation. Empty if no cache would help the request."""
    if isinstance(request, CompletionRequest):
        return msgspec.json.encode([request.cache_salt, request.prompt[0][:_KEY_LENGTH]])
    if not isinstance(request, ChatRequest):
        return b""
    opening: list[object] = [request.cache_salt]
    for message in request.messages:
        opening += [message.content, *(len(each.file.data) for each in message.attachments)]
        if message.role == "user":
            break
    return hashlib.sha256(msgspec.json.encode(opening)).digest()


def rank_replicas(loads: list[ReplicaLoad], key: bytes) -> list[str]:
    """Addresses, the best first. With rendezvous hashing, a replica that comes or goes moves only its own share."""
    least = min((each.requests for each in loads if not each.has_fault), default=0)

    def rank(each: ReplicaLoad) -> tuple[bool, bool, int, bool, bytes]:
        is_busy = each.is_full or each.requests >= 2 * least + _TOLERATED_LEAD
        if key:
            weight = hashlib.sha256(each.address.encode() + key).digest()
            return each.has_fault, is_busy, each.requests * is_busy, False, weight
        return each.has_fault, is_busy, each.requests, not each.is_loaded, random.randbytes(4)

    return [each.address for each in sorted(loads, key=rank)]
