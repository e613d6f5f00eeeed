"""A spoken conversation on /v1/realtime, beside the three routes that it replaces, on a running server.

despina serve HuggingFaceTB/SmolLM2-360M-Instruct openai/whisper-base rhasspy/piper-voices
python benchmarks/realtime.py [URL] [--questions 8] [--minutes 30] [--recordings FOLDER]

Piper asks the questions, at the pace of a microphone. The routes get half a second of silence, and then in turn
transcribe, write the whole answer, and speak it up to its first byte. Both answer greedily, each under its own API key,
so that neither gains from the other's cache. The server must take any key. FOLDER is as for benchmarks/asr.py.
"""

import argparse
import asyncio
import base64
import io
import json
import statistics
import time
import uuid
import wave
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import httpx
import numpy as np
from piper import PiperVoice
from prometheus_client.parser import text_string_to_metric_families
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer
from websockets.asyncio.client import ClientConnection, connect

from asr import STORY, VOICE, VOICES, recorded_clips, word_errors
from despina_backends.core.hub import download
from despina_frontend.api.realtime.schema import DEFAULT_INSTRUCTIONS

QUESTIONS = [
    "What is the capital of France?",
    "Could you tell me why the sky is blue?",
    "How do I make a good cup of tea?",
    "I am going to the mountains this weekend. What should I bring?",
    "Who wrote the play about Romeo and Juliet?",
    "Please suggest a name for my new kitten.",
    "What is the difference between a frog and a toad?",
    "My bicycle has a flat tire, and I need to get to work. What can I do?",
]
WARM_UP, LONG_QUESTION = "Hello, can you hear me?", "Please tell me a long story about a ship."
BYTES_PER_SECOND = 48_000
SILENCE_SECONDS = 0.5
MAX_TOKENS = 80
TURN_SECONDS = 45
"""Of the long session, from one question to the next."""
TRANSCRIBED = "conversation.item.input_audio_transcription.completed"


@dataclass(frozen=True)
class Answer:
    seconds: float
    """From the end of speech to the first sound."""
    transcript: str
    gap_seconds: float = 0.0
    audio_seconds: float = 0.0


def pcm_of(file: bytes) -> bytes:
    """At 24 kHz, and cut where the speech ends."""
    resampler = av.AudioResampler("s16", "mono", BYTES_PER_SECOND // 2)
    with av.open(io.BytesIO(file)) as container:
        frames = [each for frame in container.decode(audio=0) for each in resampler.resample(frame)]
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return samples[: np.flatnonzero(np.abs(samples) > 0.02 * np.abs(samples).max())[-1]].tobytes()


def spoken(voice: PiperVoice, text: str) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as output:
        voice.synthesize_wav(text, output)
    return silence(0.3) + pcm_of(file.getvalue())


def silence(seconds: float) -> bytes:
    return bytes(round(seconds * BYTES_PER_SECOND / 2) * 2)


class Routes:
    def __init__(self, url: str) -> None:
        headers = {"Authorization": f"Bearer {uuid.uuid4().hex}"}
        self.client = httpx.Client(base_url=url, headers=headers, timeout=600, trust_env=False)

    def transcribe(self, pcm: bytes) -> str:
        file = io.BytesIO()
        with wave.open(file, "wb") as output:
            output.setparams((1, 2, BYTES_PER_SECOND // 2, 0, "NONE", ""))
            output.writeframes(pcm + silence(SILENCE_SECONDS))
        reply = self.client.post("audio/transcriptions", files={"file": file.getvalue()})
        return reply.raise_for_status().json()["text"]

    def ask(self, pcm: bytes) -> Answer:
        began = time.perf_counter()
        transcript = self.transcribe(pcm)
        messages = [{"role": "system", "content": DEFAULT_INSTRUCTIONS}, {"role": "user", "content": transcript}]
        chat = self.client.post(
            "chat/completions", json={"messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS}
        )
        speech = {"input": chat.json()["choices"][0]["message"]["content"], "voice": "alloy", "response_format": "pcm"}
        with self.client.stream("POST", "audio/speech", json=speech) as reply:
            chunks = reply.raise_for_status().iter_bytes()
            next(chunks)
            seconds = SILENCE_SECONDS + time.perf_counter() - began
            list(chunks)
        return Answer(seconds, transcript)

    def megabytes(self) -> dict[str, float]:
        families = text_string_to_metric_families(self.client.get("metrics").text)
        names = ("process_resident_memory_bytes", "despina_model_resident_bytes", "despina_triton_resident_bytes")
        samples = [each for family in families for each in family.samples if each.name in names]
        unnamed = {names[0]: "frontend", names[2]: "Triton"}
        return {each.labels.get("model") or unnamed[each.name]: each.value / 1e6 for each in samples}


class Realtime:
    def __init__(self, url: str) -> None:
        self._url = f"{url.replace('http', 'ws', 1).rstrip('/')}/realtime"
        self._headers = {"Authorization": f"Bearer {uuid.uuid4().hex}"}

    @asynccontextmanager
    async def session(self, **settings: Any) -> AsyncIterator[ClientConnection]:
        async with connect(self._url, additional_headers=self._headers, proxy=None, max_queue=None) as socket:
            defaults = {"temperature": 0, "max_output_tokens": MAX_TOKENS, "audio": {"input": {"transcription": {}}}}
            await socket.send(json.dumps({"type": "session.update", "session": defaults | settings}))
            await until(socket, "session.updated")
            yield socket

    async def ask(self, pcm: bytes, **settings: Any) -> Answer:
        async with self.session(**settings) as socket:
            began = time.perf_counter()
            microphone = asyncio.create_task(send_live(socket, pcm + silence(600), began))
            heard, first_at, plays_until, gaps, length = [], 0.0, 0.0, 0.0, 0.0
            while (event := await receive(socket))["type"] != "response.done" or not first_at:
                if event["type"] == TRANSCRIBED:
                    heard.append(event["transcript"])
                elif event["type"] == "response.output_audio.delta":
                    now, seconds = time.perf_counter(), len(base64.b64decode(event["delta"])) / BYTES_PER_SECOND
                    first_at, plays_until = first_at or now, plays_until or now
                    gaps, length = gaps + max(0.0, now - plays_until), length + seconds
                    plays_until = max(plays_until, now) + seconds
            microphone.cancel()
        return Answer(first_at - began - len(pcm) / BYTES_PER_SECOND, " ".join(heard), gaps, length)

    async def transcribe(self, pcm: bytes) -> str:
        """With the default turn detection, and faster than real time."""
        async with self.session(type="transcription") as socket:
            await send(socket, pcm + silence(1), BYTES_PER_SECOND // 10)
            await socket.send(json.dumps({"type": "session.update", "session": {}}))
            heard, num_turns, is_all_read = [], 0, False
            while not is_all_read or len(heard) < num_turns:
                event = await receive(socket)
                is_all_read |= event["type"] == "session.updated"
                num_turns += event["type"] == "input_audio_buffer.committed"
                heard += [event["transcript"]] if event["type"] == TRANSCRIBED else []
        return " ".join(heard)


async def receive(socket: ClientConnection) -> dict[str, Any]:
    event = json.loads(await asyncio.wait_for(socket.recv(), 300))
    if event["type"] == "error" or event.get("response", {}).get("status") == "failed":
        raise SystemExit(str(event))
    return event


async def until(socket: ClientConnection, kind: str) -> dict[str, Any]:
    while (event := await receive(socket))["type"] != kind:
        pass
    return event


async def send(socket: ClientConnection, pcm: bytes, size: int) -> None:
    for start in range(0, len(pcm), size):
        audio = base64.b64encode(pcm[start : start + size]).decode()
        await socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))


async def send_live(socket: ClientConnection, pcm: bytes, began: float) -> None:
    """Each 20 ms is sent when a microphone would have finished recording it."""
    size = BYTES_PER_SECOND // 50
    for end in range(size, len(pcm) + 1, size):
        await asyncio.sleep(began + end / BYTES_PER_SECOND - time.perf_counter())
        await send(socket, pcm[end - size : end], size)


async def long_session(realtime: Realtime, routes: Routes, clips: list[bytes], minutes: int) -> None:
    num_turns, readings = max(3, minutes * 60 // TURN_SECONDS), []
    async with realtime.session(max_output_tokens=16) as socket:
        for turn in range(num_turns):
            pcm = clips[turn % len(clips)].ljust(TURN_SECONDS * BYTES_PER_SECOND, b"\0")
            await send(socket, pcm, BYTES_PER_SECOND)
            while (await until(socket, "response.done"))["response"]["status"] == "cancelled":
                pass
            readings.append(routes.megabytes())
    marks = [num_turns * third // 3 for third in (1, 2, 3)]
    print(f"\nResident MB in one session, after minute {', '.join(f'{at * TURN_SECONDS / 60:.0f}' for at in marks)}")
    for name in readings[0]:
        print(f"  {name:40}", *(f"{readings[at - 1][name]:7.1f}" for at in marks))


async def main(arguments: argparse.Namespace) -> None:
    voice = PiperVoice.load(download(VOICES, [f"{VOICE}*"]) / VOICE)
    questions = [(text, spoken(voice, text)) for text in QUESTIONS[: arguments.questions]]
    routes, realtime, normalize = Routes(arguments.url), Realtime(arguments.url), EnglishTextNormalizer({})
    routes.ask(warm_up := spoken(voice, WARM_UP))
    await realtime.ask(warm_up)

    print("Seconds from the end of speech to the first sound\n  routes realtime")
    pairs, transcripts = [], []
    for text, pcm in questions:
        pairs.append(pair := (routes.ask(pcm), await realtime.ask(pcm)))
        transcripts.append((text, pair[0].transcript, pair[1].transcript))
        print(f"  {pair[0].seconds:6.2f} {pair[1].seconds:8.2f}  {text}")
    theirs, ours = (statistics.median(answer.seconds for answer in side) for side in zip(*pairs, strict=True))
    print(f"  {theirs:6.2f} {ours:8.2f}  Median; the ratio is {ours / theirs:.2f}")

    story = await realtime.ask(spoken(voice, LONG_QUESTION), instructions="You tell stories.", max_output_tokens=200)
    answers = [story, *(answer for _, answer in pairs)]
    gaps, length = [answer.gap_seconds for answer in answers], sum(answer.audio_seconds for answer in answers)
    print(f"\nGaps in playback: {sum(gaps):.2f} s in {length:.0f} s, in {sum(map(bool, gaps))} of {len(gaps)} answers")

    clips = [(text, spoken(voice, text)) for text in STORY.split(". ")[: arguments.questions]]
    clips.append((STORY, spoken(voice, STORY)))
    if arguments.recordings:
        clips += [(clip.text, pcm_of(clip.file)) for clip in recorded_clips(arguments.recordings)]
    transcripts += [(text, routes.transcribe(pcm), await realtime.transcribe(pcm)) for text, pcm in clips]
    for name, side in (("routes", 1), ("realtime", 2)):
        errors, words = np.sum([word_errors(normalize(row[side]), normalize(row[0])) for row in transcripts], axis=0)
        print(f"Word errors, {name}: {errors} of {words}")

    await long_session(realtime, routes, [pcm for _, pcm in questions], arguments.minutes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--questions", type=int, default=len(QUESTIONS))
    parser.add_argument("--minutes", type=int, default=30)
    parser.add_argument("--recordings", type=Path)
    asyncio.run(main(parser.parse_args()))
