"""Two real Tritons and two frontends, with PostgreSQL."""

import asyncio
import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import openai
import pytest

from despina_frontend.triton import replicas as replicas_module
from support.diffusion import generate
from support.servers import DESPINA, free_port, launch, serving, user, wait_until

pytestmark = pytest.mark.slow

LONG = {"max_tokens": 400, "ignore_eos": True}


class Cluster:
    def __init__(self, stack, models, store):
        self._stack, self._models, self._store = stack, models, store
        self.addresses = [f"127.0.0.1:{free_port()}" for _ in models]
        self.tritons = [self.triton(index) for index in range(len(models))]
        self.frontends = [self.frontend() for _ in range(2)]

    def triton(self, index):
        flags = ["--triton-port", self.addresses[index].partition(":")[2], "--max-sequences", 4, "--threads", 1]
        flags += ["--drain-seconds", 300]  # Time for a long stream to finish on a busy machine.
        command = [DESPINA, "serve", "--triton-only", *self._models[index], *flags, "--precision", "fp32"]
        return self._stack.enter_context(launch(*command))

    def frontend(self):
        flags = [word for address in self.addresses for word in ("--triton-address", address)]
        return self._stack.enter_context(serving("--frontend-only", "--store", self._store, *flags))

    def restart(self, index):
        self.tritons[index] = self.triton(index)
        for frontend in self.frontends:
            wait_until(lambda: frontend.metric("despina_replica_up") == 2)  # noqa: B023

    def working(self):
        """Waits until just one has work, and says which."""
        meter = self.frontends[1].metric
        (index,) = wait_until(
            lambda: [at for at, name in enumerate(self.addresses) if meter("despina_slots_in_use", replica=name)]
        )
        return index


@pytest.fixture(scope="module")
def whole_cluster(long, sine_voice, tiny_pipeline, postgres):
    with ExitStack() as stack:
        yield (running := Cluster(stack, [[long, sine_voice], [long, tiny_pipeline("lcm")]], postgres.new_database()))
        assert not any("Traceback" in each.log for each in (*running.tritons, *running.frontends))


@pytest.fixture
def cluster(whole_cluster):
    wait_until(lambda: whole_cluster.frontends[1].metric("despina_stage_requests") == 0)
    return whole_cluster


def cached(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_every_frontend_sends_a_conversation_to_its_prefix_and_conversations_use_both_tritons(cluster):
    first, second = cluster.frontends
    for number in range(24):
        opening = user(f"{number} " + "Tell me of the sea. " * 10)
        reply = first.chat(messages=opening).json()
        later = second.chat(messages=[*opening, reply["choices"][0]["message"], *user("And then?")])
        assert cached(later) >= reply["usage"]["prompt_tokens"] - 1
    for address in cluster.addresses:
        assert first.metric("nv_inference_count_total", replica=address, model="generate") > 2


def test_a_conversation_leaves_a_replica_whose_slots_are_full(cluster):
    first, second = cluster.frontends
    hog = {"messages": user("Hi"), "n": 128, "stream": True, "ignore_eos": True}
    with first.http.stream("POST", "/v1/chat/completions", json=hog):
        wait_until(lambda: second.metric("despina_queue_length") > 100)
        assert second.chat("Hi").json()["timings"]["queue_wait_ms"] >= 0
        assert second.metric("despina_queue_length") > 100


def test_each_group_serves_its_own_models_and_files_and_jobs_work_from_any_frontend(cluster):
    first, second = cluster.frontends
    assert [model.id for model in first.client.models.list()] == ["long", "hum", "lcm"]
    for number in range(6):
        assert first.chat(f"{number}", modalities=["text", "audio"], audio={"voice": "alloy"}).status_code == 200
    url = generate(first, response_format="url").json()["data"][0]["url"]
    assert second.http.get(url.removeprefix(first.url)).content.startswith(b"\x89PNG")
    job = first.client.responses.create(input="Hi", background=True, max_output_tokens=20)
    assert wait_until(lambda: second.client.responses.retrieve(job.id).usage).output_tokens == 20


def test_a_whole_reply_is_made_again_elsewhere_and_a_stream_that_has_begun_gets_an_error(cluster):
    first = cluster.frontends[0]
    with ThreadPoolExecutor(1) as threads:
        asked = {"messages": user("Hi"), "stream": True, "n": 2, "extra_body": {"ignore_eos": True}}
        stream = first.client.chat.completions.create(model="long", **asked)
        next(stream)
        stage = cluster.tritons[index := cluster.working()].stages()["generate"]
        stage.suspend()
        whole = threads.submit(first.client.chat.completions.create, model="long", messages=user("Hi"), extra_body=LONG)
        wait_until(lambda: first.metric("despina_open_calls") == 2)
        stage.kill()
        with pytest.raises(openai.APIError, match=r"died|connection to Triton"):
            list(stream)
        assert whole.result().usage.completion_tokens == 400
        # A stage that is killed while it sends takes Triton along, and with it a model that no other replica has.
        assert first.status() == 200 or wait_until(lambda: first.metric("despina_triton_restarts_total"), 60)
    assert first.metric("despina_retries_total") == 1
    wait_until(lambda: first.metric("despina_model_loaded", model="long", replica=cluster.addresses[index]))
    wait_until(lambda: first.status() == 200)


def test_a_triton_that_drains_finishes_its_work_and_gets_no_more(cluster):
    first = cluster.frontends[0]
    asked = {"messages": user("Hi"), "stream": True, "max_tokens": 4000, "extra_body": {"ignore_eos": True}}
    stream = first.client.chat.completions.create(model="long", **asked)
    (leaving := cluster.tritons[index := cluster.working()]).process.terminate()
    assert [first.chat(f"{number}").status_code for number in range(20)] == [200] * 20
    assert list(stream)[-1].choices[0].finish_reason == "length" and leaving.process.wait(60) == 0
    assert first.status("/health/ready?any") == 200 and first.status() == 503
    assert (
        generate(first) if index else first.http.post("/v1/audio/speech", json={"input": "Hi", "voice": "alloy"})
    ).status_code == 503
    cluster.restart(index)


def test_one_of_each_is_killed_under_load_and_no_request_to_the_other_frontend_fails(cluster):
    survivor, doomed = cluster.frontends
    expected, results, done = survivor.chat("0", **LONG).json()["choices"], [], threading.Event()

    def keep_asking(number):
        for frontend in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle([survivor, doomed])):
            try:
                results.append((number, frontend.chat(f"{number}", **LONG)))
            except httpx.TransportError:
                assert frontend is doomed

    with ThreadPoolExecutor(6) as threads:
        clients = [threads.submit(keep_asking, number) for number in range(6)]
        try:
            wait_until(lambda: len(results) > 6)
            busiest = max(cluster.addresses, key=lambda name: survivor.metric("despina_slots_in_use", replica=name))
            cluster.tritons[cluster.addresses.index(busiest)].stop(signal.SIGKILL)
            doomed.stop(signal.SIGKILL)
            count = len(results)
            wait_until(lambda: len(results) > count + 12)
        finally:
            done.set()
    assert [client.result() for client in clients] == [None] * 6
    assert {reply.status_code for _, reply in results} == {200}
    assert all(reply.json()["choices"] == expected for number, reply in results if number == 0)
    cluster.frontends[1] = survivor
    cluster.restart(cluster.addresses.index(busiest))


def test_a_headless_service_is_followed_as_its_addresses_change(cluster, monkeypatch):
    monkeypatch.setattr(replicas_module, "_RESOLVE_SECONDS", 0.05)
    answer, resolve = [], replicas_module.resolve

    async def resolver(_):
        if not answer:
            raise OSError("The name server is away.")
        return answer

    async def follow():
        replicas, seen = replicas_module.ReplicaPool(["service:1"]), []
        for addresses in (cluster.addresses[:1], cluster.addresses, cluster.addresses[1:]):
            answer[:] = addresses
            async with asyncio.timeout(60):
                while [each.address for each in replicas.replicas if each.is_serving] != addresses:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
        answer.clear()
        await asyncio.sleep(0.2)
        seen = [each.address for each in replicas.replicas]
        await replicas.close()
        return seen, await resolve("localhost:1"), await resolve("[::1]:1")

    monkeypatch.setattr(replicas_module, "resolve", resolver)
    assert asyncio.run(follow()) == (cluster.addresses[1:], ["127.0.0.1:1"], ["[::1]:1"])
