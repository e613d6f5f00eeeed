"""A vision-language model's three stages' engines with no Triton, and transformers' results."""

import sys
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoTokenizer,
    Gemma3Processor,
    Idefics3Processor,
)
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.lfm2_vl.processing_lfm2_vl import Lfm2VlProcessor
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.options import PromptOptions
from despina_backends.vision.engine import VisionEngine
from despina_backends.vision.input_processor import VisionInputProcessor
from despina_backends.vision.kind import SeeOptions
from despina_backends.vision.task import VisionTask
from despina_wire.packing import Blob, pack
from despina_wire.requests import Attachment, ChatRequest, Message
from support.engines import Run, running_engine
from support.jobs import Call
from support.media import saved

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QWENS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]


def noise(width, height, seed=0):
    """Smooth enough to survive resizing, and unlike itself under any turn or shift."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 8 + 2, width // 8 + 2, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def disc(color, size=(256, 256)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), min(size) / 3, color)
    return image


def user_message(*parts, role="user", detail="auto"):
    """Each part is text, an image, or the bytes of a video."""
    message = Message(role=role, content="", attachments=[])
    for part in parts:
        if isinstance(part, str):
            message.content += part
        else:
            kind, data = ("video", part) if isinstance(part, bytes) else ("image", saved(part))
            message.attachments.append(Attachment(kind=kind, file=Blob(data), at=len(message.content), detail=detail))
    return message


def chat_request(*messages, **fields):
    usual = {"temperature": 0, "max_tokens": 8, "return_token_ids": True}
    return ChatRequest(messages=list(messages), **usual | fields)


def load_input_processor(folder, **options):
    return VisionInputProcessor(Checkpoint(folder), PromptOptions(checkpoint=str(folder), **options))


class Stages:
    def __init__(self, folder, input_processor, vision_engine, engine):
        self.folder, self.input_processor, self.vision_engine, self.engine = (
            folder,
            input_processor,
            vision_engine,
            engine,
        )

    def encode(self, request):
        task = self.input_processor.task(request)
        if not isinstance(task, VisionTask):
            return task
        return Call(self.vision_engine, pack(task).decode(VisionTask)).result()

    def run(self, *messages, **fields):
        return Run(self.engine, task=self.encode(chat_request(*messages, **fields)))


@contextmanager
def running_stages(folder, precision="fp32", **engine_options):
    vision_engine = VisionEngine(SeeOptions(checkpoint=str(folder), precision=precision))
    try:
        with running_engine(folder, precision=precision, **engine_options) as engine:
            yield Stages(folder, load_input_processor(folder), vision_engine, engine)
    finally:
        vision_engine.close()


def load_vlm_reference(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def _rendered(tokenizer, parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    messages = [{"role": "user", "content": content}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def _images(parts):
    return [part for part in parts if not isinstance(part, str)]


def _expanded(folder, parts, placeholder, replacements):
    """For the processors that need torchvision, whose two halves are joined here."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    first, *others = _rendered(tokenizer, parts).split(placeholder)
    text = first + "".join(new + after for new, after in zip(replacements, others, strict=True))
    token_ids = tokenizer(text, return_tensors="pt")["input_ids"]
    return {"input_ids": token_ids, "mm_token_type_ids": (token_ids == tokenizer.vocab[placeholder]).int()}


def _without_torchvision(module):
    """A module of transformers' that imports torchvision, for those of its parts that do not use it."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.v2"):
            patch.setitem(sys.modules, name, MagicMock())
        return import_module(f"transformers.models.{module}")


def smolvlm_inputs(folder, parts, **options):
    config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    side = config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor
    processor = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, side * side)
    return dict(processor([_images(parts)], _rendered(tokenizer, parts), return_tensors="pt", **options))


def qwen_inputs(folder, parts, **options):
    inputs = dict(Qwen2VLImageProcessorPil.from_pretrained(folder)(_images(parts), return_tensors="pt", **options))
    counts, pad = (inputs["image_grid_thw"].prod(-1) // 4).tolist(), "<|image_pad|>"
    return inputs | _expanded(folder, parts, pad, [pad * count for count in counts])


def gemma3_inputs(folder, parts, **options):
    tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=tokens)
    count = AutoConfig.from_pretrained(folder).mm_tokens_per_image
    processor = Gemma3Processor(Gemma3ImageProcessorPil.from_pretrained(folder), tokenizer, image_seq_length=count)
    return dict(processor([_images(parts)], _rendered(tokenizer, parts), return_tensors="pt", **options))


def gemma4_inputs(folder, parts, **options):
    inputs = dict(Gemma4ImageProcessorPil.from_pretrained(folder)(_images(parts), return_tensors="pt", **options))
    texts = [f"<|image>{'<|image|>' * int(count)}<image|>" for count in inputs.pop("num_soft_tokens_per_image")]
    return inputs | _expanded(folder, parts, "<|image|>", texts)


def mistral3_inputs(folder, parts, **options):
    tokenizer, module = AutoTokenizer.from_pretrained(folder), _without_torchvision("pixtral.processing_pixtral")
    processor = module.PixtralProcessor(PixtralImageProcessorPil.from_pretrained(folder), tokenizer, 14, 2)
    return dict(processor(_images(parts), _rendered(tokenizer, parts), return_tensors="pt", **options))


def lfm2_inputs(folder, parts, **options):
    """Its image processor has no form for Pillow. So its layout, patches and tokens are taken, and Pillow resizes."""
    module = _without_torchvision("lfm2_vl.image_processing_lfm2_vl")
    layout = object.__new__(module.Lfm2VlImageProcessor)
    vars(layout).update(Checkpoint(folder).read("preprocessor_config.json") | options)
    names = "downsample_factor min_tiles max_tiles min_image_tokens max_image_tokens encoder_patch_size tile_size"
    settings = {name: getattr(layout, name) for name in [*names.split(), "max_pixels_tolerance"]}
    processor = MagicMock(image_token="<image>", image_thumbnail_token="<|img_thumbnail|>")
    processor.image_start_token, processor.image_end_token = "<|image_start|>", "<|image_end|>"
    side, crops, texts = layout.tile_size, [], []

    def resized(image, *size):
        return torch.tensor(np.array(image.resize(size, layout.resample))).permute(2, 0, 1)[None] / 127.5 - 1

    for image in _images(parts):
        splits, rows, columns, height, width = layout._get_split_layout(image.height, image.width, **settings)
        if splits:
            crops += module.split_to_tiles(resized(image, columns * side, rows * side), rows, columns)[0].split(1)
        crops.append(resized(image, width, height))
        counts = (side // 32) ** 2, height * width // 32**2
        texts.append(Lfm2VlProcessor._build_image_tokens(processor, rows, columns, *counts, True, True))
    patches = [module.convert_image_to_patches(crop, 16) for crop in crops]
    padded, masks = zip(*(module.pad_along_first_dim(each, 256) for each in patches), strict=True)
    return {
        "input_ids": _expanded(folder, parts, "<image>", texts)["input_ids"],
        "pixel_values": torch.cat(padded),
        "pixel_attention_mask": torch.stack(masks),
        "spatial_shapes": torch.tensor([crop.shape[2:] for crop in crops]) // 16,
    }


def reference_inputs(folder, parts, **options):
    """What the model's own processor makes of a user's message."""
    makers = {"smolvlm": smolvlm_inputs, "gemma3": gemma3_inputs, "gemma4": gemma4_inputs}
    makers |= {"mistral3": mistral3_inputs, "lfm2_vl": lfm2_inputs}
    return makers.get(Checkpoint(folder).read("config.json")["model_type"], qwen_inputs)(folder, parts, **options)


@torch.inference_mode()
def reference_reply(model, inputs, count=8):
    """Its greedy tokens, and the log-probability of each."""
    inputs = {"attention_mask": torch.ones_like(inputs["input_ids"])} | inputs
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**inputs, max_new_tokens=count, **options)
    token_ids = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    return token_ids, [float(row[0].log_softmax(-1).max()) for row in output.logits]


PARTS = ["Compare ", noise(300, 170), " with", noise(90, 200, seed=1), noise(30, 20, seed=2), "in a few words."]


def assert_same_reply(stages, message, inputs, **fields):
    run = stages.run(message, logprobs=0, **fields)
    token_ids, logprobs = reference_reply(load_vlm_reference(stages.folder), inputs)
    assert run.events[0].prompts[0].token_ids == inputs["input_ids"][0].tolist()
    assert run.token_ids() == token_ids
    assert [token.logprob for token in run.tokens()] == pytest.approx(logprobs, abs=1e-3)
    return run
