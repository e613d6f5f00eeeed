"""Engines give a batch's work only what live requests leave."""

import asyncio
import threading
from contextlib import AsyncExitStack, closing

import pytest

from despina_backends.core.fairness import FairExecutor, FairLimit
from despina_backends.embedding.engine import EmbeddingEngine
from despina_backends.embedding.kind import EmbedOptions
from despina_backends.llm.remote.slots import Slots
from despina_wire.embedding import Embedded, EmbeddingRequest
from despina_wire.errors import RequestError
from support.engines import Run, running_engine
from support.jobs import Call

BATCH = "batch:me"


def test_batches_and_live_requests_do_not_count_against_each_other():
    limit = FairLimit(2)
    for owner in (BATCH, BATCH, "me", "me"):
        limit.acquire(owner)
    for owner in (BATCH, "me"):
        with pytest.raises(RequestError, match="busy with 2"):
            limit.acquire(owner)


def test_a_pool_takes_live_work_first():
    pool, gate, order = FairExecutor(1, "test"), threading.Event(), []
    pool.submit("me", gate.wait)
    for owner in (BATCH, "me", "me"):
        pool.submit(owner, lambda owner=owner: order.append(owner))
    gate.set()
    pool.shutdown()
    assert order == ["me", "me", BATCH]


def test_a_live_stream_waits_for_no_slot_that_a_batch_has_on_a_remote_engine():
    async def run():
        slots = Slots(2, False)
        async with AsyncExitStack() as stack, asyncio.timeout(10):
            async with slots.hold(BATCH, 0), slots.hold(BATCH, 0):
                for _ in range(2):
                    await stack.enter_async_context(slots.hold("me", 0))
            late = asyncio.create_task(slots.hold(BATCH, 0).__aenter__())
            await asyncio.sleep(0.01)
            assert (slots.num_running, slots.num_waiting, late.done()) == (2, 0, False)
            await stack.aclose()
            await late

    asyncio.run(run())


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text"])
def test_a_live_request_breaks_off_a_batchs_pass_and_changes_none_of_its_tokens(tiny, kind, monkeypatch):
    prompts, fields = (
        [list(range(start, start + 90)) for start in (10, 200, 400)],
        {"max_tokens": 12, "ignore_eos": True},
    )
    with running_engine(tiny(kind), precision="fp32", max_sequences=2, step_tokens=32, draft_tokens=0) as engine:
        expected = [Run(engine, prompt, **fields).token_ids() for prompt in prompts]
        run_pass, outcomes, live = engine._runner.run_until_interrupted, [], []

        def meet_a_live_request(chunks, spares_core):
            if len(outcomes) % 5 == 2:
                engine._runner.run([type(chunk)(**scrambled(chunk)) for chunk in chunks])
                live.append(Run(engine, prompts[0], **fields))
            outcomes.append(logits := run_pass(chunks, spares_core))
            return logits

        monkeypatch.setattr(engine._runner, "run_until_interrupted", meet_a_live_request)
        batch = [Run(engine, prompt, owner=BATCH, **fields) for prompt in prompts]
        assert [run.token_ids() for run in batch] == expected
        assert [run.token_ids() for run in live] == [expected[0]] * len(live)
    assert sum(logits is None for logits in outcomes) == len(live) > 3


def scrambled(chunk):
    """A pass that is broken off has written some layers' keys. Wrong ones show that none of them is read."""
    fields = {name: getattr(chunk, name) for name in chunk.__dataclass_fields__}
    return fields | {"token_ids": [5] * len(chunk.token_ids)}


def test_a_live_request_breaks_off_an_embedders_pass_and_changes_none_of_its_vectors(tiny_embedder, monkeypatch):
    def vectors(call):
        assert call.wait() is None
        return {event.index: event.vector for event in call.events if isinstance(event, Embedded)}

    def meet_a_live_request(sequences):
        if len(outcomes) == 1:
            live.append(Call(engine, EmbeddingRequest(input="Hi")))
        outcomes.append(rows := run_pass(sequences))
        return rows

    texts, outcomes, live = ["a cat " * count for count in range(1, 9)], [], []
    with closing(EmbeddingEngine(EmbedOptions(checkpoint=str(tiny_embedder("bert")[0]), batch_tokens=32))) as engine:
        expected, run_pass = vectors(Call(engine, EmbeddingRequest(input=texts))), engine._run_until_interrupted
        monkeypatch.setattr(engine, "_run_until_interrupted", meet_a_live_request)
        assert vectors(Call(engine, EmbeddingRequest(input=texts, owner=BATCH))) == expected
        assert len(vectors(live[0])) == 1 and [rows is None for rows in outcomes[:3]] == [False, True, False]
