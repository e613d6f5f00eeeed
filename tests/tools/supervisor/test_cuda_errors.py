"""A stage whose CUDA context is ruined is replaced, and one that only ran out of memory is not.

The stages and their libraries are real. A stand-in driver has the context, and each forward pass fails as it says.
"""

import shutil

import pytest

from despina_tools.supervisor.repository import default_repository
from support.servers import is_gone, serving, wait_until
from support.stand_in_driver import write_driver

pytestmark = pytest.mark.slow

ILLEGAL_ADDRESS, OUT_OF_MEMORY = 700, 2
_FAILING = """
import ctypes, os, pathlib, onnxruntime, torch

folder = pathlib.Path({folder!r})
status = ctypes.c_int.in_dll(ctypes.CDLL(str(folder / "libcuda.so.1")), "context_status")

def failing(function):
    def call(*arguments, **options):
        if (order := folder / str(os.getpid())).exists():
            status.value = int(order.read_text())
            raise RuntimeError("It failed in words that tell nothing")
        return function(*arguments, **options)
    return call

torch.nn.functional.linear = failing(torch.nn.functional.linear)
onnxruntime.InferenceSession.run = failing(onnxruntime.InferenceSession.run)
"""


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    """A file here that is named after a process has the status that its passes fail with."""
    return write_driver(tmp_path_factory.mktemp("driver")).parent


@pytest.fixture(scope="module")
def faulty(tiny, tiny_embedder, orders, tmp_path_factory):
    repository = shutil.copytree(default_repository(), tmp_path_factory.mktemp("faulty") / "repository")
    for stage in ("generate", "embed"):
        with (repository / stage / "1/model.py").open("a") as file:
            file.write(_FAILING.format(folder=str(orders)))
    flags = ["--model-repository", repository, "--runner", "torch", "--device", "cpu", "--threads", 1]
    with serving(tiny("qwen3"), tiny_embedder("bert")[0], *flags) as server:
        yield server


REQUESTS = {
    "generate": lambda server: server.complete(),
    "embed": lambda server: server.http.post("/v1/embeddings", json={"input": "A fox"}),
}


@pytest.mark.parametrize("stage", REQUESTS)
def test_only_a_sticky_error_ends_the_stage(faulty, orders, stage):
    ask, before, deaths = REQUESTS[stage], faulty.stages(), faulty.metric("despina_model_deaths_total")
    order = orders / str(before[stage].pid)
    order.write_text(str(OUT_OF_MEMORY))
    assert [ask(faulty).status_code for _ in range(3)] == [500] * 3
    order.unlink()
    assert ask(faulty).status_code == 200

    order.write_text(str(ILLEGAL_ADDRESS))
    assert ask(faulty).status_code in (500, 503)
    wait_until(lambda: faulty.status() == 503, 30)
    assert is_gone(before[stage])
    assert all(other(faulty).status_code == 200 for other in REQUESTS.values() if other is not ask)
    wait_until(lambda: faulty.status() == 200)
    assert ask(faulty).status_code == 200 and faulty.metric("despina_model_deaths_total") == deaths + 1
    assert f"The stage '{stage}' met CUDA_ERROR_ILLEGAL_ADDRESS on cuda:1" in faulty.log
