"""Each vocoder, streamed, against transformers' on all the codes at once."""

from functools import cache

import numpy as np
import pytest
import torch

from despina_backends.core.checkpoint import SPEAKERS_FILE, Checkpoint
from despina_backends.omni.vocoder.base import Chunking
from despina_backends.omni.vocoder.engine import VocodeEngine
from despina_backends.omni.vocoder.spec import VocodeOptions, prepare_vocoder, vocoder_specs
from despina_backends.runtime import builder
from despina_backends.runtime.exports import Export, find_plan
from despina_backends.runtime.placement import find_compilers
from despina_wire.errors import SetupError
from support.cuda_provider import assert_runs_on_cuda
from support.omni_checkpoints import FAMILIES, SPEAKERS, load_omni, write_tiny_omni
from support.vocoders import correlation, reference_sound, streamed_sound

QWEN3, QWEN25 = FAMILIES
SEED = 7
LONG = {QWEN3: 41, QWEN25: 101}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def builds_here(monkeypatch):
    """A child would import transformers anew for each graph."""
    monkeypatch.setattr(builder, "build_in_child", lambda _, build, folder: build(folder))


def open_vocoder(folder, precision=None):
    engine = VocodeEngine(VocodeOptions(checkpoint=str(folder), device="cpu", precision=precision, threads=2))
    engine.close()
    return engine.vocoder


def some_frames(vocoder, count):
    return np.random.default_rng(count).integers(vocoder.codebook_size, size=(count, vocoder.num_codebooks))


def sound_of(vocoder, frames, pace, speaker=""):
    return np.concatenate(list(streamed_sound(vocoder, frames, pace, speaker, SEED)))


@pytest.fixture(scope="module")
def reference(tiny_omni):
    load = cache(lambda family: load_omni(tiny_omni(family)))
    sound = cache(lambda family, frames, speaker: reference_sound(load(family), frames, speaker, SEED))
    return lambda family, frames, speaker=1: sound(family, tuple(map(tuple, frames)), SPEAKERS[family][speaker])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_is_loud_and_depends_on_the_codes(tiny_omni, reference, family):
    frames = some_frames(open_vocoder(tiny_omni(family), "fp32"), 13)
    sound = reference(family, frames)
    assert sound.std() > 0.05 and np.abs(sound).max() < 1
    assert correlation(reference(family, frames[::-1]), sound) < 0.9
    assert family == QWEN3 or correlation(reference(family, frames, speaker=0), sound) < 0.97


@pytest.mark.parametrize(
    ("family", "count", "tolerance"),
    [
        *((QWEN3, count, 1e-5) for count in (1, 2, 3, LONG[QWEN3])),
        *((QWEN25, count, 1e-4) for count in (1, 13, 36)),
        # Past one chunk, the look-ahead is cut short.
        *((QWEN25, count, 2e-3) for count in (37, LONG[QWEN25])),
    ],
)
def test_a_stream_of_any_length_and_pace_has_the_references_samples(tiny_omni, reference, family, count, tolerance):
    vocoder = open_vocoder(tiny_omni(family), "fp32")
    frames = some_frames(vocoder, count)
    for pace in (1, count):
        found = sound_of(vocoder, frames, pace, SPEAKERS[family][1])
        np.testing.assert_allclose(found, reference(family, frames), atol=tolerance)


@pytest.mark.parametrize(
    ("precision", "kernels"), [(None, ""), pytest.param(None, "off", marks=slow), pytest.param("fp16", "", marks=slow)]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_less_precision_still_correlates(tiny_omni, reference, monkeypatch, family, precision, kernels):
    if kernels:
        monkeypatch.setenv("DESPINA_KERNELS", kernels)
    vocoder = open_vocoder(tiny_omni(family), precision)
    frames = some_frames(vocoder, LONG[family])
    assert correlation(sound_of(vocoder, frames, 30, SPEAKERS[family][1]), reference(family, frames)) > 0.998


@slow
@pytest.mark.parametrize(
    ("family", "count", "overrides"),
    [
        (QWEN3, 20, {"code2wav_config": {"num_attention_heads": 4, "attention_bias": True, "upsample_rates": (3, 2)}}),
        (
            QWEN25,
            330,
            {
                "token2wav_config": {
                    "dit_config": {"look_ahead_layers": [0], "look_backward_layers": [0], "block_size": 48},
                    "bigvgan_config": {"upsample_rates": [4, 3], "upsample_kernel_sizes": [16, 3]},
                }
            },
        ),
    ],
)
def test_other_shapes_in_bfloat16(tmp_path, family, count, overrides):
    folder = write_tiny_omni(family, tmp_path, overrides=overrides, dtype=torch.bfloat16)
    vocoder, speaker = open_vocoder(folder, "fp32"), SPEAKERS[family][0]
    frames = some_frames(vocoder, count)
    expected = reference_sound(load_omni(folder), frames, speaker, SEED)
    np.testing.assert_allclose(sound_of(vocoder, frames, count, speaker), expected, atol=2e-3)


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_tensorrt_rtx_compiles_the_exports_and_cuda_has_their_kernels(tmp_path, family):
    compiler = next((each for each in find_compilers() if each.target == "tensorrt-rtx"), None)
    if compiler is None:
        pytest.skip("TensorRT-RTX is only for x86")
    few_layers = {
        "upsample_rates": [5, 2],
        "upsample_kernel_sizes": [11, 4],
        "resblock_kernel_sizes": [3],
        "resblock_dilation_sizes": [[1, 3, 5]],
    }
    overrides = {"token2wav_config": {"bigvgan_config": few_layers}} if family == QWEN25 else {}
    for spec in vocoder_specs(Checkpoint(write_tiny_omni(family, tmp_path, overrides=overrides))):
        export = Export(spec, spec.export.precisions[0], "")
        plan = find_plan(export, compiler, None).read_bytes()
        assert all(name.encode() in plan for name in export.manifest.outputs)
        assert_runs_on_cuda(spec, export.precision)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_holds_only_its_own_weights(tiny_omni, family):
    folder = tiny_omni(family)
    prepared = prepare_vocoder(str(folder), {"device": "cpu", "precision": "fp32"})
    model = load_omni(folder)
    own = sum(each.nbytes for each in (model.code2wav if family == QWEN3 else model.token2wav).parameters())
    assert own / 2 < prepared.weight_bytes < 1.6 * own
    assert vocoder_specs(Checkpoint(tiny_omni(family, talker=False))) == []


def test_speakers_that_are_missing_or_more_than_tensors_are_refused(tiny_omni, tmp_path):
    for file in tiny_omni(QWEN25).iterdir():
        if file.name != SPEAKERS_FILE:
            (tmp_path / file.name).symlink_to(file)
    with pytest.raises(SetupError, match=f"it has no {SPEAKERS_FILE}"):
        open_vocoder(tmp_path)
    torch.save({"Ethan": {"cond": Checkpoint(tmp_path)}}, tmp_path / SPEAKERS_FILE)
    with pytest.raises(Exception, match="Weights only load failed"):
        open_vocoder(tmp_path)


def test_chunks_start_small_and_grow_with_what_has_been_heard():
    chunking = Chunking(unit=12, first=24, cheap=96, most=192, look_ahead=12)
    assert [chunking.next_size(0, waiting, False) for waiting in (35, 36, 900)] == [0, 24, 24]
    assert [chunking.next_size(24, waiting, False) for waiting in (23, 24, 71, 900)] == [0, 12, 48, 96]
    assert [chunking.next_size(600, waiting, False) for waiting in (107, 108, 900)] == [0, 96, 192]
    assert [chunking.next_size(600, waiting, True) for waiting in (0, 1, 204, 205)] == [0, 1, 204, 192]
