"""Chats with sound, pictures and video: as requests to Despina, and as transformers' inputs."""

import base64
import io
import math
import re
import wave
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from types import SimpleNamespace

import av
import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.options import PromptOptions
from despina_backends.media.video import sample_frames
from despina_backends.omni.input_processor import OmniInputProcessor
from despina_wire.packing import Blob
from despina_wire.requests import Attachment, Message
from support.media import data_uri, saved
from support.vision import noise

RATE = 16_000


def babble(seconds, seed=0):
    """Tones that change as syllables do, over faint noise. A WAV of 16 bits holds it exactly."""
    random, count = np.random.default_rng(seed), round(seconds * RATE)
    pitches, levels = (random.uniform(*span, count // 2400 + 1).repeat(2400)[:count] for span in [(100, 3e3), (0, 0.7)])
    samples = levels**2 * (np.sin(2 * np.pi * pitches.cumsum() / RATE) + random.normal(0, 0.1, count))
    return (np.rint(samples * 2**15) / 2**15).astype(np.float32)


def _pcm(samples):
    return np.rint(samples * 2**15).astype(np.int16)


def wav(samples):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes(_pcm(samples).tobytes())
    return file.getvalue()


@dataclass
class Film:
    """Every one of its frames is sampled. Their sides are whole tokens in both families."""

    num_frames: int
    fps: float = 2
    sound: np.ndarray | None = None
    size: tuple[int, int] = (224, 224)

    @cached_property
    def file(self):
        with av.open(file := io.BytesIO(), "w", "matroska") as output:
            video = output.add_stream("libx264", Fraction(self.fps).limit_denominator(100))
            video.width, video.height = self.size
            if self.sound is not None:
                audio = output.add_stream("pcm_s16le", RATE, layout="mono")
                frame = av.AudioFrame.from_ndarray(_pcm(self.sound)[None], "s16", "mono")
                frame.sample_rate = RATE
                output.mux([*audio.encode(frame), *audio.encode()])
            for index in range(self.num_frames):
                output.mux(video.encode(av.VideoFrame.from_image(noise(*self.size, seed=index))))
            output.mux(video.encode())
        return file.getvalue()


def _kind(part):
    return {str: "text", np.ndarray: "audio", Film: "video"}.get(type(part), "image")


def messages_of(*turns):
    """The user and the assistant take turns. A turn is a list of texts, images, arrays of samples and films."""

    def content(part):
        match _kind(part):
            case "text":
                return {"type": "text", "text": part}
            case "audio":
                data = base64.b64encode(wav(part)).decode()
                return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
            case "video":
                return {"type": "video_url", "video_url": {"url": data_uri(part.file, "video/x-matroska")}}
        return {"type": "image_url", "image_url": {"url": data_uri(saved(part))}}

    return [
        {"role": ("user", "assistant")[at % 2], "content": list(map(content, turn))} for at, turn in enumerate(turns)
    ]


def wire_message(*parts):
    """The same as one of the user's turns, for a stage's engine."""
    message, files = Message(role="user", content="", attachments=[]), {"audio": wav, "image": saved}
    for part in parts:
        if (kind := _kind(part)) == "text":
            message.content += part
        else:
            file = Blob(part.file if kind == "video" else files[kind](part))
            message.attachments.append(Attachment(kind=kind, file=file, at=len(message.content)))
    return message


def load_omni_processor(folder, **options):
    return OmniInputProcessor(Checkpoint(folder), PromptOptions(checkpoint=str(folder), **options))


def omni_inputs(folder, *turns, use_audio_in_video=False, system=None, enable_thinking=True, **sizes):
    """The thinker's inputs, from those parts of the model's processor that need no torchvision.

    Each sound's features are made alone, since in a batch Qwen3-Omni's depend on the longest.
    """
    checkpoint, tokenizer = Checkpoint(folder), transformers.AutoTokenizer.from_pretrained(folder)
    images = Qwen2VLImageProcessorPil.from_pretrained(folder, **sizes)
    processor = object.__new__(getattr(transformers, checkpoint.read("preprocessor_config.json")["processor_class"]))
    vars(processor).update(
        {f"{name}_token": getattr(tokenizer, f"{name}_token") for name in ("audio", "video", "audio_bos", "audio_eos")},
        feature_extractor=transformers.WhisperFeatureExtractor.from_pretrained(folder),
        video_processor=SimpleNamespace(merge_size=images.merge_size),
    )
    found = defaultdict(list)

    def hear(samples):
        inputs, (text,) = processor._process_audio([samples], **processor.audio_kwargs, return_tensors="pt")
        found["input_features"].append(inputs["input_features"][0].T)
        found["feature_attention_mask"].append(inputs["feature_attention_mask"][0])
        return inputs, text

    def expand(part):
        if _kind(part) == "audio":
            return hear(part)[1]
        if _kind(part) == "image":
            for name, value in (inputs := images([part], return_tensors="pt")).items():
                found[name].append(value)
            return tokenizer.image_token * int(inputs["image_grid_thw"].prod() // 4)
        video = _video_inputs(images, part)
        for name, value in video.items():
            found[name].append(value)
        if not (use_audio_in_video and part.sound is not None):
            return processor.replace_video_token(video, 0, load_audio_from_video=False)
        rates = {name: getattr(processor, name) for name in ("position_id_per_seconds", "seconds_per_chunk")}
        plain = {name: value.numpy() for name, value in video.items()}
        return processor.replace_video_with_audio_token(plain, 0, hear(part.sound)[0], 0, **rates)

    messages = [{"role": "system", "content": system}] if system else []
    for at, turn in enumerate(turns):
        content = [{"type": _kind(part), "text": part} for part in turn]
        messages.append({"role": ("user", "assistant")[at % 2], "content": content})
    template = checkpoint.read("chat_template.json")["chat_template"]
    options = {"add_generation_prompt": True, "enable_thinking": enable_thinking}
    text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
    media = (part for turn in turns for part in turn if _kind(part) != "text")
    pads = "|".join(re.escape(getattr(tokenizer, f"{kind}_token")) for kind in ("audio", "image", "video"))
    inputs = dict(tokenizer(re.sub(pads, lambda _: expand(next(media)), text), return_tensors="pt"))
    if features := found.pop("input_features", None):
        inputs["input_features"] = pad_sequence(features, batch_first=True).mT
        inputs["feature_attention_mask"] = pad_sequence(found.pop("feature_attention_mask"), batch_first=True)
    return inputs | {name: torch.cat(each) for name, each in found.items()} | {"use_audio_in_video": use_audio_in_video}


def _video_inputs(images, film):
    """A frame's patches are an image's, which holds it twice. So each pair of frames gives one of those two."""
    frames = sample_frames(film.file, "video", fps=math.inf, max_frames=64, longest_side=4096).images
    inputs = images(frames + frames[-1:] * (len(frames) % 2), return_tensors="pt")
    _, rows, columns = inputs["image_grid_thw"][0].tolist()
    patches = inputs["pixel_values"].view(-1, 2, rows * columns, 3, 2, images.patch_size**2)[..., 0, :]
    return {
        "pixel_values_videos": patches.permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1),
        "video_grid_thw": torch.tensor([[len(patches), rows, columns]]),
        "video_second_per_grid": torch.tensor([2 / film.fps]),
    }


def for_generate(inputs):
    """The same inputs for the whole model's `generate`, which would hand pixels to the talker too."""
    return {f"thinker_{name}" if name.startswith("pixel_") else name: value for name, value in inputs.items()}


@torch.inference_mode()
def thinker_reply(model, inputs, count):
    """Its greedy tokens, and the log-probability of each."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.thinker.generate(**inputs, max_new_tokens=count, **options)
    token_ids = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    return token_ids, [float(row[0].log_softmax(-1).max()) for row in output.logits]
