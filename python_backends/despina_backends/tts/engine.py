"""The TTS engine: speaks a whole text, or a chat's reply while it is written, in a voice of Piper or Kokoro."""

import sys
from functools import partial

from despina_backends.core.engine import Job
from despina_backends.core.machine import usable_cores
from despina_backends.tts.catalog import KokoroVoiceFile, VoiceFile
from despina_backends.tts.kind import SpeakOptions
from despina_backends.tts.phrase_track import PhraseTrack
from despina_backends.tts.scheduler import ReplyBatch, SpeechEngine
from despina_backends.tts.stream import Synthesizer
from despina_backends.tts.text.scripts import script_name
from despina_backends.tts.voice import KokoroVoice, SharedSession, Voice, VoiceCache
from despina_wire.base import RunsOn
from despina_wire.errors import RequestError, SetupError
from despina_wire.events import Accepted, Described, Done
from despina_wire.tts import SpeechParams, SpeechRequest, VoiceList, VoicesRequest

_MAX_THREADS = 4


class TTSEngine(SpeechEngine[SpeechRequest | VoicesRequest | ReplyBatch]):
    request_type = SpeechRequest | VoicesRequest

    def __init__(self, options: SpeakOptions) -> None:
        self._options = options
        self._catalog = options.open_catalog()
        self._session = SharedSession()
        self._voices = VoiceCache(self._load, sys.maxsize if self._catalog.shares_graph else options.max_voices)
        try:
            self._voices.open(self._catalog.default.voice, ()).result()
        except RequestError as error:
            raise SetupError(str(error)) from None
        super().__init__("speak", options.max_requests)

    def describe(self) -> Described:
        return Described.of(0, RunsOn("speak", "onnxruntime", "cpu", "fp32"))

    def submit(self, request: SpeechRequest | VoicesRequest | ReplyBatch, job: Job) -> None:
        if isinstance(request, VoicesRequest):
            job.emit([Accepted(), VoiceList(self._catalog.names()), Done()])
        elif isinstance(request, SpeechRequest):
            self._say(request, job)
        else:
            self._follow(request.spoken_reply, request.events, job)

    def _say(self, request: SpeechRequest, job: Job) -> None:
        request.check()
        job.check()
        with self._changed:
            stream = self._open_stream(job, request.owner, request.speech, "voice")
            self._admit(job, request.owner, is_bounded=False)
            stream.say(request.input, job)
            self._settle(job)
        job.on_cancel(partial(self._fail, job))

    def _load(self, file: VoiceFile) -> Voice:
        file, threads = self._catalog.fetch(file), self._options.threads or min(usable_cores(), _MAX_THREADS)
        return KokoroVoice(file, threads, self._session) if isinstance(file, KokoroVoiceFile) else Voice(file, threads)

    def _synthesizer(self, speech: SpeechParams, param: str) -> Synthesizer:
        if speech.sampling:
            raise RequestError("'sampling' is for an omni model's talker, and this voice draws no tokens.", "sampling")
        speaker = self._catalog.find(speech.voice, param)
        voice = self._voices.open(speaker.voice, {stream.voice for stream in self._streams.values()})
        refusal = partial(self._unreadable, speaker.voice, param)
        return Synthesizer("speak", "characters", partial(PhraseTrack, speech, voice, speaker.number, refusal), voice)

    def _unreadable(self, voice: VoiceFile, param: str, script: str) -> RequestError:
        fault = f"The voice '{voice.name}' cannot read text in the {script_name(script)} script"
        return RequestError(f"{fault}; {self._catalog.remedy(script)}.", param)
