"""Which GPU and runners a stage takes."""

import pytest

from despina_backends.core.options import DeviceOptions
from despina_backends.runtime import placement
from despina_backends.runtime.placement import Compiler, Driver, Gpu, find_driver
from despina_wire.errors import SetupError
from support.stand_in_driver import write_driver

GIB = 1 << 30
GPUS = (Gpu(0, "H100", (9, 0), 80 * GIB), Gpu(1, "RTX 4090", (8, 9), 24 * GIB), Gpu(2, "T4", (7, 5), 16 * GIB))
RTX, FULL = Compiler("tensorrt-rtx", "1.7"), Compiler("tensorrt", "11.0")


@pytest.fixture
def machine(monkeypatch):
    def place(gpus=GPUS, compilers=(FULL, RTX), torch_cuda=13, **options):
        driver = Driver((13, 0), gpus) if gpus else Driver(fault="no NVIDIA driver is installed")
        monkeypatch.setattr(placement, "find_driver", lambda: driver)
        monkeypatch.setattr(placement, "find_compilers", lambda: compilers)
        monkeypatch.setattr(placement, "torch_cuda", lambda: torch_cuda)
        return placement.place(DeviceOptions(checkpoint="", **options))

    return place


def test_the_drivers_answers_are_read_from_a_library_with_its_signatures(tmp_path):
    well, ill = (str(write_driver(tmp_path / str(status), status)) for status in (0, 100))
    gpus = tuple(Gpu(index, f"Card 1{index}", (8, 9), 24 * GIB) for index in range(2))
    assert find_driver(well) == Driver((13, 2), gpus)
    assert find_driver(ill).fault == "the NVIDIA driver answers CUDA_ERROR_NO_DEVICE"
    assert find_driver(f"{tmp_path}/none.so").fault == "no NVIDIA driver is installed"


@pytest.mark.parametrize(
    ("given", "device", "compiler", "precision", "note"),
    [
        ({}, "cuda:0", FULL, "bf16", ""),
        ({"device": "cuda:1", "compilers": [RTX]}, "cuda:1", RTX, "bf16", ""),
        ({"device": "cuda:2", "runner": "torch"}, "cuda:2", None, "fp16", ""),
        ({"compilers": [RTX]}, "cuda:0", None, "bf16", "no TensorRT for the H100 is installed"),
        ({"device": "cpu"}, "cpu", None, "fp32", ""),
        ({"gpus": ()}, "cpu", None, "fp32", ""),
        ({"precision": "int8"}, "cpu", None, "fp32", "int8 runs only on the CPU"),
        ({"torch_cuda": None}, "cpu", None, "fp32", "this build of PyTorch has no CUDA"),
        ({"torch_cuda": 14}, "cpu", None, "fp32", "PyTorch needs a driver for CUDA 14, and this one is for 13.0"),
    ],
)
def test_a_stage_takes_the_best_that_there_is_and_says_why_not_more(machine, given, device, compiler, precision, note):
    found = machine(**given)
    assert (found.device, found.compiler, found.torch_precision) == (device, compiler, precision)
    assert found.report("generate", "", "").note == note


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"device": "cuda:3"}, "Cannot run on cuda:3: the last GPU is cuda:2"),
        ({"device": "cuda", "gpus": ()}, "no NVIDIA driver is installed; .* Container Toolkit"),
        ({"device": "cuda", "torch_cuda": 14}, "this one is for 13.0; update the host's NVIDIA driver"),
        ({"device": "cuda", "precision": "int4"}, "int4 runs only on the CPU"),
        ({"runner": "tensorrt", "gpus": ()}, "demanded, but no NVIDIA driver"),
        ({"runner": "tensorrt", "compilers": []}, "demanded, but no TensorRT for the H100"),
    ],
)
def test_a_demand_that_cannot_be_met_is_refused(machine, given, cause):
    with pytest.raises(SetupError, match=cause):
        machine(**given)
