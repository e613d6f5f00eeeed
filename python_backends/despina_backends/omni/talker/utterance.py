"""One choice's speech inside the talker: the text that it has been given, and the frames that it has written."""

import secrets
from dataclasses import replace

import numpy as np
import xxhash
from msgspec import structs

from despina_backends.llm.runners.base import Floats, Logits, MultimodalChunk, text_positions
from despina_backends.llm.runners.chunk import Chunk
from despina_backends.llm.sampler import Sampler
from despina_backends.llm.task import check_sampling_ids
from despina_backends.omni.talker.families import Prefill, TalkerFamily
from despina_backends.omni.talker.messages import SpokenTokens, TalkerPrompt
from despina_wire.errors import RequestError
from despina_wire.sampling import Sampling

_PARAM = "sampling_params_list[1]"
_HONOURED = {
    *("temperature", "top_p", "top_k", "min_p", "top_n_sigma", "seed", "logit_bias", "cache_salt"),
    *("repetition_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
    *("max_tokens", "min_tokens", "ignore_eos", "stop_token_ids"),
}
_PREDICTOR_SAMPLING = Sampling(top_k=50, top_p=0.8)
_SPARE_SECONDS, _SECONDS_PER_TOKEN = 10, 1.5
"""Unless the request sets a length, a talker that misses its end is stopped after several times what a text needs."""


def talker_sampling(given: Sampling | None, prompt: TalkerPrompt, family: TalkerFamily, vocab_size: int) -> Sampling:
    """The request's entry for the talker, laid over the talker's defaults. The request's own seed holds for both."""
    neutral = Sampling()
    changed = {
        name: value for name, value in structs.asdict(given or neutral).items() if value != getattr(neutral, name)
    }
    if refused := sorted(changed.keys() - _HONOURED):
        param = f"{_PARAM}.{refused[0]}"
        raise RequestError(
            f"'{param}' does not apply to the talker, which writes codes; give it to the thinker.", param
        )
    sampling = structs.replace(family.defaults, **{"seed": prompt.seed} | changed)
    try:
        sampling.check()
        check_sampling_ids(sampling, vocab_size)
    except RequestError as error:
        raise RequestError(f"In '{_PARAM}', {error}", f"{_PARAM}.{error.event.param}") from None
    return sampling


def cache_ids(inputs: Floats, positions: Floats) -> list[int]:
    """What stands for these inputs in the prefix cache, since they are no tokens."""
    return [xxhash.xxh3_64_intdigest(row) for row in np.concatenate([inputs, positions], axis=1)]


class Utterance:
    """Step N reads the text's token N and frame N - 1, and gives frame N. Its input is made anew when it is needed."""

    def __init__(self, choice: int, family: TalkerFamily, sampling: Sampling, max_frames: int) -> None:
        self.choice = choice
        self.frames: list[list[int]] = []
        self.text: list[Floats] = []
        self.has_all_text = False
        self.noise_seed = secrets.randbits(63) if sampling.seed is None else (sampling.seed + choice) % 2**63
        self._family, self._sampling = family, sampling
        self._max_frames = max_frames if sampling.max_tokens is None else min(max_frames, sampling.max_tokens)
        self._end_ids = [*sampling.stop_token_ids, *(() if sampling.ignore_eos else family.end_ids)]
        self._sampler = Sampler(sampling, choice, family.seen_ids, self._end_ids)
        own = structs.replace(_PREDICTOR_SAMPLING, seed=self.noise_seed + 1)
        self.predictor_sampler = Sampler(Sampling(temperature=0) if self._sampler.is_greedy else own, choice, [], ())
        self.has_ended = self.is_cut = not self._max_frames

    def add_text(self, tokens: SpokenTokens) -> None:
        self.has_all_text = tokens.is_last
        if self.has_ended:
            return
        rows = self._family.text[tokens.token_ids]
        self.text += list(
            rows + np.frombuffer(tokens.states, np.float32).reshape(rows.shape) if tokens.states else rows
        )
        self.has_ended = tokens.is_last and not self.text

    @property
    def can_step(self) -> bool:
        return not self.has_ended and (self.has_all_text or len(self.frames) < len(self.text))

    def sample(self, logits: Logits) -> int | None:
        """The next frame's first code, or `None` at the end."""
        ends = logits[self._end_ids]
        logits[self._family.num_codes :] = -np.inf
        logits[self._end_ids] = ends
        if (code := self._sampler.sample(logits)) in self._end_ids:
            self.has_ended = True
            return None
        self._sampler.accept(code)
        return code

    def add_frame(self, frame: list[int]) -> None:
        self.frames.append(frame)
        enough = (_SPARE_SECONDS + _SECONDS_PER_TOKEN * len(self.text)) * self._family.frames_per_second
        has_run_away = self._sampling.max_tokens is None and len(self.frames) >= max(enough, self._sampling.min_tokens)
        self.has_ended = self.is_cut = has_run_away or len(self.frames) >= self._max_frames

    def inputs(self, prefill: Prefill, start: int, stop: int) -> tuple[Floats, Floats]:
        """The inputs at these places of its sequence, and their positions."""
        family, length = self._family, len(prefill.inputs)
        steps = range(max(0, start - length), max(0, stop - length))
        inputs, first = [prefill.inputs[start:stop]], prefill.next_position
        if steps:
            codes = [family.embed_frame(self.frames[step - 1] if step else [family.start_id]) for step in steps]
            inputs.append(family.inputs(np.stack(list(map(self._text_at, steps))), np.stack(codes)))
        later = text_positions(steps.start, steps.stop) + first
        return np.concatenate(inputs), np.concatenate([prefill.positions[start:stop], later])

    def fill(self, prefill: Prefill, chunk: Chunk) -> MultimodalChunk:
        inputs, positions = self.inputs(prefill, chunk.start, chunk.stop)
        token_ids = [0] * len(inputs)
        filled = MultimodalChunk(chunk.slot, chunk.start, token_ids, chunk.num_logits, pages=chunk.pages)
        return replace(filled, embeddings=((0, inputs),), positions=positions)

    def _text_at(self, step: int) -> Floats:
        if step < len(self.text):
            return self.text[step]
        return self._family.text_end if step == len(self.text) else self._family.text_pad
