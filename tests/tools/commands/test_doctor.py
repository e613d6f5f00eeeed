import os
import subprocess
import tomllib

import pytest

from despina_backends.runtime import placement
from despina_backends.runtime.placement import TARGETS, Compiler, Driver, Gpu
from despina_tools.commands import doctor
from despina_tools.commands.doctor_plan import DEFAULT_MODELS, describe_plan
from despina_tools.supervisor.platform_check import TENSORRT_REQUIREMENTS
from support.servers import DESPINA, ROOT

H100 = Driver((13, 0), (Gpu(0, "H100", (9, 0), 80 << 30),))


def test_it_reports_every_need_and_fails_only_for_a_fault():
    well = subprocess.run([DESPINA, "doctor"], capture_output=True, text=True)
    names = [line[6:21].strip() for line in well.stdout.splitlines() if line[0] != " "]
    assert names == ["Python", "Triton", "CPU kernels", "Driver", "Providers", "TensorRT", "Shared memory", "Cache"]
    assert well.returncode == 0 and "ok    Triton         2.51" in well.stdout
    ill = subprocess.run(
        [DESPINA, "doctor"], capture_output=True, text=True, env=os.environ | {"DESPINA_CACHE": "/dev/null/x"}
    )
    assert (ill.returncode, ill.stderr) == (1, "")
    assert "fault Cache          /dev/null/x cannot be written" in ill.stdout and "set DESPINA_CACHE" in ill.stdout


@pytest.mark.parametrize(
    ("check", "remedy"),
    [
        (lambda: doctor.driver(Driver(fault="no NVIDIA driver is installed")), "install NVIDIA's driver"),
        (lambda: doctor.driver(Driver((13, 0), fault="it sees no GPU")), "CUDA_VISIBLE_DEVICES"),
        (lambda: doctor.driver(H100), "Install PyTorch's default build"),
        (lambda: doctor.providers(H100), "pip install onnxruntime-gpu"),
        (lambda: doctor.tensorrt(H100), "pip install 'tensorrt-cu13>=11,<12'"),
        (doctor.gpu_kernels, "python3-dev"),
        (lambda: doctor.shared_memory(least=1 << 60), "--shm-size"),
        (lambda: doctor.cache(least=1 << 60), "DESPINA_CACHE"),
    ],
)
def test_each_lack_has_its_remedy(monkeypatch, check, remedy):
    monkeypatch.setattr(placement, "torch_cuda", lambda: None)
    monkeypatch.setattr(doctor, "find_compilers", list)
    monkeypatch.setenv("PATH", "")
    assert check().level == "note" and remedy in check().remedy


@pytest.mark.parametrize(
    "old", [Driver((12, 4), H100.gpus), Driver((13, 0), fault="it answers CUDA_ERROR_SYSTEM_DRIVER_MISMATCH")]
)
def test_a_driver_that_is_too_old_is_told_which_release_would_do(monkeypatch, old):
    monkeypatch.setattr(placement, "torch_cuda", lambda: 13)
    assert doctor.driver(old).remedy == "Update the host's NVIDIA driver to release 580 or later."


def test_it_plans_for_a_stated_gpu(capsys):
    assert doctor.doctor(["--gpu-memory", "24G"]) == 0
    chat, *_, images, everything = capsys.readouterr().out.partition("24.0 GiB free:")[2].splitlines()[2:]
    assert chat.split(None, 1)[1].strip() == "9.5 GiB  Alone, 14.5 GiB: 103 chats of 1,000 tokens"
    assert "7.0 GiB: 49 chats" in images and "take turns" in everything


def test_the_plan_for_a_stated_model_is_from_its_files(tiny):
    assert "Alone, 0.2 GiB" in list(describe_plan(24 << 30, str(tiny("qwen3"))))[1]
    assert "does not fit" in list(describe_plan(1 << 30, str(tiny("qwen3"))))[1]


def test_the_plan_is_for_composes_models():
    compose = (ROOT / "docker-compose.yml").read_text()
    assert all(f"{each.kind}=${{DESPINA_{each.kind.upper()}_MODEL:-{each.id}}}" in compose for each in DEFAULT_MODELS)


def test_a_tensorrt_that_does_not_import_is_told(monkeypatch):
    monkeypatch.setattr(doctor, "find_compilers", lambda: [Compiler("tensorrt", "11.0")])
    assert "tensorrt does not load: ModuleNotFoundError" in doctor.tensorrt(H100).found


def test_the_remedies_for_tensorrt_install_what_the_extras_do():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert all(extras[target] == [TENSORRT_REQUIREMENTS[target]] for target in TARGETS)
