"""Models and adapters come and go, by /admin/models and by SIGHUP, while no request fails. The tests follow on."""

import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from safetensors.torch import load_file, save_file

from despina_tools.supervisor.repository import default_repository
from support.checkpoints import write_adapter, write_tiny
from support.plain_models import multiplied, write_multiplier
from support.servers import data_events, free_port, is_gone, serving, wait_until

pytestmark = pytest.mark.slow

DEFAULT = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPT = "There was a fox, who lived at the edge of a wood and had never seen the sea. " * 2
"""It shares no prefix with what the clients of `under_load` send."""


def as_admin(server, method, path="", key="boss", timeout=300, **body):
    headers = {"Authorization": f"Bearer {key}"}
    return server.http.request(method, f"/admin/models{path}", json=body or None, headers=headers, timeout=timeout)


def put(server, model, **fields):
    reply = as_admin(server, "POST", model=str(model), **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def hang_up(server):
    """Returns what the reading logged."""
    before = len(server.log)
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "has been read again" in server.log[before:])
    return server.log[before:]


def ids(server):
    return [model["id"] for model in server.http.get("/v1/models").json()["data"]]


def answer(server, model="default"):
    """What tells one set of weights from another, and how much of its prompt was cached."""
    reply = server.complete(PROMPT, model=model, max_tokens=1, logprobs=0)
    assert reply.status_code == 200, reply.text
    logprob, usage = reply.json()["choices"][0]["logprobs"]["token_logprobs"][0], reply.json()["usage"]
    return pytest.approx(logprob, abs=1e-4), usage["prompt_tokens_details"]["cached_tokens"]


def write_scaled(source, folder, factor):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights = load_file(source / "model.safetensors")
    save_file({name: each * factor for name, each in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(str(old), str(new)))


@contextmanager
def under_load(server, *models, direct="chat"):
    """A client for each name, a direct caller of Triton, and a probe of readiness. None may ever be refused."""

    def streamed(model):
        reply = server.complete(model=model, stream=True, max_tokens=24, ignore_eos=True)
        assert reply.status_code == 200, reply.text
        assert data_events(reply)[-1]["choices"][0]["finish_reason"] == "length", reply.text

    def called(ensemble):
        body = {"request": json.dumps({"job": "completion", "prompt": ["Hi"], "max_tokens": 8})}
        url = f"{server.triton_http}/v2/models/{ensemble}/generate_stream"
        text = httpx.post(url, json=body, trust_env=False, timeout=120).text
        assert '\\"done\\"' in text, text

    def probed(path):
        assert server.status(path) == 200

    def repeat(send, argument):
        while True:
            send(argument)
            if stop.wait(0.03):
                return

    stop = threading.Event()
    work = [*((streamed, model) for model in models), (probed, "/health/ready"), *[(called, direct)] * bool(direct)]
    with ThreadPoolExecutor(len(work)) as pool:
        clients = [pool.submit(repeat, *each) for each in work]
        try:
            yield
        finally:
            stop.set()
        for client in clients:
            client.result()


@contextmanager
def open_request(server, model="default"):
    """A reply that is still coming when the block ends. With a key of its own, it leaves others their share."""

    def read():
        body = {"model": model, "prompt": "Hi", "n": 128, "max_tokens": 8000, "ignore_eos": True, "stream": True}
        with server.http.stream(
            "POST", "/v1/completions", json=body, headers={"Authorization": "Bearer other"}
        ) as reply:
            for line in reply.iter_lines():
                began.set()
                assert not line.startswith(('data: {"error', '{"error')), line
                if stop.is_set():
                    return True
        return False

    began, stop = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        try:
            assert began.wait(120)
            yield
        finally:
            stop.set()
        assert reading.result()


def wait_for_stages(server, count):
    wait_until(lambda: sum(name.startswith("generate") for name in server.stages()) == count, pause=0.3)


@pytest.fixture(scope="module")
def live(tmp_path_factory, long):
    folder = tmp_path_factory.mktemp("changes")
    for name in ("chat", "prompt", "generate"):
        shutil.copytree(default_repository() / name, folder / "models" / name)
    edit(folder / "models/generate/config.pbtxt", DEFAULT, write_scaled(long, folder / "first", 1))
    write_multiplier(folder / "models", "mine", 2)
    flags = [
        "--api-key",
        "none",
        "--admin-key",
        "boss",
        "--alias",
        "gpt-4o=first",
        "--triton-http-port",
        port := free_port(),
    ]
    with serving(
        "--api-key",
        "other",
        "--max-sequences",
        8,
        "--model-repository",
        folder / "models",
        "--threads",
        1,
        "--precision",
        "fp32",
        *flags,
    ) as server:
        server.folder, server.triton_http = folder, f"http://127.0.0.1:{port}"
        server.http.headers["Authorization"] = "Bearer none"
        yield server
        assert "Traceback" not in server.log and "boss" not in server.log, server.log


def test_only_the_admin_key_changes_anything_on_any_port(live):
    for key in ("none", "bos"):
        assert as_admin(live, "DELETE", "/first", key).status_code == 401
        assert as_admin(live, "POST", "", key, model="x").status_code == 401
    assert live.http.get("/v1/models", headers={"Authorization": "Bearer boss"}).status_code == 401

    def direct(route, **request):
        return httpx.post(
            f"{live.triton_http}/v2/models/{route}", json={"request": json.dumps(request)}, trust_env=False
        )

    for key in ("", "none"):
        catalogue = direct("control/generate", id="1", admin_key=key, model="first", removes=True).json()["catalogue"]
        assert json.loads(catalogue)["refused"]["status"] == 403
    assert "forbidden" in direct("generate/generate_stream", job="change_adapter", secret="", name="a", path="/a").text
    assert ids(live) == ["first", "gpt-4o"] and "/admin/models" in live.http.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"model": "./absent"}, 400, "absent"),
        ({"model": "x", "replaces": "y"}, 404, "Served: first"),
        ({"model": "x", "replace": "first"}, 400, "replace"),
        ({"model": "x", "name": "style"}, 400, "'name' is for an adapter"),
        ({"model": "a\nb"}, 400, "model"),
        ({"model": "default"}, 409, "taken"),
    ],
)
def test_a_wrong_change_is_refused_with_the_cause(live, body, status, cause):
    reply = live.http.post("/admin/models", json=body, headers={"Authorization": "Bearer boss"})
    assert reply.status_code == status and cause in reply.json()["error"]["message"], reply.text


def test_an_adapter_comes_changes_and_goes_in_the_running_model(live, long, tiny):
    before, (plain, _) = live.stages(), answer(live)
    write_adapter(long, style := live.folder / "style", 1)
    with under_load(live, "first"):
        assert put(live, style)["parent"] == "first"
        (one, _), (again, cached) = answer(live, "style"), answer(live, "style")
        assert one == again.expected != plain and cached
        with under_load(live, "style", direct=None), open_request(live, "style"):
            write_adapter(long, style, 2)
            put(live, style)
            two, cached = answer(live, "style")
            assert two != one.expected and not cached
            write_adapter(tiny("gpt2"), live.folder / "misfit", 1)
            reply = as_admin(live, "POST", model=str(live.folder / "misfit"), name="style")
            assert reply.status_code == 400 and "'style' does not fit" in reply.text
            assert answer(live, "style")[0] == two.expected
        put(live, style, name="kept")
        assert as_admin(live, "DELETE", "/style").json()["deleted"]
        assert live.complete(model="style").status_code == 404 and answer(live)[0] == plain.expected
    assert live.stages() == before


def test_a_failed_swap_leaves_the_old_model_and_a_good_one_lets_it_finish(live, long):
    old, (before, _), (adapted, _) = live.stages()["generate"], answer(live), answer(live, "kept")
    torn = write_scaled(long, live.folder / "torn/first", 1)
    (torn / "model.safetensors").write_bytes(b"torn")
    with under_load(live, "first", "kept"):
        reply = as_admin(live, "POST", model=str(torn))
        assert reply.json()["error"]["code"] == "change_failed" and answer(live)[0] == before.expected
        with open_request(live):
            put(live, write_scaled(long, live.folder / "first", 3))
            after, cached = answer(live)
            assert after != before.expected and not cached and answer(live, "kept")[0] != adapted.expected
            assert not is_gone(old)
        wait_until(lambda: is_gone(old))


def test_another_model_takes_the_place_and_the_names_of_the_old(live, long):
    second = write_scaled(long, live.folder / "second", 2)
    assert "remove them first: kept" in as_admin(live, "POST", model=str(second), replaces="first").text
    as_admin(live, "DELETE", "/kept")
    with under_load(live, "first", "gpt-4o", "default"):
        with pytest.raises(httpx.ReadTimeout):  # The change does not need its client.
            as_admin(live, "POST", timeout=0.5, model=str(second), replaces="first")
        assert put(live, write_scaled(long, live.folder / "third", 4))["state"] == "loaded"  # It waits for its turn.
        assert ids(live) == ["second", "third", "first", "gpt-4o"]
        assert answer(live, "gpt-4o")[0] == answer(live, "second")[0].expected != answer(live, "third")[0]
        with ThreadPoolExecutor(1) as pool, open_request(live, "third"):
            removal = pool.submit(as_admin, live, "DELETE", "/third")
            wait_until(lambda: "third" not in ids(live))
            assert live.complete(model="third").status_code == 404 and not removal.done()
        assert removal.result().json()["deleted"]
        wait_for_stages(live, 1)


def test_sighup_changes_what_has_changed_and_keeps_what_fails(live, long):
    models, before, (second, _) = live.folder / "models", live.stages(), answer(live)
    config = models / "generate/config.pbtxt"
    with under_load(live, "first", "default"):
        assert "agrees with it" in hang_up(live) and live.stages() == before

        edit(config, "backend", "back end")
        assert "Cannot read" in hang_up(live)
        edit(config, "back end", "backend")
        code = (models / "prompt/1/model.py").read_text()
        (models / "prompt/1/model.py").write_text("import no_such_library")
        (models / "mine/1/model.py").write_text("import no_such_library")
        log = hang_up(live)
        assert "2 of its changes failed" in log and "no_such_library" in log and multiplied(live, "mine") == 2, log

        (models / "prompt/1/model.py").write_text(code)
        config.write_text(config.read_text() + 'parameters { key: "context_length", value { string_value: "500" } }')
        write_multiplier(models, "mine", 5)
        write_multiplier(models, "new", 7, None)
        for name in ("chat", "generate"):
            shutil.copytree(models / name, models / f"{name}--b")
        edit(models / "chat--b/config.pbtxt", '"generate"', '"generate--b"')
        edit(models / "generate--b/config.pbtxt", "/first", "/third")
        assert "agrees with it" in hang_up(live), live.log
        assert live.http.get("/v1/models/second").json()["context_length"] == 500
        assert answer(live)[0] == second.expected != answer(live, "third")[0]
        assert [multiplied(live, name) for name in ("mine", "new")] == [5, 7]

        for name in ("chat--b", "generate--b", "new"):
            shutil.rmtree(models / name)
        hang_up(live)
        assert "third" not in ids(live)
        wait_until(lambda: multiplied(live, "new") is None)
        wait_for_stages(live, 1)
    assert "died" not in live.log


def test_a_changed_model_comes_back_as_it_was_changed(live, long):
    put(live, live.folder / "style")
    adapted, _ = answer(live, "style")
    (stage,) = (process for name, process in live.stages().items() if name.startswith("generate"))
    stage.kill()
    wait_until(lambda: "is down" in live.log and live.status() == 200)
    assert answer(live, "style")[0] == adapted.expected and not live.metric("despina_triton_restarts_total")
    live.stages()["tritonserver"].kill()
    wait_until(lambda: "Starting Triton again" in live.log and live.status() == 200 and multiplied(live, "mine"))
    with under_load(live):
        assert answer(live, "style")[0] == adapted.expected


def test_a_frontend_of_its_own_changes_one_triton_and_refuses_several(live):
    frontend = ["--frontend-only", "--triton-address", live.triton]
    with serving(*frontend, "--admin-key", "boss") as server:
        assert as_admin(server, "DELETE", "/style").is_success and "style" not in ids(live)
    with serving(
        *frontend,
        "--triton-address",
        f"127.0.0.1:{free_port()}",
        "--admin-key",
        "boss",
        "--port",
        port := free_port(),
        wait=False,
    ) as server:
        server.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)
        wait_until(lambda: "Waiting for Triton" in server.log and server.status("/health/ready?any") == 200)
        reply = as_admin(server, "DELETE", "/second")
        assert reply.status_code == 409 and "SIGHUP" in reply.text


def test_sigterm_does_not_wait_for_a_change(live):
    (live.folder / "models/prompt/1/model.py").write_text("import time; time.sleep(600)")
    with ThreadPoolExecutor(1) as pool:
        before = live.stages()
        change = pool.submit(as_admin, live, "POST", model=str(live.folder / "second"))
        wait_until(lambda: live.stages().keys() - before.keys())
        processes = live.descendants()
        assert live.stop() == 0 and change.result().status_code == 503
    wait_until(lambda: all(map(is_gone, processes)))


def test_a_swap_on_a_gpu_with_room_for_one_makes_requests_wait(tmp_path):
    """With a stated size, the CPU stands for a GPU, and a language model counts as 2 GiB. It runs in torch."""
    first = write_tiny("llama", tmp_path / "first")
    write_adapter(first, tmp_path / "style", 1)
    flags = ["--gpu-memory", "3G", "--runner", "torch", "--device", "cpu", "--threads", 1, "--max-sequences", 4]
    with serving(first, "--admin-key", "boss", *flags) as server, under_load(server, "first", direct=None):
        before, (plain, _) = server.stages(), answer(server)
        put(server, tmp_path / "style")
        assert answer(server, "style")[0] != plain.expected
        assert as_admin(server, "DELETE", "/style").is_success and server.stages() == before
        put(server, write_scaled(first, tmp_path / "second", 3), replaces="first")
        assert answer(server, "first")[0] != plain.expected
        assert "Unloading 'first', to make room on the GPU for 'second'" in server.log
