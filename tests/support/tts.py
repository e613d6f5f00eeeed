"""Piper voices that always sound the same, and a way to listen to a file."""

import io
import json

import av
import numpy as np
import onnx
from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP

from despina_backends.tts.kind import SpeakOptions

PIPER = "rhasspy/piper-voices"
RATE = 24_000

_SINE_GRAPH = """
<ir_version: 8, opset_import: ["": 15]>
hum (int64[1, N] input, int64[1] input_lengths, float[3] scales, int64[1] sid) => (float[M] output) {
    zero = Constant<value_float = 0.0>()
    one = Constant<value_float = 1.0>()
    samples_per_id = Constant<value_float = 400.0>()
    radians = Constant<value_float = 0.0785398>()
    ids = Cast<to = 1>(input_lengths)
    length = Mul(ids, samples_per_id)
    limit = Squeeze(length)
    times = Range(zero, limit, one)
    speaker = Cast<to = 1>(sid)
    harmonic = Add(speaker, one)
    step = Mul(harmonic, radians)
    phases = Mul(times, step)
    output = Sin(phases)
}
"""


def write_sine_voice(graph, language="en-us"):
    """At 16 kHz. Its speaker "low" hums at 200 Hz and "high" at 400, for as long as the text takes."""
    graph.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(_SINE_GRAPH), graph)
    config = {
        "audio": {"sample_rate": 16_000},
        "espeak": {"voice": language},
        "num_symbols": 256,
        "num_speakers": 2,
        "speaker_id_map": {"low": 0, "high": 1},
        "phoneme_id_map": DEFAULT_PHONEME_ID_MAP,
    }
    graph.with_suffix(".onnx.json").write_text(json.dumps(config))


def catalog_of(source, voice="", **options):
    return SpeakOptions(checkpoint=str(source), voice=voice, **options).open_catalog()


def write_noiseless_voice(graph):
    """The default voice's real weights, with its noise turned off."""
    catalog = catalog_of(PIPER)
    real = catalog.fetch(catalog.default.voice)
    graph.symlink_to(real.graph)
    config = json.loads(real.config.read_text()) | {"inference": {"noise_scale": 0, "noise_w": 0}}
    graph.with_suffix(".onnx.json").write_text(json.dumps(config))


def listen(data):
    """A file's samples at 24 kHz, and its container and codec."""
    with av.open(io.BytesIO(data)) as file:
        resampler = av.AudioResampler("s16", "mono", RATE)
        frames = [part for frame in [*file.decode(audio=0), None] for part in resampler.resample(frame)]
        kind = file.format.name, file.streams.audio[0].codec_context.codec.canonical_name
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]), kind


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)


_KOKORO_GRAPH = """
<ir_version: 8, opset_import: ["": 15]>
kokoro (int64[1, N] input_ids, float[1, 256] style, float[1] speed) => (float[1, M] waveform) {
    zero = Constant<value_float = 0.0>()
    one = Constant<value_float = 1.0>()
    samples_per_id = Constant<value_float = 600.0>()
    radians_per_hertz = Constant<value_float = 0.000261799>()
    padding = Constant<value_ints = [12000, 12000]>()
    first = Constant<value_ints = [0]>()
    size = Size(input_ids)
    ids = Cast<to = 1>(size)
    limit = Mul(ids, samples_per_id)
    times = Range(zero, limit, one)
    hertz = ReduceMean<keepdims = 0>(style)
    step = Mul(hertz, radians_per_hertz)
    phases = Mul(times, step)
    tone = Sin(phases)
    padded = Pad(tone, padding)
    waveform = Unsqueeze(padded, first)
}
"""
KOKORO_LETTERS = "$;:,.!? \u0303ʣʦʤʧAIOQSTWYᵊabdefhijklmnopstuvwxyzrɑɐɒæɔçðəɛɜɡɪŋɲɹɾʁʃʊʌʒθˈˌːᵻ"  # noqa: RUF001


def write_kokoro(folder, **pitches):
    """Kokoro's files and inputs. A voice hums at its pitch plus the row of its style, between two silences."""
    for name in ("onnx", "voices"):
        (folder / name).mkdir(parents=True)
    onnx.save(onnx.parser.parse_model(_KOKORO_GRAPH), folder / "onnx" / "model.onnx")
    (folder / "config.json").write_text(json.dumps({"model_type": "style_text_to_speech_2"}))
    vocabulary = {letter: number for number, letter in enumerate(KOKORO_LETTERS)}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
    for name, hertz in pitches.items():
        np.arange(hertz, hertz + 510, dtype=np.float32).repeat(256).tofile(folder / "voices" / f"{name}.bin")
    return folder
