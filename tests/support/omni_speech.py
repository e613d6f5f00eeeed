"""What transformers says for a prompt, and a thinker and a talker joined with no Triton."""

import queue
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from despina_backends.llm.loading import load_engine
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.task import Task
from despina_backends.omni.talker.engine import ReplyStart
from despina_backends.omni.talker.loading import load_talker
from despina_backends.omni.talker.messages import SpokenTokens, TalkerPrompt
from despina_backends.omni.talker.spec import TalkOptions
from despina_backends.omni.thinker import ThinkerEngine
from despina_wire.events import Delta, Done, Failed, Prompt
from despina_wire.sampling import Sampling
from despina_wire.tts import Codes, SpeechParams
from support.jobs import submit


def reference_codes(model, inputs, num_tokens, num_frames, speaker="Ethan", **settings):
    """The thinker's greedy tokens, and the talker's greedy frames for them.

    transformers speaks all of the thinker's tokens but the last, and completes all of Qwen3-Omni's frames but the last.
    It drops a mask that has no padding, and Qwen2.5-Omni's talker then loses its start code and M-RoPE. So this pads.
    """
    has_predictor, seen = hasattr(model, "code2wav"), []
    if not has_predictor:
        inputs = inputs | {
            name: torch.nn.functional.pad(inputs[name], (1, 0)) for name in ("input_ids", "attention_mask")
        }

    def record(codes, **_):
        seen.append(codes[0].T.tolist() if has_predictor else codes.T.tolist())
        return torch.zeros(1, 1, 1)

    with patch.object(*(model.code2wav, "chunked_decode") if has_predictor else (model.token2wav, "forward"), record):
        token_ids, _ = model.generate(
            **inputs,
            speaker=speaker,
            thinker_do_sample=False,
            thinker_max_new_tokens=num_tokens + 1,
            talker_do_sample=False,
            talker_max_new_tokens=num_frames + has_predictor,
            **settings,
        )
    return token_ids[0, inputs["input_ids"].shape[1] : -1].tolist(), seen[0]


def text_inputs(token_ids):
    return {"input_ids": torch.tensor([token_ids]), "attention_mask": torch.ones(1, len(token_ids), dtype=torch.long)}


class Speaking:
    """One spoken request. It passes the thinker's output to the talker, as the talk stage does."""

    def __init__(self, engines, prompt, talker=None, voice="ethan", task=None, **sampling):
        self._talker, self._batches, self._events = engines.talker, queue.SimpleQueue(), []
        self.spoken_ids, self.talker_job = [], None
        speech = SpeechParams(voice=voice, sampling=Sampling(**{"temperature": 0} | (talker or {})))
        sampling = Sampling(**{"temperature": 0, "return_token_ids": True} | sampling)
        task = Task(prompts=[Prompt(prompt)], sampling=sampling, speech=speech, **task or {})
        self.thinker_job = submit(engines.thinker, task, self._relay, self._talker.add_states)

    def _relay(self, events):
        lead, *events = events
        self.spoken_ids += [token for each in events if isinstance(each, SpokenTokens) for token in each.token_ids]
        if isinstance(events[0], TalkerPrompt):
            self.talker_job = submit(self._talker, ReplyStart(lead, events.pop(0)), self._batches.put)
        self._talker.follow(lead.reply, events)

    @property
    def events(self):
        while not (self._events and isinstance(self._events[-1], Done | Failed)):
            self._events += self._batches.get(timeout=120)[1:]
        return self._events

    def of(self, kind, choice=0):
        return [event for event in self.events if isinstance(event, kind) and event.choice == choice]

    def frames(self, choice=0):
        return [frame for event in self.of(Codes, choice) for frame in event.frames]

    def token_ids(self, choice=0):
        return [token.id for delta in self.of(Delta, choice) for token in delta.tokens]

    @property
    def report(self):
        return self.events[-1].stages[-1]


@contextmanager
def speaking_engines(folder, talker=None, **options):
    options = {"checkpoint": str(folder), "precision": "fp32", "threads": 1} | options
    thinker = load_engine(EngineOptions(**options), ThinkerEngine)
    talker = load_talker(TalkOptions(**options | (talker or {})))
    try:
        yield SimpleNamespace(thinker=thinker, talker=talker)
    finally:
        thinker.close()
        talker.close()
