"""Transcription through a running server, beside transformers and faster-whisper on the same checkpoint.

python benchmarks/asr.py [URL] [--model openai/whisper-base] [--rounds 3] [--recordings FOLDER]

Piper reads two texts, unless FOLDER holds English recordings, each with what is said in a .txt of the same name. Every
contender gets the same file and the language, decodes greedily with timestamps, and runs on all cores. faster-whisper
takes part if it can be imported; its model is converted once into the graph cache. It retries warmer as Despina does.
"""

import argparse
import io
import json
import statistics
import time
import wave
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import httpx
import numpy as np
import torch
from piper import PiperVoice, SynthesisConfig
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.core.disk_cache import cached
from despina_backends.core.hub import download
from despina_backends.core.machine import usable_cores
from despina_backends.media.audio import SAMPLE_RATE, AudioReader

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
QUESTION = "Could you tell me when the next train leaves for the coast?"
STORY = (
    "The ferry left the harbor shortly after sunrise, carrying farmers, students and a surprising number of bicycles. "
    "Most of the passengers stayed inside, where the windows soon fogged over and the smell of coffee filled the room. "
    "An elderly woman near the door explained that she had made this journey every week since her childhood. "
    "She remembered when the crossing took half a day, and when winter storms could close the route for a month. "
    "Now there was talk of building a bridge, which some people welcomed and others feared. "
    "The shop owners hoped for more visitors, while the fishermen worried about noise and rising prices. "
    "Nobody could say how much it would cost, or who would be asked to pay for it. "
    "As the island came into view, the conversation faded, and everyone began to gather their things. "
    "The captain slowed the engines, a young sailor threw a rope, and the heavy ramp came down with a crash. "
    "Within minutes the deck was empty again, except for a small brown dog that seemed to belong to no one."
)

Transcribe = Callable[[bytes], str]
Normalize = Callable[[str], str]


@dataclass(frozen=True)
class Clip:
    name: str
    file: bytes
    text: str


@dataclass(frozen=True)
class Result:
    seconds: float
    errors: int
    words: int


def synthetic_clips() -> list[Clip]:
    voice = PiperVoice.load(download(VOICES, [f"{VOICE}*"]) / VOICE)
    return [Clip(name, spoken(voice, text), text) for name, text in (("question", QUESTION), ("story", STORY))]


def recorded_clips(folder: Path) -> list[Clip]:
    paths = [path for path in sorted(folder.iterdir()) if path.suffix != ".txt" and path.with_suffix(".txt").is_file()]
    if not paths:
        raise SystemExit(f"{folder} holds no recording with a .txt of the same name.")
    return [Clip(path.name, path.read_bytes(), path.with_suffix(".txt").read_text("utf-8")) for path in paths]


def spoken(voice: PiperVoice, text: str) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as output:
        voice.synthesize_wav(text, output, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return file.getvalue()


def samples_of(file: bytes) -> np.ndarray:
    return np.concatenate(list(AudioReader(io.BytesIO(file), "file").read()))


def word_errors(transcript: str, reference: str) -> tuple[int, int]:
    """The edits between them, and the words that were said."""
    transcript_words, reference_words = transcript.split(), reference.split()
    row = list(range(len(transcript_words) + 1))
    for count, word in enumerate(reference_words, 1):
        above, row = row, [count]
        for place, other in enumerate(transcript_words):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1], len(reference_words)


def despina(url: str, model: str) -> Transcribe:
    client = httpx.Client(base_url=url, timeout=600, trust_env=False)

    def transcribe(file: bytes) -> str:
        fields = {"model": model, "language": "en", "response_format": "text"}
        return client.post("audio/transcriptions", files={"file": file}, data=fields).raise_for_status().text

    return transcribe


def transformers(folder: Path) -> Transcribe:
    torch.set_num_threads(usable_cores())
    model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).eval()
    processor = WhisperProcessor.from_pretrained(folder)

    def transcribe(file: bytes) -> str:
        samples = samples_of(file)
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * SAMPLE_RATE else {}
        inputs = processor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt", return_attention_mask=True, **whole)
        with torch.inference_mode():
            token_ids = model.generate(**inputs, language="en", return_timestamps=True, num_beams=1)
        return processor.batch_decode(token_ids, skip_special_tokens=True)[0]

    return transcribe


def faster_whisper(folder: Path) -> Transcribe:
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    def convert(target: Path) -> None:
        TransformersConverter(str(folder), copy_files=["tokenizer.json"]).convert(str(target), None, "int8", True)

    model = WhisperModel(str(cached({"ctranslate2": str(folder)}, convert)), "cpu", 0, "int8", usable_cores())

    def transcribe(file: bytes) -> str:
        options = {"beam_size": 1, "best_of": 1, "condition_on_previous_text": False}
        return "".join(segment.text for segment in model.transcribe(samples_of(file), "en", **options)[0])

    return transcribe


def race(contenders: dict[str, Transcribe], clip: Clip, rounds: int, normalize: Normalize) -> dict[str, Result]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    transcript = {}
    for _ in range(rounds):
        for name, transcribe in contenders.items():
            time.sleep(0.25)  # The threads of the one before go on spinning for a moment.
            started = time.perf_counter()
            transcript[name] = transcribe(clip.file)
            times[name].append(time.perf_counter() - started)
    return {
        name: Result(statistics.median(times[name]), *word_errors(normalize(transcript[name]), normalize(clip.text)))
        for name in contenders
    }


def report(title: str, clips: list[Clip], races: list[dict[str, Result]]) -> None:
    print(f"{title}: {sum(len(samples_of(clip.file)) for clip in clips) / SAMPLE_RATE:.1f} s of speech")
    seconds = {name: sum(each[name].seconds for each in races) for name in races[0]}
    for name in seconds:
        errors, words = sum(each[name].errors for each in races), sum(each[name].words for each in races)
        timing = f"{seconds[name]:6.2f} s  {seconds['transformers'] / seconds[name]:5.2f}x transformers"
        print(f"  {name:20} {timing}  {errors} word errors in {words} ({errors / max(words, 1):.1%})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--recordings", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    folder = find_checkpoint(arguments.model).folder
    if missing := [name for name in ("preprocessor_config.json", "normalizer.json") if not (folder / name).is_file()]:
        download(arguments.model, missing)
    # As in Whisper's paper, so that case, punctuation and the spelling of numbers count for nothing.
    normalize = EnglishTextNormalizer(json.loads((folder / "normalizer.json").read_bytes()))
    clips = recorded_clips(arguments.recordings) if arguments.recordings else synthetic_clips()
    contenders = {"Despina": despina(arguments.url, arguments.model), "transformers": transformers(folder)}
    if find_spec("faster_whisper"):
        contenders["faster-whisper int8"] = faster_whisper(folder)
    for transcribe in contenders.values():
        transcribe(min((clip.file for clip in clips), key=len))
    races = []
    for clip in clips:
        races.append(race(contenders, clip, arguments.rounds, normalize))
        report(clip.name, [clip], races[-1:])
    report("All", clips, races)


if __name__ == "__main__":
    main()
