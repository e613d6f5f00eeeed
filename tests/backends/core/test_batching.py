"""The batching engine, on a scripted model whose output is a sequence's first token."""

import threading

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina_backends.core.batching import BatchingEngine, BatchInputs, plan_batch
from despina_wire.embedding import Embedded
from despina_wire.errors import RequestError
from despina_wire.events import Described, Tokenized
from support.jobs import Call

POISON = 666


class Request(msgspec.Struct):
    job: str = "embedding"
    names: list[int] = []
    length: int = 10
    owner: str = ""


class ScriptedEngine(BatchingEngine):
    """Its first batch waits for `gate`, so that requests can pile up behind it."""

    stage_name, output_unit = "scripted", "numbers"

    def __init__(self):
        self.batches, self.gate, self._entered = [], threading.Event(), threading.Event()
        super().__init__(self._forward, batch_tokens=40, max_queued=0)
        self.start([0])
        assert self._entered.wait(60)

    def describe(self):
        return Described(0, "scripted", "fp32")

    def prepare(self, request):
        parsed = request.decode(Request)
        if parsed.job == "tokenize":
            return Tokenized()
        sequences = [np.full(parsed.length, name, np.int32) for name in parsed.names]
        return BatchInputs(sequences, lambda index, row: Embedded(index, row.tobytes()))

    def start(self, names, **fields):
        """Returns once the request has reached the loop: a later one has then passed the same worker thread."""
        call = Call(self, Request(names=list(names), **fields))
        assert Call(self, Request("tokenize", owner=call.job.owner)).wait() is None
        return call

    def finish(self, call):
        self.gate.set()
        call.wait()
        found = sorted((event.index, event.vector) for event in call.events if isinstance(event, Embedded))
        return [np.frombuffer(row, np.float32)[0] for _, row in found]

    def _forward(self, sequences):
        self._entered.set()
        assert self.gate.wait(60)
        self.batches.append([int(each[0]) for each in sequences])
        return np.array([[np.nan if each[0] == POISON else each[0]] for each in sequences], np.float32)


@pytest.fixture
def engine():
    engine = ScriptedEngine()
    yield engine
    engine.gate.set()
    engine.close()


def test_requests_share_a_batch_and_each_gets_its_own_outputs(engine):
    calls = [engine.start(names) for names in ([1], [2, 3], [4])]
    assert [engine.finish(call) for call in calls] == [[1], [2, 3], [4]]
    assert [sorted(batch) for batch in engine.batches[1:]] == [[1, 2, 3, 4]]


def test_a_query_does_not_wait_for_a_bulk_request(engine):
    bulk = engine.start(range(100, 200))
    engine.start([1], length=30)
    assert (engine.finish(bulk), bulk.events[-1].usage.prompt_tokens) == (list(range(100, 200)), 1000)
    assert engine.batches[2] == [1]


def test_a_cancelled_request_runs_no_further(engine):
    bulk, query = engine.start(range(100, 200)), engine.start([1])
    bulk.job.cancel()
    assert engine.finish(query) == [1] and engine.batches == [[0], [1]]
    assert bulk.wait().code == "cancelled"


def test_a_request_that_has_failed_holds_up_no_other(engine):
    poisoned, other = engine.start([POISON] * 9), engine.start([1])
    assert engine.finish(other) == [1]
    assert poisoned.wait().status == 422


def test_a_row_that_is_not_finite_fails_no_other_request_of_its_batch(engine):
    poisoned, other = engine.start([2, POISON]), engine.start([1])
    assert engine.finish(other) == [1] and sorted(engine.batches[1]) == [1, 2, POISON]
    assert poisoned.wait().status == 422 and "input 1 " in poisoned.wait().message


def test_a_request_with_no_sequences_is_done_at_once(engine):
    call = engine.start([])
    assert (engine.finish(call), call.wait()) == ([], None)


def test_an_owner_that_fills_the_queue_neither_refuses_nor_delays_another(engine):
    for _ in range(31):
        engine.start(range(100, 104))
    with pytest.raises(RequestError) as refused:
        engine.start([1])
    assert refused.value.event.status == 429
    assert engine.finish(engine.start([1], length=30, owner="other")) == [1]
    assert [1] in engine.batches[:3]


@given(st.lists(st.lists(st.integers(1, 300), min_size=1, max_size=9).map(sorted), min_size=1, max_size=6))
def test_a_batch_serves_its_leader_within_the_budget_and_is_mostly_not_padding(queues):
    counts = plan_batch(queues, 256)
    taken = [length for lengths, count in zip(queues, counts, strict=True) for length in lengths[::-1][:count]]
    size = len(taken) * max(taken)
    assert counts[0] and (size <= 256 or len(taken) == 1)
    assert sum(taken) >= 0.85 * size - 16
