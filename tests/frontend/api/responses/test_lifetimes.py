"""Frontends that share a store, before a Triton with room for one reply: any work that goes on makes a 429."""

import json
import os
import signal
import time
from contextlib import ExitStack

import openai
import pytest
import sqlalchemy as sa

from support.checkpoints import SMALL
from support.servers import DESPINA, launch, serving, wait_until
from support.stores import Proxy, connected, on_disk, write_lock

ENDLESS = {"input": "Hi", "extra_body": {"ignore_eos": True}}
SHORT = {"input": "Hi", "max_output_tokens": 3}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def frontend():
    """Starts one more frontend."""
    flags = ["--precision", "fp32", "--max-sequences", 1, "--max-queued", 0]
    with launch(DESPINA, "serve", SMALL, "--triton-only", *flags) as triton:
        port = triton.triton.partition(":")[2]
        yield lambda *arguments, **options: serving("--frontend-only", "--triton-port", port, *arguments, **options)


@pytest.fixture(scope="module")
def url(new_store):
    return new_store()


@pytest.fixture(scope="module")
def pair(frontend, url):
    with ExitStack() as stack:
        both = [stack.enter_context(frontend("--store", url, wait=False)) for _ in range(2)]
        for one in both:
            one.wait_until_ready()
        yield both
        assert not any("Traceback" in one.log for one in both)


def assert_the_work_stops(server):
    wait_until(lambda: server.chat(max_tokens=1).status_code == 200, 30)


def test_a_response_is_seen_by_every_frontend_and_only_with_its_key(pair):
    mine, theirs = pair[1].client.responses, pair[1].client.with_options(api_key="another").responses
    made = pair[0].client.responses.create(**SHORT | {"input": "NUL \0 and 😀"}, metadata={"a": "\0"})
    reference = [{"type": "item_reference", "id": made.output[0].id}]
    for attempt in (theirs.retrieve, theirs.delete, theirs.cancel, theirs.input_items.list):
        with pytest.raises(openai.NotFoundError):
            attempt(made.id)
    for fields in ({"input": reference}, {"previous_response_id": made.id}):
        with pytest.raises(openai.NotFoundError):
            theirs.create(**SHORT | fields)
        mine.create(**SHORT | fields)
    assert mine.retrieve(made.id) == made
    assert mine.input_items.list(made.id).data[0].content[0].text == "NUL \0 and 😀"


@pytest.mark.parametrize("name", ["resp_unknown", "%00", "%F0%9F%98%80"])
def test_an_unknown_id_is_a_404(pair, name):
    for method, tail in [("GET", ""), ("DELETE", ""), ("POST", "/cancel"), ("GET", "/input_items")]:
        reply = pair[0].http.request(method, f"/v1/responses/{name}{tail}")
        assert (reply.status_code, reply.json()["error"]["code"]) == (404, "response_not_found")


@pytest.mark.parametrize("through", [0, 1])
def test_cancel_stops_the_work_from_any_frontend(pair, through):
    made, responses = pair[0].client.responses.create(**ENDLESS, background=True), pair[through].client.responses
    assert responses.retrieve(made.id).status == "in_progress" and pair[0].chat().status_code == 429
    with pytest.raises(openai.BadRequestError, match="in progress"):
        responses.create(**SHORT, previous_response_id=made.id)
    follower = responses.retrieve(made.id, stream=True)
    assert [responses.cancel(made.id).status for _ in range(2)] == ["cancelled"] * 2
    assert list(follower)[-1].response.status == "cancelled"
    assert_the_work_stops(pair[0])
    assert [one.client.responses.retrieve(made.id).status for one in pair] == ["cancelled"] * 2


def test_delete_stops_the_work(pair):
    made = pair[0].client.responses.create(**ENDLESS, background=True)
    pair[1].client.responses.delete(made.id)
    assert_the_work_stops(pair[0])
    assert pair[0].http.get(f"/responses/{made.id}").status_code == 404


def test_leaving_a_stream_cancels_it(pair):
    responses = pair[0].client.responses
    with responses.create(**ENDLESS, stream=True) as stream:
        made = next(stream).response
    assert_the_work_stops(pair[0])
    wait_until(lambda: responses.retrieve(made.id).status == "cancelled", 30)


def test_a_background_stream_outlives_its_client_and_resumes_anywhere(pair):
    with pair[0].client.responses.create(**ENDLESS, max_output_tokens=12, background=True, stream=True) as stream:
        seen = [next(stream) for _ in range(3)]
    name = seen[0].response.id
    rest, again = (list(one.client.responses.retrieve(name, stream=True, starting_after=2)) for one in pair)
    assert rest == again and [event.sequence_number for event in seen + rest] == list(range(len(rest) + 3))
    assert rest[-1].response.usage.output_tokens == 12


def test_a_response_that_ends_while_the_store_is_locked_is_written_afterwards(url, pair):
    responses = pair[0].client.responses
    whole = responses.create(**SHORT)
    stream = responses.create(**ENDLESS, max_output_tokens=100, background=True, stream=True)
    made = next(stream).response
    with write_lock(url):
        next(event for event in stream if event.type == "response.output_item.done")
        assert responses.create(**SHORT, previous_response_id=whole.id, store=False).output
        assert [one.client.responses.retrieve(made.id).status for one in pair] == ["in_progress"] * 2
    (last,) = stream
    assert pair[1].client.responses.retrieve(made.id) == last.response and last.response.usage.output_tokens == 100


def test_a_deleted_turn_is_erased_at_once(url, pair):
    responses = pair[0].client.responses
    first = responses.create(**SHORT | {"input": "Zebulon"}, instructions="Zebulon " * 40)
    reference = {"id": responses.input_items.list(first.id).data[0].id}
    later = [
        responses.create(**SHORT, previous_response_id=first.id),
        responses.create(**SHORT | {"input": [reference, {"role": "user", "content": "Hi"}]}),
    ]
    pair[1].client.responses.delete(first.id)
    assert [[item.content[0].text for item in responses.input_items.list(each.id)] for each in later] == [["Hi"]] * 2
    with connected(url) as connection:
        assert not connection.scalar(sa.text("SELECT count(*) FROM despina_texts WHERE body LIKE '%Zebulon%'"))
    assert url.startswith("postgresql") or b"Zebulon" not in on_disk(url)


def test_kill_9_keeps_what_was_acknowledged_and_fails_what_was_cut_off(frontend, url, pair):
    with frontend("--store", url) as doomed:
        whole = doomed.client.responses.create(**SHORT)
        stream = doomed.client.responses.create(**ENDLESS, stream=True)
        cut = next(stream).response
        responses = pair[0].client.responses
        assert responses.retrieve(cut.id).status == "in_progress"
        doomed.stop(signal.SIGKILL)
    wait_until(lambda: responses.retrieve(cut.id).status == "failed", 30)
    assert responses.retrieve(whole.id) == whole and responses.retrieve(cut.id).error.code == "server_error"
    assert_the_work_stops(pair[0])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_background_response_goes_on_at_another_frontend(frontend, url, pair, number):
    responses = pair[0].client.responses
    first = responses.create(**SHORT)
    fields = ENDLESS | {"max_output_tokens": 40, "temperature": 0, "previous_response_id": first.id}
    with frontend("--store", url) as doomed:
        stream = doomed.client.responses.create(**fields, instructions="Be brief.", background=True, stream=True)
        seen = [next(stream) for _ in range(5)]
        doomed.stop(number)
    made = seen[0].response
    again = list(responses.retrieve(made.id, stream=True, starting_after=seen[-1].sequence_number))
    ended, expected = responses.retrieve(made.id), responses.create(**fields, instructions="Be brief.")
    assert (again[0].type, again[-1].response, ended.created_at) == ("response.created", ended, made.created_at)
    assert (ended.output_text, ended.usage.input_tokens) == (expected.output_text, expected.usage.input_tokens)
    assert ended.usage.output_tokens == 40 and len(responses.input_items.list(made.id).data) == 3
    with connected(url) as connection:
        assert not connection.scalar(sa.text("SELECT count(*) FROM despina_resumable"))


def test_the_default_store_opens_on_first_use_and_keeps_a_failure_at_shutdown(frontend, tmp_path):
    environment, path = os.environ | {"XDG_DATA_HOME": str(tmp_path)}, tmp_path / "despina/responses.sqlite3"
    with frontend("--drain-seconds", 0, env=environment) as first:
        first.client.responses.create(**SHORT, store=False)
        assert not path.exists()
        old = first.client.responses.create(**SHORT | {"input": "Zebulon"})
        stream = first.client.with_options(api_key="sk-secret").responses.create(**ENDLESS, stream=True)
        next(event for event in stream if event.type == "response.output_text.delta")
        assert first.stop() == 0
        *_, closed, last = stream
    assert (last.type, closed.item.status) == ("response.failed", "incomplete")
    assert "shutting down" in last.response.error.message and b"sk-secret" not in path.read_bytes()
    with sa.create_engine(f"sqlite:///{path}", poolclass=sa.NullPool).begin() as connection:
        aged = {"then": int(time.time()) - 2 * 86400, "id": old.id}
        connection.execute(sa.text("UPDATE despina_responses SET created_at = :then WHERE id = :id"), aged)
    assert b"Zebulon" in on_disk(f"sqlite:///{path}")
    with frontend("--store-days", 1, env=environment) as second:
        assert b"Zebulon" not in on_disk(f"sqlite:///{path}")
        assert second.client.with_options(api_key="sk-secret").responses.retrieve(last.response.id) == last.response
        assert second.http.get(f"/responses/{old.id}", headers={"authorization": "Bearer none"}).status_code == 404
        assert_the_work_stops(second)


def test_a_store_that_is_down_is_a_503_until_it_is_back(frontend, postgres):
    with frontend("--store", postgres.new_database()) as server:
        made = server.client.responses.create(**SHORT)
        postgres.control("stop")
        try:
            refused = server.http.post("/responses", content=json.dumps(ENDLESS | {"stream": True}))
            assert (refused.status_code, refused.json()["error"]["code"]) == (503, "store_unavailable")
            assert_the_work_stops(server)
        finally:
            postgres.control("start")
        assert server.client.responses.create(**SHORT, previous_response_id=made.id).output


def test_a_store_that_goes_silent_is_a_503_and_gets_what_ended_meanwhile(frontend, postgres):
    with Proxy(postgres.new_database()) as proxy, frontend("--store", proxy.url) as server:
        stream = server.client.responses.create(**ENDLESS, max_output_tokens=100, background=True, stream=True)
        made = next(stream).response
        with proxy.silent():
            next(event for event in stream if event.type == "response.output_item.done")
            for refused in (server.http.get(f"/responses/{made.id}"), server.http.post("/responses", json=SHORT)):
                assert (refused.status_code, refused.json()["error"]["code"]) == (503, "store_unavailable")
            assert_the_work_stops(server)
        (last,) = stream
        wait_until(lambda: server.http.post("/responses", json=SHORT).status_code == 200, 30)
        assert server.client.responses.retrieve(made.id) == last.response and last.response.usage.output_tokens == 100
