import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from despina_backends.asr import alignment as words
from despina_backends.asr.engine import load_whisper
from despina_backends.asr.features import log_mel
from despina_backends.asr.kind import HearOptions
from despina_backends.asr.model import Decoder
from despina_backends.asr.transcriber import Transcriber
from despina_wire.asr import TranscriptionParams
from despina_wire.errors import RequestError, SetupError
from support.asr import EVENING, MORNING, RATE, spoken, windows_of, word_error


def load_reference(folder):
    return WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).eval()


def features_of(samples, num_mels=80):
    return WhisperFeatureExtractor(num_mels)(samples, sampling_rate=RATE, return_tensors="pt").input_features


@pytest.fixture(scope="module")
def exact(whisper_folder):
    return load_whisper(HearOptions(checkpoint=str(whisper_folder), precision="fp32"))


@pytest.fixture(scope="module")
def original(whisper_folder):
    return load_reference(whisper_folder)


@pytest.mark.parametrize("seconds", [0.3, 29.99, 30])
def test_features_match(whisper, seconds):
    samples = np.resize(spoken(MORNING), round(seconds * RATE))
    np.testing.assert_allclose(log_mel(samples, whisper.mel_filters).T, features_of(samples)[0], atol=2e-4)


@pytest.mark.parametrize(
    "params", [{}, {"language": "en", "prompt": "A walk with Anneliese."}, {"language": "nl", "translate": True}]
)
def test_tokens_match_in_fp32(exact, original, whisper_folder, params):
    samples = np.concatenate([spoken(MORNING), spoken(EVENING)])
    options = {"language": params.get("language"), "task": "translate" if "translate" in params else "transcribe"}
    if "prompt" in params:
        options["prompt_ids"] = AutoTokenizer.from_pretrained(whisper_folder).get_prompt_ids(params["prompt"], "pt")
    expected = original.generate(features_of(samples), return_timestamps=True, **options)[0].tolist()
    assert [each for window in windows_of(exact, samples, **params) for s in window.segments for each in s.tokens] == (
        expected
    )


def test_the_language_is_detected_alike(exact, original):
    """The test voice speaks only English, and Whisper takes bursts of noise for Nynorsk."""
    time = np.arange(8 * RATE) / RATE
    samples = (np.random.default_rng(0).normal(size=len(time)) / 10 * (time % 1 < 0.3)).astype(np.float32)
    encoded = exact.encode(log_mel(samples, exact.mel_filters))
    language, _ = Transcriber(exact, TranscriptionParams(), lambda: None)._detect_language(encoded)
    assert language != "en"
    assert exact.tokenizer.languages[language] == original.detect_language(features_of(samples)).item()


def test_eight_bits_stay_near_fp32(whisper, exact):
    features, sot_sequence = log_mel(spoken(MORNING), exact.mel_filters), exact.tokenizer.sot_sequence("en", False)
    rounded, full = (
        torch.tensor(Decoder(each, each.encode(features)).logits_after(sot_sequence)).log_softmax(0)
        for each in (whisper, exact)
    )
    assert 0 < (full.exp() * (full - rounded)).sum() < 0.02


@pytest.mark.parametrize("seconds", [1, 5, 29.4, 30])
def test_pooled_padding_stays_near_the_whole_window(exact, seconds):
    features = log_mel(np.resize(spoken(MORNING), int(seconds * RATE)), exact.mel_filters)
    prompt = [*exact.tokenizer.sot_sequence("en", False), exact.tokenizer.no_timestamps]
    pooled, whole = (
        torch.tensor(Decoder(exact, exact.encode(features, pools)).logits_after(prompt)).log_softmax(0)
        for pools in (True, False)
    )
    assert (whole.exp() * (whole - pooled)).sum() < 0.05
    assert torch.equal(pooled, whole) == (seconds == 30)


def test_four_bits_are_understood_without_our_kernels(whisper_folder, monkeypatch):
    monkeypatch.setenv("DESPINA_KERNELS", "off")
    (window,) = windows_of(load_whisper(HearOptions(checkpoint=str(whisper_folder), precision="int4")), spoken(MORNING))
    assert word_error("".join(segment.text for segment in window.segments), MORNING) < 0.2


def test_the_warping_path_matches():
    scores = np.random.default_rng(0).normal(size=(12, 90))
    rows, places = _dynamic_time_warping(-scores)
    assert words._entries(scores).tolist() == places[np.diff(rows, prepend=-1) > 0].tolist()


def write_random(folder, whisper_folder, *, is_multilingual, mels):
    """Shaped as large-v3 is, with one more language; or as the English-only models are, with one token less."""
    tokenizer = json.loads((whisper_folder / "tokenizer.json").read_bytes())
    vocabulary, added = tokenizer["model"]["vocab"], [each["content"] for each in tokenizer["added_tokens"]]
    if is_multilingual:
        added.insert(added.index("<|translate|>"), "<|yue|>")
        added[added.index("<|nocaptions|>")] = "<|nospeech|>"
    else:
        del vocabulary[next(piece for piece, index in vocabulary.items() if index == 50256)]
        vocabulary["<|endoftext|>"] = 50256
    first = vocabulary["<|endoftext|>"]
    tokenizer["added_tokens"] = [
        tokenizer["added_tokens"][0] | {"id": first + index, "content": content} for index, content in enumerate(added)
    ]
    torch.manual_seed(0)
    sizes = {"encoder_layers": 2, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 4}
    config = WhisperConfig(
        vocab_size=first + len(added), num_mel_bins=mels, d_model=64, encoder_ffn_dim=96, decoder_ffn_dim=96, **sizes
    )
    model = WhisperForConditionalGeneration(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.half().save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.mark.parametrize(
    ("is_multilingual", "mels", "sot_sequence", "first_timestamp"),
    [(True, 128, [50258, 50259, 50360], 50365), (False, 80, [50257], 50363)],
)
def test_other_checkpoints_match(
    tmp_path, whisper_folder, monkeypatch, is_multilingual, mels, sot_sequence, first_timestamp
):
    monkeypatch.setenv("DESPINA_KERNELS", "off")
    folder, samples = (
        write_random(tmp_path, whisper_folder, is_multilingual=is_multilingual, mels=mels),
        spoken(MORNING),
    )
    model = load_whisper(HearOptions(checkpoint=str(folder), precision="fp32"))
    assert model.tokenizer.sot_sequence("en", False) == sot_sequence
    assert model.tokenizer.first_timestamp == first_timestamp
    assert ("yue" in model.tokenizer.languages) == is_multilingual
    decoder = Decoder(model, model.encode(log_mel(samples, model.mel_filters)))
    logits = [decoder.logits_after(each) for each in (sot_sequence, [7], [900])]
    with torch.inference_mode():
        read = torch.tensor([[*sot_sequence, 7, 900]])
        expected = load_reference(folder)(features_of(samples, mels), decoder_input_ids=read).logits[0, -3:]
    np.testing.assert_allclose(logits, expected, atol=2e-3)
    impossible = [{"with_words": True}, *([] if is_multilingual else [{"translate": True}, {"language": "de"}])]
    for params in impossible:
        with pytest.raises(RequestError):
            Transcriber(model, TranscriptionParams(**params), lambda: None)


def test_another_models_tokenizer_is_refused(tmp_path, whisper_folder, small):
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(whisper_folder / name)
    shutil.copyfile(small.folder / "tokenizer.json", tmp_path / "tokenizer.json")
    with pytest.raises(SetupError, match="not Whisper's"):
        load_whisper(HearOptions(checkpoint=str(tmp_path)))
