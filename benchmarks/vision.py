"""Time to the first token for one image: a running server against transformers in float32, on the same tiles.

despina serve HuggingFaceTB/SmolVLM-256M-Instruct &
python benchmarks/vision.py [--url http://127.0.0.1:8000] [--detail auto] [--size 640 480] [--rounds 5] [--image FILE]

Both start from the file's bytes, and each round has its own cache partition. The replies are then compared token by
token: the KL divergence is over the server's 20 likeliest tokens, with all the others as one.
"""

import argparse
import base64
import io
import json
import math
import random
import statistics
import time
import uuid
from pathlib import Path
from typing import Any

import httpx
import torch
from PIL import Image, ImageDraw, ImageOps
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.core.machine import usable_cores
from despina_backends.vision.families import load_processor

QUESTION = "Describe this picture."
REPLY_TOKENS = 40


def drawing(size: tuple[int, int], seed: int) -> bytes:
    """Shapes and a word over a gradient, as a JPEG."""
    chance, (width, height) = random.Random(seed), size
    colors = chance.sample(["red", "green", "blue", "orange", "purple", "brown", "gray", "yellow"], 4)
    image = ImageOps.colorize(Image.linear_gradient("L").resize(size), "white", colors[0])
    draw = ImageDraw.Draw(image)
    for shape, color in zip((draw.ellipse, draw.rectangle, draw.ellipse), colors[1:], strict=True):
        left, top = chance.uniform(0, 0.7) * width, chance.uniform(0.25, 0.7) * height
        shape((left, top, left + width / 4, top + height / 4), color)
    draw.text((width / 10, 0), chance.choice(["OPEN", "Platform 9", "Sale 40%"]), "black", font_size=height / 6)
    file = io.BytesIO()
    image.save(file, "JPEG")
    return file.getvalue()


class Served:
    def __init__(self, url: str, model: str, detail: str) -> None:
        self._http, self._model, self._detail = httpx.Client(base_url=url, timeout=600, trust_env=False), model, detail

    def first_token(self, file: bytes, partition: str) -> float:
        started = time.perf_counter()
        body = self._body(file, partition) | {"stream": True, "max_tokens": 1}
        with self._http.stream("POST", "/v1/chat/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {") and json.loads(line[6:])["choices"][0]["delta"].get("content"):
                    return time.perf_counter() - started
        raise RuntimeError("The reply is empty.")

    def reply(self, file: bytes, partition: str) -> Any:
        wanted = {"max_tokens": REPLY_TOKENS, "logprobs": True, "top_logprobs": 20, "return_tokens_as_token_ids": True}
        return (
            self._http.post("/v1/chat/completions", json=self._body(file, partition) | wanted).raise_for_status().json()
        )

    def _body(self, file: bytes, partition: str) -> dict[str, Any]:
        image = {"url": f"data:image/jpeg;base64,{base64.b64encode(file).decode()}", "detail": self._detail}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": QUESTION}]
        messages = [{"role": "user", "content": content}]
        return {"model": self._model, "messages": messages, "temperature": 0, "cache_salt": partition}


class Reference:
    def __init__(self, model: str, detail: str) -> None:
        checkpoint = find_checkpoint(model)
        tokenizer, tokens_per_tile = (
            AutoTokenizer.from_pretrained(checkpoint.folder),
            checkpoint.read("processor_config.json")["image_seq_len"],
        )
        self._ours, self._detail = load_processor(checkpoint), detail
        self._model = AutoModelForImageTextToText.from_pretrained(checkpoint.folder, dtype=torch.float32).eval()
        self._processor = Idefics3Processor(
            Idefics3ImageProcessorPil.from_pretrained(checkpoint.folder), tokenizer, tokens_per_tile
        )
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
        self._prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    @torch.inference_mode()
    def first_token(self, file: bytes) -> tuple[float, int, Any]:
        """The seconds, the number of tiles, and the model's output."""
        started = time.perf_counter()
        image = Image.open(io.BytesIO(file)).convert("RGB")
        longest = max(self._ours.image(image.size, self._detail, self._ours.parse_kwargs({})).sizes[0])
        inputs = self._processor([[image]], self._prompt, size={"longest_edge": longest}, return_tensors="pt")
        output = self._model(**inputs, logits_to_keep=1)
        return time.perf_counter() - started, inputs["pixel_values"].shape[1], output

    @torch.inference_mode()
    def compare(self, output: Any, reply: Any) -> list[tuple[float, bool]]:
        """For each token of the server's reply, the KL divergence, and whether transformers would choose it too."""
        cache, tokens = output.cache, reply["choices"][0]["logprobs"]["content"]
        if cache.get_seq_length() != reply["usage"]["prompt_tokens"]:
            raise RuntimeError("The two prompts differ in length.")
        later = self._model(input_ids=torch.tensor([[_id(token) for token in tokens]]), cache=cache)
        rows = torch.cat([output.logits[0], later.logits[0, :-1]]).double().softmax(-1)
        return [
            (_divergence(row, token), row.argmax().item() == _id(token))
            for row, token in zip(rows, tokens, strict=True)
        ]


def _id(token: dict[str, Any]) -> int:
    return int(token["token"].removeprefix("token_id:"))


def _divergence(exact: torch.Tensor, token: dict[str, Any]) -> float:
    pairs = [(float(exact[_id(each)]), math.exp(each["logprob"])) for each in token["top_logprobs"]]
    rest = [max(1e-7, 1 - sum(side)) for side in zip(*pairs, strict=True)]
    return sum(expected * math.log(expected / found) for expected, found in [*pairs, rest])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a SmolVLM")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--detail", choices=["auto", "low", "high"], default="auto")
    parser.add_argument("--size", type=int, nargs=2, default=(640, 480), help="of the drawings")
    parser.add_argument("--picture", type=Path, help="in place of the drawings")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(usable_cores())
    served, reference = (
        Served(arguments.url, arguments.model, arguments.detail),
        Reference(arguments.model, arguments.detail),
    )
    served.first_token(drawing((64, 64), 0), uuid.uuid4().hex)
    reference.first_token(drawing((64, 64), 0))
    ours, again, theirs, compared = [], [], [], []
    for seed in range(arguments.rounds):
        file = arguments.image.read_bytes() if arguments.image else drawing(tuple(arguments.size), seed)
        ours.append(served.first_token(file, partition := uuid.uuid4().hex))
        again.append(served.first_token(file, partition))
        seconds, num_tiles, output = reference.first_token(file)
        theirs.append(seconds)
        compared += reference.compare(output, served.reply(file, partition))
    print(f"{num_tiles} tile(s), medians of {arguments.rounds} rounds")
    for name, times in {"transformers": theirs, "despina": ours, "despina, asked again": again}.items():
        print(f"{name:22}{statistics.median(times):7.3f} s  ({min(times):.3f} to {max(times):.3f})")
    print(f"despina is {statistics.median(theirs) / statistics.median(ours):.2f} times as fast")
    kl, agreement = (statistics.fmean(column) for column in zip(*compared, strict=True))
    print(f"over {len(compared)} tokens: mean KL {kl:.4f}, same top token {agreement:.1%}")


if __name__ == "__main__":
    main()
