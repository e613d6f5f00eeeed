"""The checked-in repository, with smaller checkpoints: models load on first use, and work together."""

import base64
import shutil

import openai
import pytest
import tritonclient.grpc as triton

from support.asr import MORNING, TINY_WHISPER, words_of
from support.checkpoints import SMALL
from support.classifiers import RERANKER
from support.embedders import MINILM
from support.media import data_uri, saved
from support.servers import ROOT, serving, user, wait_until
from support.tts import write_noiseless_voice
from support.vision import SMOLVLM, disc
from support.vision_checkpoints import write_tiny_vlm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("many")


@pytest.fixture(scope="module")
def many(folder):
    """The vision model's folder does not exist yet."""
    (folder / "voices").mkdir()
    write_noiseless_voice(folder / "voices" / "en_US-steady-medium.onnx")
    changes = {
        "HuggingFaceTB/SmolLM2-360M-Instruct": SMALL,
        "openai/whisper-base": TINY_WHISPER,
        "rhasspy/piper-voices": str(folder / "voices"),
        SMOLVLM: str(folder / "vlm"),
    }
    for config in shutil.copytree(ROOT / "model_repository", folder / "models").glob("*/config.pbtxt"):
        for old, new in changes.items():
            config.write_text(config.read_text().replace(old, new))
    with serving("--model-repository", folder / "models") as running:
        running.first_states = states(running)
        yield running
        assert "Traceback" not in running.log


def states(server):
    return {model.id: model.state for model in server.client.models.list()}


def speak(server, text):
    return server.client.audio.speech.create(model="tts-1", voice="alloy", input=text).content


def hear(server, sound):
    return server.client.audio.transcriptions.create(model="whisper-1", file=("sound", sound)).text


def test_only_chat_loads_at_the_start(many):
    waiting = dict.fromkeys(
        [MINILM, RERANKER, TINY_WHISPER, "voices", "vlm", "SimianLuo/LCM_Dreamshaper_v7", "silero-vad"], "unloaded"
    )
    assert many.first_states == {SMALL: "loaded"} | waiting
    assert len(many.client.embeddings.create(model="text-embedding-3-small", input="Hi").data[0].embedding) == 384
    assert states(many)[MINILM] == "loaded"
    assert "CUDA" not in many.log


def test_speech_is_transcribed_back_to_its_words(many):
    assert words_of(hear(many, speak(many, MORNING))) == words_of(MORNING)


def test_a_spoken_question_gets_the_right_spoken_answer_from_the_stages_that_were_loaded(many):
    question = speak(many, "What is the capital of France?")
    assert "france" in words_of(hear(many, question))
    before = many.stages()
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(question).decode(), "format": "mp3"}}
    reply = many.client.chat.completions.create(
        model="default",
        messages=user([part]),
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "wav"},
        temperature=0,
        max_tokens=12,
        extra_body={"return_stage_metrics": True},
    )
    assert "paris" in words_of(hear(many, base64.b64decode(reply.choices[0].message.audio.data)))
    passed = [stage["name"] for stage in reply.model_extra["metrics"]["stage_metrics"]]
    assert passed == ["hear", "prompt", "generate", "speak"]
    assert many.stages() == before
    assert triton.InferenceServerClient(many.triton).is_model_ready("transcription--then--chat--then--speech")


def test_a_model_that_cannot_load_says_why_and_loads_once_it_is_mended(many, folder):
    shown = user([{"type": "image_url", "image_url": {"url": data_uri(saved(disc("red")))}}])
    with pytest.raises(openai.InternalServerError, match="vlm' is not a folder") as caught:
        many.client.chat.completions.create(model="default", messages=shown, stream=True)
    assert caught.value.status_code == 503
    assert "is not a folder" in many.client.models.retrieve("vlm").failure
    assert many.chat().status_code == many.http.get("/health/ready").status_code == 200

    write_tiny_vlm("qwen2_vl", folder / "vlm")
    wait_until(lambda: many.chat(messages=shown).status_code == 200)
    assert states(many)["vlm"] == "loaded"

    shown[0]["content"].append({"type": "input_audio", "input_audio": {"data": data_uri(speak(many, MORNING))}})
    spoken = {"modalities": ["text", "audio"], "audio": {"voice": "alloy"}, "return_stage_metrics": True}
    passed = many.chat(messages=shown, **spoken).json()["metrics"]["stage_metrics"]
    assert [stage["name"] for stage in passed] == ["hear", "prompt", "see", "generate", "speak"]
