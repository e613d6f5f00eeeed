"""How the talkers differ: what each reads of its thinker, and what its codes mean."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.safetensors_header import Entry, read_entries
from despina_backends.llm.models.tables import widened
from despina_backends.llm.multimodal import mrope_positions
from despina_backends.llm.runners.base import Floats
from despina_backends.omni.talker.messages import TalkerPrompt
from despina_wire.errors import RequestError, SetupError
from despina_wire.sampling import Sampling

_STORED_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
_NUM_SPECIAL_CODES = 1024
"""At the end of the vocabulary of Qwen3-Omni's talker."""


class EmbeddingTable:
    """Mapped from the checkpoint, so that only the rows that are used take memory."""

    def __init__(self, entries: dict[str, Entry], name: str) -> None:
        if name not in entries or entries[name].dtype not in _STORED_TYPES:
            raise SetupError(f"A talker needs the tensor {name}, in floats, and the checkpoint has none.")
        entry = entries[name]
        self._rows = np.frombuffer(entry.mapped(), _STORED_TYPES[entry.dtype]).reshape(entry.shape)

    def __getitem__(self, token_ids: int | list[int] | NDArray[np.int64]) -> Floats:
        return widened(self._rows[token_ids])


@dataclass(frozen=True)
class Prefill:
    """A talker's prompt, up to the input that has the answer's first token."""

    inputs: Floats
    positions: Floats
    """[inputs, 3]"""

    @property
    def next_position(self) -> np.float32:
        """It may be a fraction, after a video."""
        return np.float32(self.positions[-1, 0] + 1)


class TalkerFamily(ABC):
    """Each step's input has the last frame and the answer's next token: at last `text_end`, and then `text_pad`."""

    reads_every_state: ClassVar[bool]
    """Otherwise it reads the thinker's hidden states only where the prompt has media."""
    default_speaker: ClassVar[str]
    defaults: ClassVar[Sampling]
    frames_per_second: ClassVar[float]
    codes_name: ClassVar[str]

    num_codes: int
    """The ids from here on are not for the vocoder."""
    end_ids: list[int]
    start_id: int
    seen_ids: list[int]
    """Those that a repetition penalty counts from the start."""
    text_end: Floats
    text_pad: Floats

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config = checkpoint.read("config.json")
        self._own: dict[str, Any] = self._config["talker_config"]
        self._entries = read_entries(checkpoint.weight_files())
        self.text = EmbeddingTable(self._entries, "thinker.model.embed_tokens.weight")
        self.codes = [EmbeddingTable(self._entries, self.codes_name)]
        """For each code of a frame."""

    @abstractmethod
    def prompt_length(self, prompt: TalkerPrompt) -> int:
        """Of the `prefill`. Raises if the talker cannot answer this prompt."""

    @abstractmethod
    def prefill(self, prompt: TalkerPrompt, states: Floats, speaker_id: int) -> Prefill: ...

    @abstractmethod
    def inputs(self, text: Floats, codes: Floats) -> Floats:
        """As the talker's graph takes them."""

    def embed_frame(self, frame: list[int]) -> Floats:
        total: Floats = np.sum([table[code] for table, code in zip(self.codes, frame, strict=False)], axis=0)
        return total


class Qwen25Talker(TalkerFamily):
    reads_every_state = True
    default_speaker = "chelsie"
    defaults = Sampling(temperature=0.9, top_k=40, top_p=0.8, repetition_penalty=1.05)
    frames_per_second = 50
    codes_name = "talker.model.embed_tokens.weight"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        own = self._own
        self.start_id, self._pad_id = own["tts_codec_start_token_id"], own["tts_codec_pad_token_id"]
        self.end_ids = [self._pad_id, own["tts_codec_end_token_id"]]
        self.seen_ids = [own["tts_codec_mask_token_id"], self._pad_id, self.start_id]
        self.num_codes = min(self._config["token2wav_config"]["dit_config"]["num_embeds"] + 1, self.start_id)
        self.text_end, self.text_pad = self.text[[own["tts_text_end_token_id"], own["tts_text_pad_token_id"]]]

    def prompt_length(self, prompt: TalkerPrompt) -> int:
        return len(prompt.token_ids) + 1

    def prefill(self, prompt: TalkerPrompt, states: Floats, speaker_id: int) -> Prefill:
        inputs = self.text[[*prompt.token_ids, speaker_id]]
        inputs[:-1][_is_media(prompt)] = 0
        inputs[:-1] += states
        inputs[-1] += self.codes[0][self._pad_id]
        return Prefill(inputs, mrope_positions(len(inputs), prompt.tiles))

    def inputs(self, text: Floats, codes: Floats) -> Floats:
        return text + codes


class Qwen3Talker(TalkerFamily):
    """Its graph takes the codes, the text or a hidden state, and whether it is the latter, side by side."""

    reads_every_state = False
    default_speaker = "ethan"
    defaults = Sampling(temperature=0.9, top_k=50, repetition_penalty=1.05)
    frames_per_second = 12.5
    codes_name = "talker.model.codec_embedding.weight"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        own, config = self._own, self._config
        names = [f"talker.code_predictor.model.codec_embedding.{at}.weight" for at in range(own["num_code_groups"] - 1)]
        self.codes += [EmbeddingTable(self._entries, name) for name in names]
        self.start_id, self.end_ids, self.seen_ids = own["codec_bos_id"], [own["codec_eos_token_id"]], []
        self.num_codes = own["text_config"]["vocab_size"] - _NUM_SPECIAL_CODES
        self.text_end, self.text_pad = self.text[[config["tts_eos_token_id"], config["tts_pad_token_id"]]]

    def prompt_length(self, prompt: TalkerPrompt) -> int:
        return int(self._is_users(prompt).sum()) + len(self._reply_opening(prompt))

    def prefill(self, prompt: TalkerPrompt, states: Floats, speaker_id: int) -> Prefill:
        own, is_kept, is_media = self._own, self._is_users(prompt), _is_media(prompt)
        text = self.text[[*np.array(prompt.token_ids)[is_kept], *self._reply_opening(prompt)]]
        media = np.flatnonzero(is_media[is_kept])
        text[media] = states[is_kept[is_media]]
        preamble = [own["codec_nothink_id"], own["codec_think_bos_id"], own["codec_think_eos_id"], speaker_id]
        codes = self.codes[0][[*preamble, own["codec_pad_id"]]]
        inputs = self.inputs(text, np.pad(codes, [(len(text) - len(codes), 0), (0, 0)]))
        inputs[media, -1] = 1
        places = np.cumsum(is_kept) - 1
        tiles = [structs.replace(tile, start=int(places[tile.start])) for tile in prompt.tiles if is_kept[tile.start]]
        return Prefill(inputs, mrope_positions(len(inputs), tiles))

    def inputs(self, text: Floats, codes: Floats) -> Floats:
        return np.concatenate([codes, text, np.zeros((len(text), 1), np.float32)], axis=1)

    def _is_users(self, prompt: TalkerPrompt) -> NDArray[np.bool_]:
        token_ids = np.array([*prompt.token_ids, -1])
        starts = np.where(token_ids == self._config["im_start_token_id"], np.arange(len(token_ids)), 0)
        is_users: NDArray[np.bool_] = token_ids[np.maximum.accumulate(starts) + 1] == self._config["user_token_id"]
        return is_users[:-1]

    def _reply_opening(self, prompt: TalkerPrompt) -> list[int]:
        """The three tokens that open the assistant's turn, and those that stand beside the codec's preamble."""
        config, token_ids = self._config, prompt.token_ids
        opening = [config["im_start_token_id"], config["assistant_token_id"]]
        for start in range(len(token_ids) - 3, -1, -1):
            if token_ids[start : start + 2] == opening:
                return [*token_ids[start : start + 3], *[config["tts_pad_token_id"]] * 4, config["tts_bos_token_id"]]
        message = "This model speaks only in an assistant's turn, and the prompt opens none; add the generation prompt."
        raise RequestError(message, "add_generation_prompt")


FAMILIES: dict[str, type[TalkerFamily]] = {"qwen2_5_omni": Qwen25Talker, "qwen3_omni_moe": Qwen3Talker}


def talker_family(checkpoint: Checkpoint) -> type[TalkerFamily]:
    return FAMILIES[checkpoint.read("config.json")["model_type"]]


def _is_media(prompt: TalkerPrompt) -> NDArray[np.bool_]:
    is_media = np.zeros(len(prompt.token_ids), np.bool_)
    for tile in prompt.tiles:
        is_media[tile.start : tile.stop] = True
    return is_media
