"""Models that share a GPU give way to each other, and no request is lost."""

import asyncio
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import AsyncMock

import pytest

from despina_backends.core.kind import GIB, KVPool, Prepared
from despina_backends.core.sharing import ROSTER_VARIABLE
from despina_tools.supervisor import gpu_sharing, model_store
from despina_tools.supervisor.model_store import ModelStore
from despina_tools.supervisor.repository import Repository, default_repository
from despina_tools.supervisor.residency import Residency
from despina_wire.catalogue import Lease, StageLoad
from despina_wire.errors import RequestError
from despina_wire.events import Described
from support.checkpoints import write_tiny
from support.servers import serving, wait_until
from support.stand_in_driver import write_driver

SIZES = {"chat": 10, "vision": 7, "images": 6, "transcription": 3, "embeddings": 2}
"""In GiB. Vision needs 1 more to work, and images 2."""


class Gpu:
    """The real residency and store, over a Triton that loads at once."""

    def __init__(self, monkeypatch, gib):
        self.repository, self.loads, self.foreign_gib = Repository(default_repository()), [], 0
        self.store, self.compiled = ModelStore(self.repository), None
        loader = AsyncMock(resident_bytes=lambda _: 0, process_ids=lambda _: [])
        loader.load.side_effect = lambda name, _: self.loads.append(name)
        loader.load_joined.side_effect = "+".join
        loader.describe.return_value = Described(0, "torch", "bf16")
        self.residency = Residency(loader, self.store, None)

        async def prepare(source, _jobs, _parameters, defers=False):
            name = next(model.ensemble for model in self.store.models.values() if model.id == source)
            pool = KVPool("cuda:0", GIB, 9 * GIB, 72 * GIB) if name in ("chat", "vision") else None
            if self.compiled and not defers:
                self.free_while_compiling = await free("cuda:0")
                await self.compiled.wait()
            needs_compiling = bool(self.compiled) and defers
            return Prepared(source, 0, {"cuda:0": SIZES[name] * GIB}, pool, needs_compiling=needs_compiling)

        async def free(_):
            taken = sum(SIZES[name] + (self.pool_gib if name == "chat" else 0) for name in self.loaded)
            return int((gib - self.foreign_gib - taken) * GIB)

        monkeypatch.setattr(model_store, "prepare", prepare)
        monkeypatch.setattr(model_store, "free_gpu_bytes", free)

    @property
    def loaded(self):
        return {name for name, model in self.store.models.items() if model.state == "loaded"}

    @property
    def pool_gib(self):
        return int(self.repository.entries["generate"].get("kv_cache_mb")) / 1024

    async def granted(self, request, *names):
        """Whether it is, once the supervisor has done all that it can."""
        for _ in range(300):
            answer = self.residency.grant(Lease(request, list(names)))
            await asyncio.sleep(0)
        return bool(answer)

    async def use(self, *names):
        assert await self.granted("once", *names)
        await self.granted("once")


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.setenv(ROSTER_VARIABLE, str(tmp_path / "roster.json"))
    for name in ("_BUSY_SECONDS", "_POLL_SECONDS", "_LONGEST_TURN"):
        monkeypatch.setattr(gpu_sharing, name, 0)
    with asyncio.Runner() as runner:
        yield lambda gib, story: runner.run(story(Gpu(monkeypatch, gib)))


def test_a_large_gpu_restarts_its_chat_model_once_for_all_the_others(gpu):
    async def story(card):
        await card.use("chat")
        assert card.pool_gib == 70 and card.store.shares_gpus
        for name in ("embeddings", "transcription", "images"):
            await card.use(name)
        assert card.loads == ["chat", "embeddings", "chat", "transcription", "images"] and card.pool_gib == 49

    gpu(80, story)


def test_a_busy_model_finishes_its_requests_and_new_ones_wait(gpu):
    async def story(card):
        assert await card.granted("running", "chat")
        assert not await card.granted("picture", "images") and not await card.granted("late", "chat")
        assert await card.granted("running", "chat") and card.loaded == {"chat"}
        await card.granted("running")
        assert await card.granted("picture", "images") and not await card.granted("late", "chat")
        await card.granted("picture")
        assert await card.granted("late", "chat") and card.loads == ["chat", "images", "chat"]

    gpu(16, story)


def test_a_busy_model_has_its_turn_and_is_left_alone_if_the_other_request_leaves(gpu, monkeypatch):
    async def story(card):
        monkeypatch.setattr(gpu_sharing, "_LONGEST_TURN", 60)
        assert await card.granted("running", "chat") and not await card.granted("picture", "images")
        assert await card.granted("within the turn", "chat")
        card.residency._gpus._turn_ends_at = 0
        await card.granted("picture", "images")
        assert not await card.granted("late", "chat")
        await card.granted("picture")
        assert await card.granted("late", "chat") and card.loads == ["chat"]
        assert (card.store.models["images"].state, card.store.models["images"].failure) == ("unloaded", "")

    gpu(16, story)


def test_the_models_of_one_request_load_together_or_it_is_refused(gpu):
    async def story(card):
        await card.use("images")
        await card.use("transcription", "chat")
        assert card.loaded == {"transcription", "chat"}
        with pytest.raises(RequestError, match="need 19456 MiB of cuda:0 together, and it has 16384 MiB"):
            await card.use("chat", "images")

    gpu(16, story)


def test_a_refused_request_evicts_none_and_is_served_once_another_program_has_left(gpu):
    async def story(card):
        await card.use("chat", "images")
        card.foreign_gib = 10
        await card.use("embeddings")
        for _ in range(2):  # By the last measurement, and then by a new one.
            with pytest.raises(RequestError, match="together"):
                await card.use("chat", "images")
            assert card.loaded == {"images", "embeddings"}
            card.residency._gpus._measured_at["cuda:0"] -= gpu_sharing._MEASURED_SECONDS
        card.foreign_gib = 0
        await card.use("chat", "images")

    gpu(24, story)


def test_a_cache_grows_back_when_sequences_wait_and_the_others_are_no_longer_used(gpu, monkeypatch):
    async def story(card):
        await card.use("chat", "images")
        chat, sizes = card.store.models["chat"], []
        for recent_seconds, waiting in ((120, 1), (0, 0), (0, 1)):
            monkeypatch.setattr(gpu_sharing, "_RECENT_SECONDS", recent_seconds)
            chat.loads = [StageLoad("generate", 9, 8, waiting)]
            await card.residency._gpus.grow(chat)
            await card.use("chat")
            sizes.append(card.pool_gib)
        assert sizes == [4, 4, 12] and card.loaded == {"chat"}

    gpu(22, story)


@pytest.mark.parametrize(("gib", "chats_meanwhile"), [(22, True), (16, False)])
def test_an_engine_is_compiled_in_its_own_room_and_chat_goes_on_if_it_fits(gpu, gib, chats_meanwhile):
    async def story(card):
        await card.use("chat")
        card.compiled = asyncio.Event()
        assert await card.granted("running", "chat") and not await card.granted("picture", "images")
        await card.granted("running")
        assert await card.granted("late", "chat") == chats_meanwhile
        assert min(card.free_while_compiling, await card.store.free_bytes("cuda:0")) >= 8 * GIB
        await card.granted("late")
        card.compiled.set()
        assert await card.granted("picture", "images") and card.loads.count("chat") == 2

    gpu(gib, story)


def test_another_programs_memory_counts_and_a_model_that_can_never_fit_evicts_none(gpu):
    async def story(card):
        await card.use("embeddings")
        card.foreign_gib = 5
        await card.use("transcription")
        assert card.loaded == {"transcription"}
        with pytest.raises(RequestError, match="needs about 10240 MiB of cuda:0, which has 9216 MiB"):
            await card.use("chat")
        assert card.loaded == {"transcription"}

    gpu(9, story)


def test_free_memory_is_asked_of_the_driver(tmp_path):
    def ask(status):
        environment = {"LD_LIBRARY_PATH": str(write_driver(tmp_path / str(status), status).parent)}
        command = [sys.executable, "-m", model_store.cuda_context.__name__, "1"]
        return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

    assert int(ask(0)) == 11 * GIB and "answers CUDA_ERROR_NO_DEVICE" in ask(100)


def with_a_second_chat(folder):
    """The default repository, with an ensemble `chat--b` that loads on first use."""
    shutil.copytree(default_repository(), folder)
    for name in ("chat", "prompt", "generate"):
        config = shutil.copytree(folder / name, folder / f"{name}--b") / "config.pbtxt"
        config.write_text(re.sub(r'(model_name: "\w+)', r"\1--b", config.read_text()))
    with (folder / "chat--b/config.pbtxt").open("a") as file:
        file.write('parameters { key: "load", value { string_value: "on_first_use" } }')
    return folder


@pytest.mark.slow
def test_a_server_shrinks_a_cache_and_takes_turns_with_no_failed_request(tiny_embedder, tmp_path):
    """With a stated size, the CPU stands for a GPU. A language model counts as 2 GiB, and an embedder as 1."""

    def loaded():
        return {model.id for model in server.client.models.list() if model.state == "loaded"}

    def pools():
        return [int(size) for size in re.findall(r"a: its KV cache may take (\d+) MiB", server.log)]

    def keep_asking(model, until):
        texts, started = set(), time.monotonic()
        while not until():
            assert time.monotonic() - started < 500
            texts.add(server.complete(model=model).json()["choices"][0]["text"])
        return texts

    # A context takes 8.25 MiB of KV cache.
    wide = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128, "num_hidden_layers": 2}
    (tmp_path / "b").symlink_to(write_tiny("llama", tmp_path / "a", **wide))
    models = {"chat": tmp_path / "a", "chat--b": tmp_path / "b", "embeddings": tiny_embedder("bert")[0]}
    flags = [f"--checkpoint={name}={folder}" for name, folder in models.items()]
    flags += ["--model-repository", with_a_second_chat(tmp_path / "repository"), "--gpu-memory", f"{3072 + 55}M"]
    flags += ["--precision", "fp16", "--device", "cpu", "--threads", 1, "--context-length", 512, "--max-sequences", 8]
    flags += ["--runner", "onnxruntime", "--prefix-cache-mb", 0]  # A smaller pool would go to torch.
    with serving(*flags) as server, ThreadPoolExecutor(2) as clients:
        answer = {server.complete(model="a").json()["choices"][0]["text"]}
        chat = clients.submit(keep_asking, "a", lambda: pools()[1:])
        assert server.http.post("/v1/embeddings", json={"input": "A fox"}).status_code == 200
        assert chat.result() == answer and wait_until(lambda: loaded() == {"a", "bert"})
        assert pools()[0] == 66 and 30 < pools()[1] < 55

        chats = [clients.submit(keep_asking, "a", lambda: "Unloading 'b'" in server.log)]
        chats.append(clients.submit(keep_asking, "b", lambda: "b" in loaded()))
        wait_until(lambda: "Unloading 'a', to make room on the GPU for 'b'" in server.log)
        assert server.status() == 200
        assert [chat.result() for chat in chats] == [answer, answer]
        assert len(loaded() & {"a", "b"}) == 1 and sum(name.startswith("generate") for name in server.stages()) == 1
        assert server.metric("despina_model_deaths_total") == 0 and "Traceback" not in server.log
