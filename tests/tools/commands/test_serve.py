"""`despina serve` as its operator meets it."""

import os
import platform
import re
import shutil
import signal
import socket
import subprocess

import openai
import pytest

from despina_tools.commands.serve import listen, reserve
from despina_tools.supervisor.platform_check import require_supported_platform
from despina_wire.errors import SetupError
from support.checkpoints import DEFAULT
from support.servers import DESPINA, ROOT, endless_stream, free_port, is_gone, regions_of, serving, user, wait_until

pytestmark = pytest.mark.slow


def refusal(*arguments):
    result = subprocess.run([DESPINA, "serve", "--port", "0", *map(str, arguments)], capture_output=True, text=True)
    lines = [line for line in result.stderr.splitlines() if not re.search(r"^\s*$|^Building the|\d MB$", line)]
    assert result.returncode and len(lines) == 1 and lines[0].startswith("despina: "), result.stderr
    return lines[0]


def test_with_no_arguments_it_serves_the_default_model_and_its_curl_works():
    with serving() as server:
        asked = {"model": DEFAULT, "messages": user("What is the capital of France?"), "temperature": 0, "stream": True}
        text = "".join(chunk.choices[0].delta.content or "" for chunk in server.client.chat.completions.create(**asked))
        assert "Paris" in text
        curl = server.log.splitlines()[-1]
        assert '"chat.completion"' in subprocess.run(curl, shell=True, capture_output=True, text=True).stdout
        assert server.client.models.retrieve(DEFAULT).precision == "int8"
        for process in server.descendants():
            assert not any("libtorch" in region.path for region in process.memory_maps())
            assert all("127.0.0.1" in link.laddr.ip for link in process.net_connections() if link.status == "LISTEN")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_streams_with_an_error_and_leaves_nothing(tiny, tmp_path, number):
    with serving(tiny("qwen3"), "--drain-seconds", 1, env=os.environ | {"TMPDIR": str(tmp_path)}) as server:
        stream, processes = endless_stream(server), server.descendants()
        regions = regions_of(processes)
        server.process.send_signal(number)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(30) == 0
        assert len(processes) == 5 and wait_until(lambda: all(map(is_gone, processes)), 5)
        assert regions and not any(region.exists() for region in regions)
        assert not list(tmp_path.glob("despina*")) and "Traceback" not in server.log


def test_ctrl_c_during_a_build_leaves_no_process(tiny, tmp_path):
    with serving(tiny("qwen3"), env=os.environ | {"DESPINA_CACHE": str(tmp_path)}, wait=False) as server:
        processes = wait_until(lambda: len(found := server.descendants()) >= 3 and found)
        assert server.stop(signal.SIGINT) == 0
        wait_until(lambda: all(map(is_gone, processes)), 5)
        assert "Traceback" not in server.log


@pytest.mark.parametrize("model", ["HuggingFaceTB/No-Such-Model", "not a name", "./no/such/folder"])
def test_a_wrong_model_gets_one_sentence(model):
    assert model in refusal(model)


def test_another_kind_of_model_gets_one_sentence(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["BertModel"]}')
    assert "BertModel" in refusal(tmp_path)


def test_broken_weights_get_one_sentence(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    os.truncate(folder / "model.safetensors", 5000)
    assert f"Cannot read {folder}/model.safetensors" in refusal(folder)


def test_a_fault_inside_a_stage_gets_one_sentence(tiny):
    assert refusal(tiny("qwen3"), "--context-length", 9999).endswith("more than the model's 512 tokens.")


@pytest.mark.parametrize("flag", ["--port", "--triton-port"])
def test_a_busy_port_gets_one_sentence(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert refusal(flag, taken.getsockname()[1]).endswith(f"already in use; choose another with {flag}.")


def test_a_wrong_flag_gets_one_sentence():
    assert "--max-sequences" in refusal("--max-sequences", 0)


@pytest.mark.parametrize(
    ("probe", "answer", "cause"), [("system", "Darwin", "only on Linux"), ("libc_ver", ("glibc", "2.31"), "glibc 2.31")]
)
def test_an_unsupported_platform_is_named(monkeypatch, probe, answer, cause):
    monkeypatch.setattr(platform, probe, lambda: answer)
    with pytest.raises(SetupError, match=cause):
        require_supported_platform()


def test_a_model_with_no_chat_template_is_offered_for_completions_alone(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "base")
    (folder / "tokenizer_config.json").unlink()
    with serving(folder, tiny("qwen3")) as server:
        assert [model.jobs for model in server.client.models.list()] == [["completion"], ["chat", "completion"]]
        assert (server.chat().json()["model"], server.chat(model="base").status_code) == ("qwen3", 400)
        curl = server.log.splitlines()[-1]
        assert '"text_completion"' in subprocess.run(curl, shell=True, capture_output=True, text=True).stdout


def test_a_repository_of_ones_own_is_served(tiny, tmp_path):
    folder = shutil.copytree(ROOT / "model_repository", tmp_path / "repository")
    for config in folder.glob("*/config.pbtxt"):
        config.write_text(config.read_text().replace(DEFAULT, str(tiny("qwen3"))), "utf-8-sig", newline="\r\n")
    with serving("--model-repository", folder) as server:
        assert server.chat().json()["model"] == "qwen3"


def test_a_reserved_port_is_kept_from_others_and_open_to_triton():
    with reserve(listen("127.0.0.1", 0, "")) as holder, socket.socket() as other:
        with pytest.raises(OSError, match="in use"):
            other.bind(holder.getsockname())
        socket.create_server(holder.getsockname()).close()


def test_two_of_tritons_ports_cannot_be_the_same():
    port = free_port()
    message = refusal("--triton-port", port, "--triton-http-port", port)
    assert message.endswith("already in use; choose another with --triton-http-port.")
