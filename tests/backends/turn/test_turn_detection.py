"""Silero VAD against its maker's own code, and Smart Turn's features against transformers'."""

import numpy as np
import onnx
import pytest
import torch
from transformers import WhisperFeatureExtractor

from despina_backends import registry
from despina_backends.turn.engine import TurnEngine
from despina_backends.turn.kind import SMART_TURN_FILE, TURN_DETECTION, DetectTurnOptions
from despina_backends.turn.models import SileroVad, SmartTurn
from despina_tools.settings import Settings
from despina_tools.supervisor.command_line import adapt_repository
from despina_tools.supervisor.repository import Repository, default_repository
from despina_wire.errors import RequestError
from despina_wire.packing import Blob
from despina_wire.turn import END_OF_TURN_SAMPLES, FRAME_SAMPLES, EndOfTurnRequest, VadRequest
from support.asr import MORNING, RATE, silence, spoken
from support.servers import ROOT

_LOUDNESS = """<ir_version: 9, opset_import: ["": 17]>
loudness (float[1, 80, 800] input_features) => (float logits) {
    mean = ReduceMean <keepdims = 0> (input_features)
    logits = Sigmoid(mean)
}"""


@pytest.fixture(scope="module")
def smart_turn(tmp_path_factory):
    """A graph with Smart Turn's input and output."""
    onnx.save(onnx.parser.parse_model(_LOUDNESS), (folder := tmp_path_factory.mktemp("smart")) / SMART_TURN_FILE)
    return folder


def test_the_vad_gives_sileros_probabilities_however_the_stream_is_cut():
    threads = torch.get_num_threads()
    from silero_vad import load_silero_vad

    torch.set_num_threads(threads)  # Its import changes them.
    samples = np.concatenate([silence(1), spoken(MORNING)])[: 96 * FRAME_SAMPLES].astype(np.float32)
    reference, vad, found, state = load_silero_vad(onnx=True), SileroVad(), [], b""
    expected = [reference(torch.from_numpy(frame), RATE).item() for frame in samples.reshape(96, -1)]
    for part in np.split(samples, np.array([1, 3, 40]) * FRAME_SAMPLES):
        probabilities, state = vad.run(part, state)
        found += probabilities
    assert found == pytest.approx(expected, abs=1e-4)
    assert max(found[:30]) < 0.1 and np.median(found[33:]) > 0.9
    with pytest.raises(RequestError, match="'state'"):
        vad.run(samples, state[1:])


def test_smart_turn_reads_whispers_features_of_the_last_eight_seconds(smart_turn):
    samples = spoken(MORNING)[: 2 * RATE].astype(np.float32)
    padded = np.pad(samples, (END_OF_TURN_SAMPLES - len(samples), 0))
    expected = WhisperFeatureExtractor(chunk_length=8)(padded, sampling_rate=RATE, do_normalize=True).input_features[0]
    model = SmartTurn(smart_turn / SMART_TURN_FILE)
    assert np.abs(model.features(samples) - expected).max() < 1e-3
    assert model.run(samples) == pytest.approx(1 / (1 + np.exp(-expected.mean())), abs=1e-4)


def test_a_checkpoint_of_smart_turn_adds_its_job(smart_turn):
    assert registry.kind_of(str(smart_turn)) is registry.kind_of("silero-vad") is TURN_DETECTION
    engine = TurnEngine(DetectTurnOptions(checkpoint=str(smart_turn)))
    assert engine.describe().more_jobs == ["end_of_turn"]
    engine.close()


@pytest.mark.parametrize(
    ("asked", "param"),
    [
        *((VadRequest(audio=Blob(bytes(size))), "audio") for size in (0, 1000, 513 * 1024)),
        (EndOfTurnRequest(audio=Blob(bytes(2))), "job"),
    ],
)
def test_a_bad_request_is_refused(asked, param):
    engine = TurnEngine(DetectTurnOptions())
    with pytest.raises(RequestError) as refusal:
        engine.submit(asked, None)
    engine.close()
    assert refusal.value.event.param == param


@pytest.mark.parametrize("folder", [default_repository(), ROOT / "tests/compatibility/released/model_repository"])
@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ([], [("silero-vad", False)]),
        (["chat", "speech"], []),
        (["chat", "transcription"], [("silero-vad", False)]),
        (["turn_detection", "transcription"], [("my/turn_detection", True)]),
    ],
)
def test_a_model_that_hears_gets_one_turn_detector_which_loads_on_first_use(folder, kinds, expected):
    repository = Repository(folder)
    adapt_repository(repository, Settings([f"my/{kind}" for kind in kinds]), [registry.KINDS_BY_NAME[k] for k in kinds])
    detectors = [model for model in repository.served_models() if "turn_detection" in model.jobs]
    assert [(model.id, model.loads_at_start) for model in detectors] == expected
