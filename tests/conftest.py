import os
from functools import cache

import huggingface_hub
import pytest
from hypothesis import settings

from despina_backends.asr.engine import load_whisper
from despina_backends.asr.kind import HearOptions
from despina_backends.core import hub as hub_client
from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.llm.models.config import TextModel
from despina_backends.llm.tokenizer import load_tokenizer
from despina_backends.runtime import builder
from despina_wire.errors import SetupError
from support.asr import TINY_WHISPER
from support.checkpoints import SMALL, load_reference, write_tiny
from support.hub import running_hub
from support.postgres import running_postgres
from support.servers import serving

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def graph_cache(tmp_path_factory):
    """A cache of its own, so that the tests see this code's graphs. Builds skip the seconds of a new process."""

    def build_here(what, build, target):
        try:
            build(target)
        except Exception as error:
            raise SetupError(f"Cannot build {what}: {error}.") from error

    os.environ["DESPINA_CACHE"] = str(tmp_path_factory.mktemp("cache") / "é")
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "build_in_child", build_here)
        yield


@pytest.fixture(scope="session")
def small():
    return find_checkpoint(SMALL)


@pytest.fixture(scope="session")
def tokenizer(small):
    return load_tokenizer(small)


@pytest.fixture(scope="session")
def text_model(small):
    return TextModel.read(small)


@pytest.fixture(scope="session")
def reference(small):
    return load_reference(small.folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny random checkpoint of a `model_type`."""
    return cache(lambda kind: write_tiny(kind, tmp_path_factory.mktemp("tiny") / kind))


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    """The same, for a vision-language model."""
    from support.vision_checkpoints import write_tiny_vlm

    return cache(lambda kind: write_tiny_vlm(kind, tmp_path_factory.mktemp("tiny") / kind))


@pytest.fixture(scope="session")
def tiny_omni(tmp_path_factory):
    """And for an omni model, with or without its talker."""
    from support.omni_checkpoints import write_tiny_omni

    return cache(lambda kind, talker=True: write_tiny_omni(kind, tmp_path_factory.mktemp("tiny") / kind, talker))


@pytest.fixture(scope="session")
def mute_omni(tiny_omni):
    return lambda kind: tiny_omni(kind, False)


@pytest.fixture(scope="session")
def tiny_pipeline(tmp_path_factory):
    """And for a diffusers pipeline."""
    from support.diffusion_checkpoints import write_tiny_pipeline

    return cache(lambda kind: write_tiny_pipeline(kind, tmp_path_factory.mktemp("pipelines") / kind))


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory):
    """Gives a folder, and sentence-transformers' reading of it."""
    from support.embedders import write_embedder

    def write(kind):
        folder = tmp_path_factory.mktemp("embedders") / kind
        return folder, write_embedder(folder, kind, "lasttoken" if kind == "qwen3" else "mean")

    return cache(write)


@pytest.fixture(scope="session")
def server():
    """SmolLM2-135M in fp32, where every way to run a request must give the same tokens."""
    with serving(SMALL, "--precision", "fp32") as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def sine_voice(tmp_path_factory):
    """A folder with a voice that speaks in sine tones."""
    from support.tts import write_sine_voice

    write_sine_voice((folder := tmp_path_factory.mktemp("voices") / "hum") / "hum.onnx")
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback. Once it publishes, this process uses it with an empty cache, and does not wait long for it."""

    def use():
        template = f"{running.url}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", running.url)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", running.url)
        monkeypatch.setattr(hub_client, "_PAUSES", (0, 0, 0))
        monkeypatch.setattr(hub_client, "_ANSWER_SECONDS", 1)

    with running_hub(use) as running:
        yield running
        hub_client._listing.cache_clear()


@pytest.fixture(scope="session")
def lora(tiny_pipeline, tmp_path_factory):
    from support.diffusion_checkpoints import write_lora

    return cache(lambda kind, seed=0: write_lora(tiny_pipeline(kind), tmp_path_factory.mktemp("loras"), seed))


@pytest.fixture(scope="session")
def voices(tmp_path_factory):
    """A folder of voices, of which `calm` comes first."""
    from support.tts import write_noiseless_voice, write_sine_voice

    folder = tmp_path_factory.mktemp("voices") / "vozes-é"
    for name in ("deeper/zumbão", "hum", "torn"):
        write_sine_voice(folder / f"{name}.onnx")
    (folder / "torn.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    write_sine_voice(folder / "mandarin.onnx", "cmn")
    write_noiseless_voice(folder / "calm.onnx")
    return folder


@pytest.fixture(scope="session")
def whisper_folder():
    return find_checkpoint(TINY_WHISPER).folder


@pytest.fixture(scope="session")
def long(tmp_path_factory):
    """A tiny model whose replies can go on for minutes."""
    return write_tiny("qwen3", tmp_path_factory.mktemp("models") / "long", max_position_embeddings=8192)


@pytest.fixture(scope="session")
def whisper(graph_cache, whisper_folder):
    """In 8 bits, as it is served by default."""
    return load_whisper(HearOptions(checkpoint=str(whisper_folder)))
