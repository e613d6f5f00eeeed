"""The compose files, as the real `docker-compose` reads them."""

import json
import os
import re
import subprocess
import sys

import httpx
import pytest

from despina_backends.runtime.placement import find_driver
from despina_tools.settings import read_settings
from support.programs import program
from support.servers import DESPINA, ROOT, free_port, launch, serve_arguments, wait_until

pytestmark = pytest.mark.slow

GPU, CPU, VLLM = "docker-compose.yml", "docker-compose.cpu.yml", "docker-compose.vllm.yml"


def config(file, **environment):
    command = [program("docker-compose"), "--file", ROOT / file, "config", "--format", "json"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def services(file, **environment):
    return json.loads(config(file, **environment))["services"]


def variables(service):
    return {name: value for name, value in service["environment"].items() if value is not None}


def test_only_the_gpus_file_reserves_gpus_and_installs_their_libraries():
    gpu, cpu = services(GPU)["triton"], services(CPU)["triton"]
    assert gpu["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"] and "deploy" not in cpu
    stages = dict(re.findall(r"(?s)FROM \S+ AS (\w+)(.*?)(?=FROM|\Z)", (ROOT / gpu["build"]["dockerfile"]).read_text()))
    assert ["requirements-gpu" in stages[each["build"]["target"]] for each in (gpu, cpu)] == [True, False]
    assert gpu["image"] != cpu["image"] and gpu["pull_policy"] == cpu["pull_policy"] == "never"


@pytest.mark.parametrize("file", [GPU, CPU])
def test_models_and_secrets_come_from_the_environment(file):
    found = services(file, DESPINA_VISION_MODEL="my/vlm", HF_TOKEN="token", DESPINA_API_KEY="key")
    chosen = read_settings(serve_arguments(found["triton"]["command"])).checkpoints
    assert chosen["vision"] == "my/vlm" and len(chosen) == (6 if file == GPU else 1)
    assert all((ROOT / "model_repository" / name).is_dir() for name in chosen)
    assert variables(found["triton"]) == {"HF_TOKEN": "token"}
    assert found["frontend"]["environment"]["DESPINA_API_KEY"] == "key"
    assert [name for name, service in found.items() if "ports" in service] == ["frontend"]
    for service in found.values():
        assert int(service["stop_grace_period"][:-1]) > read_settings(serve_arguments(service["command"])).drain_seconds


@pytest.mark.parametrize("file", [GPU, CPU, VLLM])
def test_the_hubs_settings_and_proxies_reach_only_what_downloads(file):
    hub = {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": "https://mirror.example", "NO_PROXY": ".example"}
    found = services(file, **hub, https_proxy="http://proxy.example:3128")
    assert variables(found.pop("frontend")) == {}
    for service in found.values():
        assert variables(service).items() >= (hub | {"HTTPS_PROXY": "http://proxy.example:3128"}).items()
        assert "HTTP_PROXY" not in variables(service)


def test_the_image_does_not_keep_its_bases_import_path():
    assert re.search(r'(?m)^ENV .*PYTHONPATH=""', (ROOT / "deploy/triton.Dockerfile").read_text().split("\nFROM")[0])


@pytest.mark.skipif(bool(find_driver().gpus), reason="there is a GPU")
def test_with_no_usable_gpu_the_gpus_file_stops_with_the_remedy(tiny):
    found = on_loopback(GPU, DESPINA_CHAT_MODEL=str(tiny("qwen3")))
    with start(found["triton"], wait=False) as triton:
        assert triton.process.wait(120) == 1
        assert re.search("Cannot run on cuda: .*; .*NVIDIA", json.loads(triton.log.splitlines()[-1])["message"])


def test_vllm_serves_the_same_model_and_revision_to_triton_alone():
    given = {"DESPINA_CHAT_MODEL": "my/llm", "DESPINA_CHAT_REVISION": "v2", "DESPINA_ENGINE_KEY": "key"}
    found = services(VLLM, **given, DESPINA_VLLM_GPUS="4")
    triton, vllm = found["triton"], found["vllm"]
    expected = "my/llm --revision v2 --tensor-parallel-size 4 --gpu-memory-utilization 0.85"
    assert " ".join(vllm["command"]).startswith(expected) and "ports" not in vllm
    assert variables(vllm)["VLLM_API_KEY"] == variables(triton)["DESPINA_ENGINE_KEY"] == "key"
    assert triton["depends_on"]["vllm"]["condition"] == "service_healthy"
    settings = read_settings(serve_arguments(triton["command"]))
    assert settings.engine_url == "http://vllm:8000" and settings.parameters == {"device": "cuda"}
    usual = read_settings(serve_arguments(services(GPU)["triton"]["command"])).checkpoints
    assert settings.checkpoints == usual | {"chat": "my/llm@v2"}


def test_each_volume_is_a_folder_that_its_images_user_owns():
    for service in services(GPU).values():
        image = (ROOT / service["build"]["dockerfile"]).read_text()
        owned = re.search(r"install --directory --owner (.*)", image)[1].split()
        assert {volume["target"] for volume in service["volumes"]} <= set(owned)


def on_loopback(file, **environment):
    ports = {port: str(free_port()) for port in ("8000", "8001", "8002", "8003")}
    text = re.sub(r"\b800[0-3]\b", lambda match: ports[match[0]], config(file, **environment))
    return json.loads(text.replace("0.0.0.0", "127.0.0.1").replace('"triton:', '"localhost:'))["services"]


def start(service, **options):
    return launch(DESPINA, *service["command"][1:], env=behind_a_proxy(), **options)


def behind_a_proxy():
    """Which is down, so whatever goes through it fails."""
    proxy = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], f"http://127.0.0.1:{free_port()}")
    return os.environ | proxy | {"no_proxy": "", "NO_PROXY": "", "DESPINA_API_KEY": ""}


def is_healthy(service):
    command = [sys.executable, *service["healthcheck"]["test"][2:]]
    return subprocess.run(command, env=behind_a_proxy(), capture_output=True).returncode == 0


def test_the_services_run_as_separate_processes_and_outlive_a_stage_and_each_other(tiny):
    found = on_loopback(CPU, DESPINA_CHAT_MODEL=str(tiny("qwen3")))
    status_port = read_settings(serve_arguments(found["triton"]["command"])).status_port
    with start(found["frontend"], wait=False) as api:
        wait_until(lambda: "Waiting for Triton" in api.log)
        assert not is_healthy(found["frontend"]) and not is_healthy(found["triton"])
        for _ in range(2):
            with start(found["triton"]) as triton:
                api.wait_until_ready()
                assert is_healthy(found["triton"]) and wait_until(lambda: is_healthy(found["frontend"]))
                assert api.http.get("/v1/models", headers={"Host": "other.example"}).status_code == 403
                triton.stages()["generate"].kill()
                assert api.chat().status_code == 503
                assert wait_until(lambda: api.chat().status_code == 200) and not api.descendants()
                assert "despina_queue_length{" in httpx.get(f"http://127.0.0.1:{status_port}/metrics").text
            assert (api.chat().status_code, api.status(), api.status("/health/live")) == (503, 503, 200)
