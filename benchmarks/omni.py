"""A spoken reply of an omni model on random weights: a running server against transformers in float32.

python benchmarks/omni.py FOLDER [--family qwen3_omni_moe] [--rounds 1] [ARGUMENTS OF despina serve]

The checkpoint is written into FOLDER unless it is there. Both sides write the same numbers of tokens and frames, and
take turns. transformers gives its sound only at the end, and has four replies both as a batch and one after another.
"""

import argparse
import base64
import statistics
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, logging

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.machine import usable_cores
from despina_wire.tts import SAMPLE_RATE

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.omni_checkpoints import FAMILIES, load_omni, write_tiny_omni
from support.servers import serving, user

QUESTIONS = [f"Tell me a long story about {topic}, and read it aloud." for topic in ("owls", "rain", "maps", "salt")]
REPLY_TOKENS = 48
FRAMES = {"qwen3_omni_moe": 150, "qwen2_5_omni": 150}
"""Twelve seconds of sound, and three."""

_ROPE = {"rope_scaling": {"mrope_section": [24, 20, 20]}, "head_dim": 128}
_HEADS = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 6, "moe_intermediate_size": 384}
_ENCODERS = {"audio_config": {"output_dim": 1024}, "vision_config": {"out_hidden_size": 1024}}
_PREDICTOR = {"intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
_PREDICTOR |= {"num_hidden_layers": 5}
SIZES: dict[str, dict[str, Any]] = {
    # The code predictor and the vocoder have their published sizes.
    "qwen3_omni_moe": {
        "thinker_config": _ENCODERS | {"text_config": _HEADS | _ROPE | _EXPERTS | {"num_hidden_layers": 12}},
        "talker_config": {
            "text_config": _HEADS
            | _ROPE
            | _EXPERTS
            | {"num_hidden_layers": 10, "intermediate_size": 2048, "shared_expert_intermediate_size": 768}
            | {"vocab_size": 3072},
            "code_predictor_config": _HEADS | _PREDICTOR | {"num_code_groups": 16, "vocab_size": 2048},
            "thinker_hidden_size": 1024,
            "num_code_groups": 16,
            "codec_eos_token_id": 2150,
        },
        "code2wav_config": {"codebook_size": 2048, "num_quantizers": 16, "decoder_dim": 1536, "sliding_window": 72}
        | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 8}
        | {"num_attention_heads": 16, "num_key_value_heads": 16},
    },
    # The talker has the size of the 3B model's. The published vocoder is far slower than real time on a CPU.
    "qwen2_5_omni": {
        "thinker_config": _ENCODERS
        | {"text_config": _HEADS | _ROPE | {"num_hidden_layers": 24, "intermediate_size": 4096}},
        "talker_config": {"hidden_size": 896, "embedding_size": 1024, "intermediate_size": 4864}
        | {"num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2, "head_dim": 64}
        | {"rope_scaling": {"mrope_section": [16, 16, 0]}},
        "token2wav_config": {
            "dit_config": {"hidden_size": 256, "num_hidden_layers": 8, "num_attention_heads": 4, "head_dim": 64}
            | {"look_ahead_layers": [3], "look_backward_layers": [0, 6]},
            "bigvgan_config": {"upsample_initial_channel": 512},
        },
    },
}  # fmt: skip


class Reference:
    def __init__(self, folder: Path, num_frames: int) -> None:
        self._model, self._num_frames = load_omni(folder), num_frames
        self._tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
        self._template = Checkpoint(folder).read("chat_template.json")["chat_template"]

    def seconds(self, questions: list[str]) -> float:
        started = time.perf_counter()
        inputs = self._tokenizer.apply_chat_template(
            list(map(user, questions)), chat_template=self._template, add_generation_prompt=True, padding=True,
            return_tensors="pt",
        )  # fmt: skip
        lengths = {"thinker": REPLY_TOKENS, "talker": self._num_frames}
        limits = {f"{part}_{end}_new_tokens": count for part, count in lengths.items() for end in ("min", "max")}
        self._model.generate(**inputs, **limits, speaker="Ethan", thinker_do_sample=True)
        return time.perf_counter() - started


def spoken(server: Any, question: str, num_frames: int) -> tuple[float, float, float]:
    """The seconds to the first sound and to the last, and those of the sound."""
    started, first, num_bytes = time.perf_counter(), 0.0, 0
    stages = [{"max_tokens": count, "ignore_eos": True} for count in (REPLY_TOKENS, num_frames)]
    for chunk in server.client.chat.completions.create(
        model="default",
        messages=user(question),
        modalities=["text", "audio"],
        audio={"voice": "Ethan", "format": "pcm16"},
        stream=True,
        extra_body={"sampling_params_list": stages, "cache_salt": uuid.uuid4().hex},
    ):
        if data := getattr(chunk.choices[0].delta.audio, "data", None):
            first, num_bytes = first or time.perf_counter() - started, num_bytes + len(base64.b64decode(data))
    return first, time.perf_counter() - started, num_bytes / 2 / SAMPLE_RATE


def measure(server: Any, reference: Reference, num_frames: int) -> dict[str, float]:
    first, whole, length = spoken(server, QUESTIONS[0], num_frames)
    theirs, started = reference.seconds(QUESTIONS[:1]), time.perf_counter()
    with ThreadPoolExecutor(len(QUESTIONS)) as pool:
        list(pool.map(lambda question: spoken(server, question, num_frames), QUESTIONS))
    four, batch = time.perf_counter() - started, reference.seconds(QUESTIONS)
    print(
        f"{length:.1f} s of sound: first after {first:.2f} s, all after {whole:.1f} s against {theirs:.1f} s;", end=" "
    )
    print(f"four after {four:.1f} s against {batch:.1f} s", flush=True)
    return {
        "first sound, as a share of transformers' time": first / theirs,
        "whole reply, times as fast": theirs / whole,
        "four at once, against a batch": batch / four,
        "four at once, against one after another": len(QUESTIONS) * theirs / four,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--family", choices=FAMILIES, default=FAMILIES[0])
    parser.add_argument("--rounds", type=int, default=1)
    arguments, others = parser.parse_known_args()
    folder, num_frames = arguments.folder, FRAMES[arguments.family]
    logging.set_verbosity_error()
    torch.set_num_threads(usable_cores())
    if not folder.exists():
        write_tiny_omni(arguments.family, folder, overrides=SIZES[arguments.family], dtype=torch.bfloat16)
    with serving(folder, *others) as server:
        spoken(server, QUESTIONS[0], num_frames // 10)
        reference = Reference(folder, num_frames) if arguments.rounds else None
        rounds = [measure(server, reference, num_frames) for _ in range(arguments.rounds) if reference]
        held = {name: process.memory_full_info().pss >> 20 for name, process in server.stages().items()}
    for name in rounds[0] if rounds else ():
        print(f"{name}: {statistics.median(each[name] for each in rounds):.3g}")
    num_weights = sum(path.stat().st_size for path in folder.glob("*.safetensors")) // 2
    print(f"{num_weights >> 20} Mi weights; MiB of each process: {held}")


if __name__ == "__main__":
    main()
