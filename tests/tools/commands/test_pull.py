"""What `despina pull` leaves behind is all that `despina serve` needs."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from despina_backends.core.progress import download_bar
from despina_tools.commands.pull import pull
from despina_tools.supervisor.repository import default_repository
from despina_wire.errors import SetupError
from support.checkpoints import write_adapter
from support.servers import DESPINA, free_port, serving
from support.tts import listen, pitch, write_kokoro, write_sine_voice


@pytest.fixture
def environment(hub, tmp_path):
    return os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub-cache")}


def run_pull(environment, *arguments):
    return subprocess.run([DESPINA, "pull", *map(str, arguments)], env=environment, capture_output=True, timeout=500)


def entries():
    return {path.parent: path.stat().st_ino for path in Path(os.environ["DESPINA_CACHE"]).glob("*/*/key.json")}


@pytest.mark.slow
def test_a_copy_of_what_was_pulled_serves_with_no_download_and_no_build(hub, environment, tiny, tmp_path):
    hub.publish(tiny("qwen3"))
    write_adapter(tiny("qwen3"), tmp_path / "adapter", 0)
    flags = ["--precision", "fp32", "--draft-model", "some/draft", "--lora", f"tuned={tmp_path / 'adapter'}"]
    arguments = ["some/model", write_kokoro(tmp_path / "kokoro", af_heart=1000), *flags]
    result = run_pull(environment, *arguments)
    shown = (result.stdout + result.stderr).decode()
    assert result.returncode == 0, shown
    for line in ("Pulled some/model", "Pulled kokoro", "some/draft: model.safetensors:", "decoder for some/draft"):
        assert line in shown
    assert "\r" not in shown

    for blob in (tmp_path / "hub-cache").glob("*/blobs/*"):  # As `tar` and an image's layer leave them.
        os.utime(blob, (int(blob.stat().st_mtime),) * 2)
    hub.asked.clear()
    pulled = entries()
    with serving(*arguments, env=environment) as server:
        assert server.complete(model="tuned").json()["usage"]["completion_tokens"] == 8
        speech = server.client.audio.speech.create(model="kokoro", input="Hello.", voice="alloy")
        assert round(pitch(listen(speech.content)[0]), -2) == 1000
        assert not hub.asked and entries().items() <= pulled.items() and "Building" not in server.log


@pytest.mark.slow
def test_a_repository_gets_its_lazy_models_and_allowed_voices(hub, environment, tmp_path):
    names, index = ["en_US-ljspeech-medium", "en_US-john-medium", "de_DE-eins-low", "fr_FR-un-low"], {}
    for name in names:
        write_sine_voice(tmp_path / "hub" / f"{name}.onnx")
        index[name] = {"num_speakers": 1, "files": {f"{name}.onnx": {}}}
    (tmp_path / "hub" / "voices.json").write_text(json.dumps(index))
    hub.publish(tmp_path / "hub")
    for name in ("control", "speak", "speech"):
        shutil.copytree(default_repository() / name, tmp_path / "repository" / name)
    result = run_pull(environment, "--model-repository", tmp_path / "repository", "--allowed-voices", "de_*")
    assert result.returncode == 0, result.stderr
    assert {path.stem for path in (tmp_path / "hub-cache").glob("*/snapshots/*/*.onnx")} == set(names[:3])


@pytest.mark.slow
def test_failures_are_named_and_the_others_are_pulled(environment, sine_voice, tmp_path):
    absent, mute = tmp_path / "absent", write_kokoro(tmp_path / "mute")
    result = run_pull(environment, absent, mute, sine_voice, "--draft-model", "some/draft", "--device", "absent=cpu")
    first, second, last = result.stderr.decode().splitlines()
    assert f"Cannot pull {absent}: " in first and "is not a folder" in first
    assert "Cannot pull mute: " in second and "has no voices" in second
    assert (result.returncode, last) == (1, f"despina: Not pulled: {absent}, mute.")
    assert b"Pulled hum" in result.stdout


@pytest.mark.slow
def test_a_remote_model_needs_neither_its_weights_nor_its_engine(hub, environment, tiny):
    hub.publish(tiny("qwen3"))
    result = run_pull(environment, "some/model", "--engine-url", f"http://127.0.0.1:{free_port()}")
    assert result.returncode == 0, result.stderr
    assert {"tokenizer.json", "model.safetensors"} & {Path(path).name for path in hub.asked} == {"tokenizer.json"}


def test_a_frontend_has_nothing_to_pull():
    with pytest.raises(SetupError, match="pull where Triton runs"):
        pull(["--frontend-only", "--triton-port", "8001"])


def test_a_log_gets_whole_lines_and_counts_each_byte_once(capsys):
    with download_bar("some/model", "weights")(total=9_000_000) as bar:
        for _ in range(9):
            bar.update_transfer(1_000_000)
            bar.update(1_000_000)
    assert capsys.readouterr().err == "some/model: weights: 0 of 9 MB\nsome/model: weights: 9 of 9 MB\n"
