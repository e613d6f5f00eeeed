"""A model of transformers over our static KV cache, with its decode steps replayed as CUDA graphs."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from despina_backends.llm.models.shapes import MAX_DECODE_WIDTH
from despina_backends.llm.runners.chunk import LoraRequest
from despina_backends.llm.runners.device.cuda_graphs import CapturedGraphs, HostReads, Inputs, Recorder
from despina_backends.llm.runners.device.runner import DeviceSlotStore, PaddedBatch, rounded
from despina_backends.llm.runners.dtypes import PRECISIONS, TOLERANCES
from despina_backends.llm.runners.image_hooks import ImageHooks

_MAX_REPLAYED_LOGITS = 256
_PROBE_TOKENS = 6

IMPLEMENTATION = "despina_slots"
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's, which plans anew for each width of a prompt."""

NextCache = Callable[[Tensor], Tensor]
"""Given a layer's new keys or values, it returns the slots for them: [rows, heads, capacity, head_size]."""


class AttentionPass:
    """One forward pass's attention, which keeps the keys and values in our KV cache and not in transformers' own."""

    def __init__(
        self,
        next_cache: NextCache,
        positions: Tensor,
        starts: Tensor,
        length: int,
        image_ends: dict[bool, Tensor] | None = None,
    ) -> None:
        """`image_ends` is by whether a layer has a window, for those in which an image's tokens see each other.

        It gives the position of the last token that each token sees.
        """
        self._image_ends = image_ends or {}
        self._next_cache = next_cache
        self._length = length
        offsets = torch.arange(positions.shape[1], device=positions.device)
        self._cache_positions = (starts[:, None] + offsets)[:, None, :, None]
        self._positions, self._key_positions = positions, torch.arange(length, device=positions.device)
        self._masks: dict[tuple[int, int], Tensor] = {}
        self.windows: list[int] = []
        """Each layer's so far. 0 is none."""

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with sdpa_kernel(_KERNELS):
                yield
        finally:
            _current.reset(token)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int,
        cap: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """The heads that share their keys stand as more queries of one head, so the cache is read once."""
        rows, heads, width, size = queries.shape
        self.windows.append(window)
        keys, values = self._append(keys), self._append(values)
        grouped = queries.reshape(rows, keys.shape[1], -1, size)
        mask = self._mask(window, heads // keys.shape[1], queries.dtype)
        if cap or sinks is not None:
            scores = grouped @ keys.mT * scale
            scores = ((scores / cap).tanh() * cap if cap else scores) + mask
            if sinks is not None:  # A head's sink is one more score, whose value is zero.
                column = sinks[:, None].expand(rows, heads, width).reshape(*scores.shape[:3], 1)
                scores = torch.cat([scores, column.to(scores.dtype)], -1)
            attended = scores.softmax(-1, torch.float32)[..., : self._length].to(values.dtype) @ values
        else:
            attended = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        return attended.reshape(rows, heads, width, -1).transpose(1, 2)

    def _append(self, new: Tensor) -> Tensor:
        cache = self._next_cache(new)
        return cache.scatter_(2, self._cache_positions.expand_as(new), new.to(cache.dtype))[:, :, : self._length]

    def _mask(self, window: int, repeats: int, dtype: torch.dtype) -> Tensor:
        if (window, repeats) not in self._masks:
            is_hidden = self._key_positions > self._image_ends.get(window > 0, self._positions)[:, None, :, None]
            if window:
                is_hidden |= self._key_positions <= self._positions[:, None, :, None] - window
            mask = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
            self._masks[window, repeats] = mask.repeat(1, 1, repeats, 1)
        return self._masks[window, repeats]


_current: ContextVar[AttentionPass] = ContextVar("pass")


def _attention(
    _module: object, query: Tensor, key: Tensor, value: Tensor, attention_mask: object = None, **settings: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("its attention has a bias")
    scale = settings.get("scaling") or query.shape[-1] ** -0.5
    window, cap = settings.get("sliding_window") or 0, settings.get("softcap") or 0
    return _current.get().attend(query, key, value, scale, window, cap, settings.get("s_aux")), None


AttentionInterface.register(IMPLEMENTATION, _attention)


class NotStaticError(Exception):
    """The model is as it was, and needs a cache of its own kind."""


class StaticNetwork:
    def __init__(
        self,
        model: Any,
        recorder: Recorder | None,
        use_adapter: Callable[[LoraRequest | None], None] = lambda _: None,
        image_layer_types: Sequence[str] = (),
    ) -> None:
        """`model` must have been loaded with eager attention, which ours is checked against.

        In the types of layer that are given, an image's tokens see each other both ways.
        """
        self._image_layer_types = image_layer_types
        self._model, self._use_adapter = model, use_adapter
        self.device, self.dtype = model.device, model.dtype
        self.precision = next(name for name, dtype in PRECISIONS.items() if dtype == self.dtype)
        self._images = ImageHooks(model)
        self.embedding_width = self._images.width
        self.shapes: list[tuple[int, int]] = []
        host_reads = self._take_over(model.config.get_text_config())
        self.why_no_graphs = f"the model reads a tensor's value in {host_reads[0]}" if host_reads else ""
        self.graphs: CapturedGraphs | None = None
        if recorder and not host_reads:
            result = torch.empty(_MAX_REPLAYED_LOGITS, self.vocab_size, dtype=self.dtype, device=self.device)
            self.graphs = CapturedGraphs(recorder, result)

    @property
    def reads_images_whole(self) -> bool:
        return bool(self._image_layer_types)

    @property
    def name(self) -> str:
        return "torch" if self.graphs is None else "torch+graphs"

    def forward(self, batch: PaddedBatch, kv_cache: DeviceSlotStore) -> Tensor:
        def run(inputs: Inputs) -> Tensor:
            caches = (tensor[batch.slots.start : batch.slots.stop] for tensor in kv_cache.tensors)
            return self._run(inputs, lambda _: next(caches), batch.length)[0]

        self._use_adapter(batch.adapter)
        count, (rows, width) = len(batch.wanted), batch.token_ids.shape
        padded = max(rows, rounded(count))
        inputs = {name: torch.from_numpy(getattr(batch, name)) for name in ("token_ids", "positions", "starts")}
        inputs |= {"axes": torch.from_numpy(batch.axes)} if self._images.has_mrope else {}
        key = batch.slots, width, batch.length, padded, batch.adapter and batch.adapter[0]
        if (
            self.graphs is not None
            and width <= MAX_DECODE_WIDTH
            and not batch.embeddings
            and self.graphs.takes(key, padded)
        ):
            try:
                wanted = torch.tensor(batch.wanted + [0] * (padded - count))
                return self.graphs.run(key, run, inputs | {"wanted": wanted})[:count].clone()
            except torch.OutOfMemoryError:
                pass  # There may be room for the graph later.
            except RuntimeError as error:
                self.graphs, self.why_no_graphs = None, f"recording failed: {str(error).splitlines()[0]}"
                print(f"despina: Going on with no CUDA graphs, since {self.why_no_graphs}", file=sys.stderr, flush=True)
        inputs["wanted"] = torch.tensor(batch.wanted or [0])
        if batch.embeddings and self._image_layer_types:
            inputs["image_ends"] = ends = inputs["positions"].clone()
            for first, image in batch.embeddings:
                ends.view(-1)[first : first + len(image)] = int(batch.positions.flat[first + len(image) - 1])
        inputs = {name: tensor.to(self.device) for name, tensor in inputs.items()}
        with self._images.placed(batch.embeddings):
            return run(inputs)[:count]

    def _run(self, inputs: Inputs, next_cache: NextCache, length: int) -> tuple[Tensor, AttentionPass]:
        model, kinds = self._model, self._image_layer_types if "image_ends" in inputs else ()
        image_ends = {kind == "sliding_attention": inputs["image_ends"] for kind in kinds}
        attention_pass = AttentionPass(next_cache, inputs["positions"], inputs["starts"], length, image_ends)
        positions = inputs["axes"].permute(2, 0, 1) if self._images.has_mrope else inputs["positions"]

        def narrow(_: object, arguments: tuple[Tensor]) -> Tensor:
            return arguments[0].flatten(0, 1).index_select(0, inputs["wanted"])[None]

        with attention_pass.active(), model.get_output_embeddings().register_forward_pre_hook(narrow):
            output = model(input_ids=inputs["token_ids"], position_ids=positions, use_cache=False)
        return output.logits[0], attention_pass

    @torch.no_grad()
    def _take_over(self, config: Any) -> list[str]:
        """Give the model our attention, and check it. Returns the operators that keep it from being recorded."""
        if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
            raise NotStaticError(f"it has '{min(other)}' layers")
        model = self._model
        token_ids = torch.arange(100, 100 + 7 * _PROBE_TOKENS, 7)[None].to(self.device)
        token_ids %= len(model.get_input_embeddings().weight)
        expected = model(input_ids=token_ids, use_cache=False).logits[0, -1].float()
        self.vocab_size: int = len(expected)
        model.set_attn_implementation(IMPLEMENTATION)
        model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None  # It would read tokens on the host.
        try:
            found, windows, host_reads = self._probe(token_ids)
            if windows != _stated_windows(config, len(windows)):
                raise ValueError("its attention is not told of its windows")
            if not (found.float() - expected).norm() <= TOLERANCES[self.precision] * expected.norm():
                raise ValueError("it gives other logits from slots")
        except Exception as error:
            model.set_attn_implementation("eager")
            raise NotStaticError(" ".join(str(error).split())[:200]) from None
        _fuse_norms(model)
        return host_reads

    def _probe(self, token_ids: Tensor) -> tuple[Tensor, list[int], list[str]]:
        """All tokens but the last, and then that one, which is right only if the KV cache holds all of the state."""
        caches: list[Tensor] = []

        def new_cache(new: Tensor) -> Tensor:
            self.shapes.append((new.shape[1], new.shape[3]))
            caches.append(new.new_zeros(1, new.shape[1], MAX_DECODE_WIDTH, new.shape[3], dtype=self.dtype))
            return caches[-1]

        def inputs(first: int, stop: int) -> Inputs:
            positions = torch.arange(first, stop, device=self.device)[None]
            own = {"token_ids": token_ids[:, first:stop], "positions": positions, "starts": positions[:, 0]}
            return own | {"wanted": positions[0, :1] * 0, "axes": positions[..., None].float().expand(-1, -1, 3)}

        self._run(inputs(0, _PROBE_TOKENS - 1), new_cache, MAX_DECODE_WIDTH)
        if not caches:
            raise ValueError("its attention cannot be replaced")
        last, waiting = inputs(_PROBE_TOKENS - 1, _PROBE_TOKENS), iter(caches)
        with HostReads() as reads:
            logits, attention_pass = self._run(last, lambda _: next(waiting), MAX_DECODE_WIDTH)
        return logits[0], attention_pass.windows, reads.found


def _stated_windows(config: Any, num_layers: int) -> list[int]:
    """A probe is too short to show a window, so the configuration must agree. -1 is a kind of layer that is unknown."""
    window = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None) or getattr(config, "attention_layers", None)
    windows = {"full_attention": 0, "sliding_attention": window}
    return [windows.get(kind, -1) for kind in kinds] if kinds else [window] * num_layers


def _fuse_norms(model: Any) -> None:
    """One kernel in place of eight, for each norm that proves to be a plain one."""
    for module in model.modules():
        weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
        if type(module).__name__.endswith("RMSNorm") and weight is not None and weight.ndim == 1 and epsilon:
            fused = partial(torch.nn.functional.rms_norm, normalized_shape=weight.shape, weight=weight, eps=epsilon)
            x = torch.linspace(-1, 2, len(weight), dtype=weight.dtype, device=weight.device)[None]
            found, expected = fused(x), module(x)
            if found.dtype == expected.dtype and torch.allclose(found, expected, rtol=4 * torch.finfo(x.dtype).eps):
                module.forward = fused
