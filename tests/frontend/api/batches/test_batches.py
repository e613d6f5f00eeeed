"""Files and batches through the `openai` package, before a Triton with four slots and no queue."""

import os
import signal
import socket
import time
from contextlib import closing, suppress

import openai
import psutil
import pytest
from msgspec.structs import replace

from despina_frontend.api.batches.lines import MAX_REQUESTS
from despina_frontend.api.files import MAX_FILE_BYTES
from despina_frontend.middleware.auth import owner_of_key
from despina_frontend.store.database import open_database
from despina_frontend.store.records import BatchProgress
from support.batches import CHAT, finish, line, num_completed, start
from support.servers import DESPINA, is_gone, launch, serving, user, wait_until
from support.stores import on_disk

pytestmark = pytest.mark.slow

FLAGS = ["--precision", "fp32", "--max-sequences", 4, "--max-queued", 0]
ENDLESS = {"max_tokens": 8000, "ignore_eos": True, "n": 8}


@pytest.fixture(scope="module")
def triton(long, tiny_embedder):
    with launch(DESPINA, "serve", long, tiny_embedder("bert")[0], "--triton-only", *FLAGS) as running:
        yield running


@pytest.fixture(scope="module")
def frontend(triton):
    port = triton.triton.partition(":")[2]
    return lambda url: serving("--frontend-only", "--triton-port", port, "--store", url)


@pytest.fixture(scope="module")
def store_url(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/store.db"


@pytest.fixture(scope="module")
def server(frontend, store_url):
    with frontend(store_url) as running:
        yield running
        assert "Traceback" not in running.log


def many(count):
    return [line(f"r{number}", max_tokens=16, ignore_eos=True) for number in range(count)]


def assert_each_once(client, batch, count):
    batch, output, errors = finish(client, batch)
    assert (batch.status, errors, batch.usage.output_tokens) == ("completed", [], 16 * count)
    assert sorted(each["custom_id"] for each in output) == sorted(f"r{number}" for number in range(count))


def test_a_file_is_kept_listed_and_erased(server, store_url):
    files, content = server.client.with_options(api_key="files").files, b"Zebulon" + os.urandom(3 << 20)
    expiring = {"anchor": "created_at", "seconds": 3600}
    first = files.create(file=("é 😀.bin", content), purpose="user_data", expires_after=expiring)
    assert (first.filename, first.bytes, first.expires_at - first.created_at) == ("é 😀.bin", len(content), 3600)
    assert files.retrieve(first.id) == first and files.content(first.id).content == content
    made = [first, *(files.create(file=b"{}", purpose="batch") for _ in range(4))]
    assert list(files.list(limit=2)) == made[::-1] and list(files.list(order="asc", purpose="batch")) == made[1:]
    assert [files.delete(each.id).id for each in files.list(limit=2, order="asc")] == [each.id for each in made]
    assert not list(files.list()) and b"Zebulon" not in on_disk(store_url)


def test_only_its_key_sees_a_file_or_a_batch(client):
    batch, *_ = finish(client, start(client, [line("a")]))
    other = client.with_options(api_key="another")
    attempts = [(each, batch.id) for each in (other.batches.retrieve, other.batches.cancel)]
    for name in (batch.input_file_id, batch.output_file_id, "\0"):
        attempts += [(each, name) for each in (other.files.retrieve, other.files.content, other.files.delete)]
    for attempt, name in attempts:
        with pytest.raises(openai.NotFoundError):
            attempt(name)
    with pytest.raises(openai.NotFoundError, match="input_file_id"):
        other.batches.create(input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h")
    assert not list(other.files.list()) and not list(other.batches.list())
    assert next(iter(client.batches.list(limit=1))) == batch


@pytest.mark.parametrize(
    ("endpoint", "body", "essence"),
    [
        (CHAT, {"messages": user("Hi"), "max_tokens": 4, "temperature": 0}, lambda reply: reply["choices"]),
        ("/v1/completions", {"prompt": "Once", "temperature": 0}, lambda reply: reply["choices"]),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 4, "top_k": 1}, lambda r: r["output"][0]["content"]),
        ("/v1/embeddings", {"input": "Cats purr."}, lambda reply: reply["data"]),
    ],
)
def test_a_line_gets_the_answer_of_a_live_request(server, client, endpoint, body, essence):
    live = server.http.post(endpoint, json=body).json()
    fields = {"metadata": {"a": "b"}, "output_expires_after": {"anchor": "created_at", "seconds": 7200}}
    batch, (answer,), errors = finish(client, start(client, [line("a", endpoint, **body)], endpoint, **fields))
    assert (batch.status, batch.model, batch.metadata, errors) == ("completed", live["model"], {"a": "b"}, [])
    assert essence(reply := answer["response"]["body"]) == essence(live)
    assert batch.usage.total_tokens == live["usage"]["total_tokens"]
    file = client.files.retrieve(batch.output_file_id)
    assert (file.purpose, file.expires_at - file.created_at) == ("batch_output", 7200)
    if endpoint == "/v1/responses":
        assert client.responses.retrieve(reply["id"]).id == reply["id"]


def test_bad_lines_of_a_file_from_powershell_fail_alone_with_their_numbers(client):
    bad = ["{oops", line("url", "/v1/embeddings"), line("é"), line("stream", stream=True), line("model", model="nope")]
    lines = [line("é"), "", *bad, line("long", messages=user("a b " * 9000)), line("last")]
    batch, output, errors = finish(client, start(client, "\r\n".join(lines).encode("utf-16")))
    assert batch.status == "completed" and {each["custom_id"] for each in output} == {"é", "last"}
    assert sorted((each["error"]["line"], each["custom_id"], each["error"]["code"]) for each in errors) == [
        (3, None, "invalid_json_line"),
        (4, "url", "invalid_url"),
        (5, "é", "duplicate_custom_id"),
        (6, "stream", "unsupported_parameter"),
        (7, "model", "model_not_found"),
        (8, "long", "context_length_exceeded"),
    ]
    assert sorted(each["response"]["status_code"] for each in errors if each["response"]) == [400, 404]


def test_input_past_a_limit_is_refused_before_any_work(server, client):
    for content, code in [(b"{}\n" * (MAX_REQUESTS + 1), "too_many_tasks"), (b"\r\n \n", "empty_file")]:
        batch, *_ = finish(client, start(client, content))
        assert (batch.status, batch.errors.data[0].code, batch.request_counts.total) == ("failed", code, 0)
    head = f"POST /v1/files HTTP/1.1\r\nHost: localhost\r\nContent-Length: {2 * MAX_FILE_BYTES}\r\n"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(f"{head}Content-Type: multipart/form-data; boundary=b\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"
    for fields in ({"endpoint": "/v1/moderations"}, {"completion_window": "1y"}, {"metadata": {"a": "b" * 513}}):
        with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
            start(client, [line("a")], **fields)


def test_live_requests_get_every_slot_and_no_429_beside_a_batch_that_is_then_cancelled(server, client):
    batch = start(client, [line("short"), *(line(f"r{number}", **ENDLESS) for number in range(60))])
    wait_until(lambda: num_completed(client, batch) and server.metric("despina_slots_in_use", stage="generate") == 4)
    fields = {"model": "default", "messages": user("Hi"), "stream": True, "extra_body": {"ignore_eos": True}}
    streams = [client.chat.completions.create(**fields) for _ in range(4)]
    assert all(next(stream) and next(stream) for stream in streams)
    for stream in streams:
        stream.close()
    client.files.delete(batch.input_file_id)
    assert client.batches.cancel(batch.id).status == "cancelling"
    batch, output, errors = finish(client, batch)
    assert (batch.status, len(output), {each["error"]["code"] for each in errors}) == (
        "cancelled",
        1,
        {"batch_cancelled"},
    )
    wait_until(lambda: server.metric("despina_slots_in_use", stage="generate") == 0, 30)


def test_a_batch_leaves_the_cores_to_a_live_request_for_another_model(server, client):
    fields = {"model": "default", "messages": user("Hi"), "stream": True, "n": 8, "extra_body": {"ignore_eos": True}}
    with client.chat.completions.create(**fields) as stream:
        next(stream)
        batch = start(client, [line("a", "/v1/embeddings", input="Cats purr.")], "/v1/embeddings")
        wait_until(lambda: server.metric("despina_open_calls") == 2)
        time.sleep(1.5)
        assert server.metric("despina_open_calls") == 2 and not num_completed(client, batch)
    assert finish(client, batch)[0].request_counts.completed == 1


def test_what_is_not_answered_in_the_window_expires(client):
    batch, _, errors = finish(
        client, start(client, [line(f"r{n}", **ENDLESS) for n in range(9)], completion_window="1s")
    )
    assert (batch.status, [each["error"]["code"] for each in errors]) == ("expired", ["batch_expired"] * 9)
    with pytest.raises(openai.BadRequestError, match="'expired' cannot be cancelled"):
        client.batches.cancel(batch.id)


def test_a_batch_for_another_servers_models_is_left_to_that(server, client, store_url):
    ours, *_ = finish(client, start(client, [line("a")]))
    with closing(open_database(store_url, 30)) as database:
        made = database.batches.find(owner_of_key("none"), ours.id)
        assert made.models == ["long"]
        fresh = {"status": "validating", "total": 0, "progress": BatchProgress()}
        database.batches.create(theirs := replace(made, id="batch_0", models=["long", "another"], **fresh))
    finish(client, start(client, [line("a")]))
    assert client.batches.retrieve(theirs.id).status == "validating"
    assert server.log.count("batch_0 is left to a server of ['long', 'another']") == 1
    assert finish(client, client.batches.cancel(theirs.id))[0].status == "cancelled"


def test_other_frontends_go_on_after_kill_9_and_after_a_drain(frontend, new_store):
    url, count = new_store(), 150
    with frontend(url) as first:
        batch = start(first.client, many(count))
        wait_until(lambda: num_completed(first.client, batch))
        first.stop(signal.SIGKILL)
    with frontend(url) as second:
        before = num_completed(second.client, batch)
        wait_until(lambda: num_completed(second.client, batch) > before)
        assert num_completed(second.client, batch) < count and second.stop() == 0
    with frontend(url) as third:
        assert_each_once(third.client, batch, count)


def test_the_death_of_a_stage_is_no_answer(triton, client):
    batch = start(client, many(150))
    wait_until(lambda: num_completed(client, batch))
    triton.stages()["generate"].kill()
    time.sleep(1)
    assert num_completed(client, batch) < 150
    assert_each_once(client, batch, 150)


def test_a_batch_and_a_background_response_go_on_after_kill_9_of_the_whole_server(long, tmp_path):
    arguments = long, "--precision", "fp32", "--store", f"sqlite:///{tmp_path}/store.db"
    with serving(*arguments) as first:
        batch = start(first.client, many(300))
        wait_until(lambda: num_completed(first.client, batch))
        fields = {"max_output_tokens": 600, "background": True, "extra_body": {"ignore_eos": True}}
        response, processes = first.client.responses.create(input="Hi", **fields), first.descendants()
        assert num_completed(first.client, batch) < 300
        first.stop(signal.SIGKILL)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: all(map(is_gone, processes)))
    with serving(*arguments) as second:
        *_, last = second.client.responses.retrieve(response.id, stream=True)
        assert last.response.usage.output_tokens == 600 and last.sequence_number > 1 << 24
        assert_each_once(second.client, batch, 300)
