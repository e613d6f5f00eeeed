"""The remote engine against a scripted upstream, for what vLLM does and a second Despina does not."""

import asyncio
import json
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from despina_backends.llm import upstream as client
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.remote.engine import RemoteEngine
from despina_backends.llm.remote.slots import Slots
from despina_backends.llm.task import Task
from despina_wire.errors import RequestError
from despina_wire.events import Delta, Prompt
from despina_wire.sampling import Constraint, Lora, Sampling
from support.jobs import Call
from support.servers import wait_until


def tokens(*token_ids, finish_reason=None):
    return {"choices": [{"token_ids": token_ids, "finish_reason": finish_reason}]}


class Scripted(BaseHTTPRequestHandler):
    """Each completion takes the server's next script: its events, where `None` stands for silence."""

    def do_GET(self):
        self.server.answers.wait()
        self._send(json.dumps({"data": self.server.cards}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/detokenize":
            self._send(json.dumps({"prompt": self.server.tokenizer.decode(body["tokens"], False)}))
            return
        self.server.bodies.append(body)
        self._send("")
        for event in self.server.scripts.pop(0):
            if event is None:
                self.rfile.read(1)
                return
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def _send(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def connected(small, tokenizer, global_priority=False):
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.cards = [{"id": name, "max_model_len": 64} for name in ("other", "base")]
        server.cards.append({"id": "tuned", "parent": "base"})
        server.tokenizer, server.bodies, server.answers = tokenizer, [], threading.Event()
        server.answers.set()
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url, source = f"http://127.0.0.1:{server.server_port}", str(small.folder)
        options = EngineOptions(checkpoint=source, engine_url=url, engine_model="base", global_priority=global_priority)
        server.engine = RemoteEngine(options)
        try:
            yield server
        finally:
            server.engine.close()
            server.shutdown()


@pytest.fixture(scope="module")
def upstream(small, tokenizer):
    with connected(small, tokenizer) as server:
        yield server


def ask(upstream, *scripts, **fields):
    upstream.scripts, upstream.bodies = list(scripts), []
    return Call(upstream.engine, Task(prompts=[Prompt([5, 6])], sampling=Sampling(**fields)))


def text_of(call):
    assert call.wait() is None
    return "".join(event.text for event in call.events if isinstance(event, Delta))


def test_a_refusal_within_a_stream_is_a_400_that_names_our_field(upstream):
    error = {"error": {"message": "Grammar error.", "code": 400, "param": None}}
    call = ask(upstream, [error], constraint=Constraint(kind="regex", source="a+", param="guided_regex"))
    assert (call.wait().status, call.wait().param, len(call.events)) == (400, "guided_regex", 1)


@pytest.mark.parametrize("end", [[], [tokens(finish_reason="abort")], [{"error": {"message": "Dead.", "code": 500}}]])
def test_a_reply_that_is_cut_short_fails(upstream, end):
    assert ask(upstream, [tokens(100), *end]).wait().status == 503


def test_another_spelling_of_a_bad_word_is_replaced_and_penalties_go_on(upstream, tokenizer):
    c, a, t, r = map(tokenizer.token_to_id, "catr")
    scripts = [tokens(c, a, t), None], [tokens(r, finish_reason="length")], [tokens(2, finish_reason="stop")]
    assert text_of(ask(upstream, *scripts, bad_words=["cat"], frequency_penalty=0.5, seed=1)) == "car"
    _, dictated, resumed = upstream.bodies
    allowed = dictated["allowed_token_ids"]
    assert (dictated["prompt"], dictated["max_tokens"], len(allowed), t in allowed) == ([5, 6, c, a], 1, 1024, False)
    assert (resumed["prompt"], resumed["max_tokens"]) == ([5, 6, c, a, r], 64 - 5)
    assert resumed["logit_bias"] == {str(each): -0.5 for each in (c, a, r)}
    assert len({body["seed"] for body in upstream.bodies}) == 3


def test_an_upstream_that_ignores_the_grammar_cannot_break_it(upstream, tokenizer):
    scripts = [[tokens(tokenizer.token_to_id("x")), None]] * 2
    assert text_of(ask(upstream, *scripts, constraint=Constraint(kind="regex", source="a"))) == "a"
    assert ask(upstream, *scripts, constraint=Constraint(kind="regex", source="[ab]")).wait().status == 503


def test_the_upstreams_adapters_are_served(upstream):
    assert upstream.engine.describe().adapters == ["tuned"]
    text_of(ask(upstream, [tokens(2, finish_reason="stop")], lora=Lora(name="tuned")))
    assert upstream.bodies[0]["model"] == "tuned"
    with pytest.raises(RequestError, match="'lora_scale' cannot"):
        ask(upstream, lora=Lora(name="tuned", scale=0.5))


def test_a_window_on_the_models_own_penalty_is_refused(upstream, monkeypatch):
    model = replace(upstream.engine._model, defaults=Sampling(repetition_penalty=1.1))
    monkeypatch.setattr(upstream.engine, "_model", model)
    with pytest.raises(RequestError, match="'repeat_last_n' cannot"):
        ask(upstream, repeat_last_n=8)
    text_of(ask(upstream, [tokens(2, finish_reason="stop")], repeat_last_n=8, repetition_penalty=1))


def test_a_priority_goes_upstream_only_if_it_is_global(upstream, small, tokenizer):
    with connected(small, tokenizer, global_priority=True) as other:
        for each in (upstream, other):
            text_of(ask(each, [tokens(2, finish_reason="stop")], priority=-(2**40)))
        assert [each.bodies[0].get("priority") for each in (upstream, other)] == [None, 1 - 2**31]


def test_silence_ends_open_streams_and_another_model_is_not_taken_back(upstream, monkeypatch):
    engine, call = upstream.engine, ask(upstream, [tokens(100), None])
    wait_until(lambda: call.events)
    with monkeypatch.context() as patch:
        patch.setattr(client, "_ANSWER_SECONDS", 0.2)
        upstream.answers.clear()
        assert call.wait().status == 503 and "has not answered" in engine.outage()
    upstream.cards, cards = upstream.cards[:1], upstream.cards
    upstream.answers.set()
    wait_until(lambda: "another model" in engine.outage())
    with pytest.raises(RequestError, match="another model"):
        ask(upstream)
    upstream.cards = cards
    wait_until(lambda: not engine.outage())


def test_slots_go_by_owner_and_then_by_priority():
    async def run():
        slots, started, release = Slots(2, is_priority_global=False), [], asyncio.Event()

        async def work(name, priority):
            async with slots.hold(name[0], priority):
                started.append(name)
                await release.wait()

        wanted = [("a1", 0), ("a2", 0), ("a-late", 5), ("a-gone", -9), ("a-urgent", -5), ("b1", 9), ("b2", 9)]
        tasks = {name: asyncio.create_task(work(name, priority)) for name, priority in wanted}
        await asyncio.sleep(0)
        assert (started, slots.num_running, slots.num_waiting) == (["a1", "a2", "b1"], 3, 4)
        tasks.pop("a-gone").cancel()
        release.set()
        await asyncio.gather(*tasks.values())
        assert [name for name in started[3:] if name[0] == "a"] == ["a-urgent", "a-late"]
        assert (slots.num_running, slots.num_waiting) == (0, 0)

    asyncio.run(run())
