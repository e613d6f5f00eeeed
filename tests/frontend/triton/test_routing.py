from collections import Counter
from contextvars import Context
from types import SimpleNamespace

from despina_frontend.middleware.auth import in_batch
from despina_frontend.triton.routing import ReplicaLoad, _load_of, prefix_key, rank_replicas
from despina_wire.catalogue import ServedModel, StageLoad
from despina_wire.embedding import EmbeddingRequest
from despina_wire.requests import ChatRequest, CompletionRequest, Message

KEYS = [b"%d" % number for number in range(600)]


def idle(names):
    return [ReplicaLoad(name, 0) for name in names]


def chat(*texts, **fields):
    roles = ["system", "user", "assistant", "user"]
    return ChatRequest(messages=[Message(role=roles[at], content=text) for at, text in enumerate(texts)], **fields)


def test_a_conversation_keeps_its_key_and_others_have_their_own():
    assert prefix_key(chat("Be brief.", "Hi")) == prefix_key(chat("Be brief.", "Hi", "Hello", "Bye"))
    others = [chat("Be brief.", "Ho"), chat("Be kind.", "Hi"), chat("Be brief.", "Hi", cache_salt="other")]
    assert len({prefix_key(each) for each in [chat("Be brief.", "Hi"), *others]}) == 4
    assert prefix_key(CompletionRequest(prompt=["a" * 300])) == prefix_key(CompletionRequest(prompt=["a" * 300 + "b"]))
    assert prefix_key(EmbeddingRequest(input=["a"])) == b""


def test_conversations_spread_evenly_and_only_those_of_a_lost_replica_move():
    before, after = ([rank_replicas(idle(names), key)[0] for key in KEYS] for names in ("abc", "ba"))
    assert min(Counter(before).values()) > 160
    assert all(old == new for old, new in zip(before, after, strict=True) if old != "c")


def test_a_replica_is_left_only_when_it_is_busy_or_at_fault_and_another_is_not():
    key = next(key for key in KEYS if rank_replicas(idle("ab"), key)[0] == "a")

    def first(requests, other=0, other_is_full=False, **home):
        return rank_replicas([ReplicaLoad("a", requests, **home), ReplicaLoad("b", other, other_is_full)], key)[0]

    assert [first(7), first(8), first(20, 7), first(22, 7)] == list("abab")
    assert [first(1, is_full=True), first(1, 5, True, is_full=True), first(0, 99, has_fault=True)] == list("bab")


def test_a_request_with_no_prefix_goes_to_the_idlest_that_has_its_model_loaded():
    assert rank_replicas([ReplicaLoad("a", 2), ReplicaLoad("b", 1, is_loaded=False), ReplicaLoad("c", 1)], b"") == list(
        "cba"
    )


def test_only_a_batch_sees_the_load_of_a_batch():
    loads = [StageLoad("generate", 43, 32, 0, batch_requests=40)]
    model, calls = ServedModel("m", "chat", ["chat"], ["generate"], 0, loads=loads), Counter({"batch:chat": 40})
    replica, batch = SimpleNamespace(address="a", calls=calls, calls_at_refresh=calls), Context()
    batch.run(in_batch.set, True)
    assert (_load_of(replica, [model]).requests, batch.run(_load_of, replica, [model]).requests) == (3, 43)
