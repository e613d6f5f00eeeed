"""The talker's engine: batches the speech of all replies, each a step behind its thinker's text."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from msgspec import structs

from despina_backends.core.engine import Job
from despina_backends.llm.batching import DecoderEngine, EngineSetup, Result
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.runners.base import Runner, on_host
from despina_backends.llm.runners.chunk import Chunk
from despina_backends.llm.scheduler import Sequence
from despina_backends.omni.talker.families import Prefill, TalkerFamily
from despina_backends.omni.talker.messages import PromptStates, SpokenTokens, TalkerPrompt
from despina_backends.omni.talker.predictor import CodePredictor
from despina_backends.omni.talker.utterance import Utterance, cache_ids, talker_sampling
from despina_backends.omni.talker.voices import find_speaker
from despina_wire.base import RunsOn
from despina_wire.errors import busy, context_exceeded, logged_failure
from despina_wire.events import Delta, Described, Done, Event, Failed, StageReport
from despina_wire.sampling import Sampling
from despina_wire.tts import Codes, SpokenReply

_MAX_PROMPT_BYTES = 2 << 30
"""For the inputs of all open replies, which are kept in case a sequence is preempted."""


@dataclass(frozen=True)
class ReplyStart:
    lead: SpokenReply
    prompt: TalkerPrompt


@dataclass(eq=False)
class _Choice:
    utterance: Utterance
    token_ids: list[int] = field(default_factory=list)
    """Its sequence's, which outlast it if it gives way while it waits for text."""
    sequence: Sequence | None = None
    finish: Delta | None = None
    """The thinker's last delta, which waits for the speech."""


@dataclass(eq=False)
class _Reply:
    lead: SpokenReply
    prompt: TalkerPrompt
    family: TalkerFamily
    sampling: Sampling
    speaker_id: int
    states: bytearray = field(default_factory=bytearray)
    choices: dict[int, _Choice] = field(default_factory=dict)
    done: Done | None = None
    started_at: float = field(default_factory=time.perf_counter)
    num_prefilled: int = 0

    @cached_property
    def prefill(self) -> Prefill:
        states, self.states = np.frombuffer(self.states, np.float32), bytearray()
        return self.family.prefill(self.prompt, states.reshape(-1, len(self.family.text_end)), self.speaker_id)


class TalkerEngine(DecoderEngine[ReplyStart, _Reply]):
    request_type = PromptStates

    def __init__(
        self,
        runner: Runner,
        predictor: CodePredictor | None,
        family: TalkerFamily,
        speakers: dict[str, int],
        options: EngineOptions,
        setup: EngineSetup,
        runs_on: Iterable[RunsOn] = (),
    ) -> None:
        self._predictor, self._family, self._speakers = predictor, family, speakers
        self._runs_on = list(runs_on)
        self._replies: dict[str, _Reply] = {}
        self._prompt_bytes: dict[Job, int] = {}
        self._choice_of: dict[Sequence, _Choice] = {}
        super().__init__(runner, options, setup)

    def describe(self) -> Described:
        return Described(0, "", "", runs_on=list(self._runs_on), voices=list(self._speakers))

    def submit(self, start: ReplyStart, job: Job) -> None:
        family, lead, context_length = self._family, start.lead, self._setup.context_length
        speaker = find_speaker(lead.speech.voice, self._speakers, family.default_speaker)
        sampling = talker_sampling(lead.speech.sampling, start.prompt, family, self._runner.vocab_size)
        if (length := family.prompt_length(start.prompt)) >= context_length:
            raise context_exceeded(context_length, f"has {length} tokens for the talker to read", "messages")
        lead = structs.replace(lead, speech=structs.replace(lead.speech, voice=speaker, sampling=None))
        reply = _Reply(lead, start.prompt, family, sampling, self._speakers[speaker])
        size = length * family.text_end.nbytes
        if self._prompt_bytes and size + sum(self._prompt_bytes.copy().values()) > _MAX_PROMPT_BYTES:
            raise busy(f"The talker is busy with {len(self._prompt_bytes)} long prompts")
        self._admit(job, lead.owner)
        self._prompt_bytes[job] = size
        job.on_end(partial(self._prompt_bytes.__delitem__, job))
        self._attach(reply, job)
        self._soon(reply, partial(self._replies.__setitem__, lead.reply, reply))

    def follow(self, key: str, events: list[Event]) -> None:
        """The thinker's next events. Those of a reply that has ended here are dropped."""
        self._inbox.put(partial(self._follow, key, events))

    def add_states(self, states: PromptStates) -> None:
        self._inbox.put(partial(self._add_states, states))

    def _add_states(self, states: PromptStates) -> None:
        if reply := self._replies.get(states.reply):
            reply.states += states.rows.data

    def _follow(self, key: str, events: list[Event]) -> None:
        if reply := self._replies.get(key):
            try:
                passed = [each for event in events for each in self._take(reply, event)]
                self._deliver(
                    reply, passed if passed and isinstance(passed[-1], Failed) else self._settle(reply, passed)
                )
            except Exception as error:
                self._deliver(reply, [logged_failure(error)])

    def _take(self, reply: _Reply, event: Event) -> list[Event]:
        """Returns what goes on at once."""
        match event:
            case SpokenTokens():
                self._choice(reply, event.choice).utterance.add_text(event)
            case Delta() if event.finish_reason:
                finish = Delta(event.choice, finish_reason=event.finish_reason, stop_reason=event.stop_reason)
                self._choice(reply, event.choice).finish = finish
                return [structs.replace(event, finish_reason=None, stop_reason=None)] if event != finish else []
            case Done():
                reply.done = event
            case _:
                return [event]
        return []

    def _choice(self, reply: _Reply, index: int) -> _Choice:
        if index not in reply.choices:
            room = self._setup.context_length - self._family.prompt_length(reply.prompt)
            reply.choices[index] = _Choice(Utterance(index, self._family, reply.sampling, room))
        return reply.choices[index]

    def _settle(self, reply: _Reply, events: list[Event]) -> list[Event]:
        """Give each choice its next input, or end it. Returns the events, with those that end."""
        for choice in reply.choices.values():
            utterance = choice.utterance
            if utterance.can_step:
                self._extend(reply, choice)
            elif utterance.has_ended:
                self._leave(choice, len(choice.token_ids) - len(utterance.frames) - 1)  # No reply says the rest again.
                if finish := choice.finish:
                    is_cut = utterance.is_cut and finish.finish_reason == "stop"
                    events.append(Delta(finish.choice, finish_reason="length") if is_cut else finish)
                    choice.finish = None
        if not reply.done or not all(choice.utterance.has_ended for choice in reply.choices.values()):
            return events
        num_frames = sum(len(choice.utterance.frames) for choice in reply.choices.values())
        elapsed_ms = (time.perf_counter() - reply.started_at) * 1000
        report = StageReport("talk", elapsed_ms, reply.num_prefilled, "tokens", num_frames, "frames")
        usage = reply.done.usage and structs.replace(reply.done.usage, talker_tokens=num_frames)
        return [*events, Done(usage, [*reply.done.stages, report])]

    def _extend(self, reply: _Reply, choice: _Choice) -> None:
        token_ids, prefill = choice.token_ids, reply.prefill
        if len(token_ids) < (stop := len(prefill.inputs) + len(choice.utterance.frames) + 1):
            token_ids += cache_ids(*choice.utterance.inputs(prefill, len(token_ids), stop))
        if choice.sequence is None:
            namespace = repr((reply.prompt.cache_salt, reply.sampling.cache_salt))
            choice.sequence = Sequence(token_ids, stop - 1, namespace, reply.prompt.priority, owner=reply.lead.owner)
            self._choice_of[choice.sequence] = choice
            self._add(choice.sequence, reply)

    def _leave(self, choice: _Choice, num_cached: int) -> None:
        if sequence := choice.sequence:
            sequence.num_computed_tokens = min(sequence.num_computed_tokens, num_cached)
            del self._choice_of[sequence]
            self._release(sequence)
            choice.sequence = None

    def _step(self) -> None:
        """A sequence that waits for text gives way to any that lacks room, and later resumes from the prefix cache."""
        if self._scheduler.num_queued:
            for sequence in [each for each in self._scheduler.running if not each.num_pending_tokens]:
                self._leave(self._choice_of[sequence], len(sequence.token_ids))
        super()._step()

    def _prepare(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        reply = self._state_of[sequence]
        reply.num_prefilled += max(0, min(chunk.stop, len(reply.prefill.inputs)) - chunk.start)
        filled = self._choice_of[sequence].utterance.fill(reply.prefill, chunk)
        states = np.empty((len(chunk.token_ids), self._runner.hidden_width), np.float32)
        return replace(filled, hidden_states=states) if self._predictor else filled

    def _update(self, results: list[Result]) -> None:
        events: dict[_Reply, list[Event]] = {self._state_of[sequence]: [] for sequence, _, _ in results}
        try:
            for sequence, frame in self._sample_frames(results).items():
                utterance = self._choice_of[sequence].utterance
                utterance.add_frame(frame)
                events[self._state_of[sequence]].append(Codes(utterance.choice, [frame], utterance.noise_seed))
            events = {reply: self._settle(reply, own) for reply, own in events.items()}
        except Exception as error:
            events = {reply: [logged_failure(error)] for reply in events}
        for reply, own in events.items():
            self._deliver(reply, own)

    def _sample_frames(self, results: list[Result]) -> dict[Sequence, list[int]]:
        frames, states, samplers = {}, [], []
        for sequence, chunk, logits in results:
            sequence.advance(chunk.stop)
            utterance = self._choice_of[sequence].utterance
            if chunk.num_logits and (code := utterance.sample(on_host(logits[-1]))) is not None:
                frames[sequence] = [code]
                if chunk.hidden_states is not None:
                    states.append(chunk.hidden_states[-1])
                    samplers.append(utterance.predictor_sampler)
        if self._predictor and frames:
            self._predictor.complete(list(frames.values()), states, samplers)
        return frames

    def _deliver(self, reply: _Reply, events: list[Event]) -> None:
        super()._deliver(reply, [reply.lead, *events] if events else [])

    def _drop(self, reply: _Reply) -> None:
        self._replies.pop(reply.lead.reply, None)
        for choice in reply.choices.values():
            self._leave(choice, len(choice.token_ids) - len(choice.utterance.frames) - 1)
