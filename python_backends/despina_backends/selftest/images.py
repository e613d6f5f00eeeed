"""Make a picture with the three image stages' engines, and hold it against diffusers' own on the CPU."""

import io
import queue
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from PIL import Image

from despina_backends.core.engine import Job, Sink
from despina_backends.diffusion.decoder import DecodeEngine
from despina_backends.diffusion.encoder import EncodeEngine
from despina_backends.diffusion.engine import DenoiseEngine
from despina_backends.diffusion.kind import DiffusionOptions
from despina_backends.selftest import pipelines
from despina_backends.selftest.comparison import Comparison, Target, relative_error
from despina_backends.selftest.graphs import Arrays, compare
from despina_wire.errors import RequestError
from despina_wire.images import GeneratedImage, ImageRequest
from despina_wire.packing import pack

_REQUEST: dict[str, Any] = {"prompt": "a red fox", "num_inference_steps": 3, "width": 96, "height": 64}
_SEED = 7


def picture(target: Target) -> Comparison:
    pipeline = pipelines.write_pipeline(pipelines.flux if target.path == "flux" else pipelines.stable, target.folder)
    for network in pipeline.components.values():
        if isinstance(network, torch.nn.Module):
            network.eval()
    expected = _drawn(pipeline)
    options = DiffusionOptions(**target.options, embedding_cache_mb=0)
    with ExitStack() as stack:
        encoder = stack.enter_context(closing(EncodeEngine(options)))
        denoiser = stack.enter_context(closing(DenoiseEngine(options)))
        decoder = stack.enter_context(closing(DecodeEngine(options)))

        def run() -> Arrays:
            carries = queue.SimpleQueue[Any]()
            task = encoder.encode(ImageRequest(seed=_SEED, **_REQUEST), lambda: None)
            sink = SimpleNamespace(emit=lambda _: None, hand_on=carries.put, close=carries.put)
            denoiser.submit(_as_sent(task), Job(cast(Sink, sink)))
            if (carry := carries.get()).failure:
                raise RequestError.from_event(carry.failure)
            events = decoder.decode(_as_sent(carry), lambda: None)
            return [_centred(Image.open(io.BytesIO(each.data))) for each in events if isinstance(each, GeneratedImage)]

        parts = [part for engine in (encoder, denoiser, decoder) for part in engine.describe().runs_on]
        comparison = compare(target, parts, run, expected, "a small picture in 3 steps")
    if all(part.precision != "bf16" for part in parts):
        return comparison
    # Over a whole pipeline bf16 strays far, in diffusers too.
    rounding = relative_error(_drawn(pipeline.to(torch.bfloat16)), expected)
    return replace(comparison, tolerance=max(comparison.tolerance, 2 * rounding))


def _drawn(pipeline: Any) -> Arrays:
    return [_centred(each) for each in pipeline(generator=torch.Generator().manual_seed(_SEED), **_REQUEST).images]


def _as_sent(record: Any) -> Any:
    return pack(record).decode(type(record))


def _centred(image: Image.Image) -> Any:
    """Or the grey that all pictures share would count as agreement."""
    return np.asarray(image, np.float32) - 127.5
