"""Build the graphs of a talker and of its code predictor, with the text engine's emitter. This imports torch."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from despina_backends.core.checkpoint import SPEAKERS_FILE, Checkpoint
from despina_backends.llm.models.build import DecoderBuilder
from despina_backends.llm.models.decoder import DecoderEmitter
from despina_backends.llm.models.families import Family
from despina_backends.llm.models.parts import Parts
from despina_backends.llm.models.source import DecoderSource
from despina_backends.omni.talker import PREDICTOR_CONTEXT, SPEAKER_IDS_FILE
from despina_backends.runtime.emit.attention import AttentionForm
from despina_backends.runtime.emit.experts import expert_matmul_for
from despina_wire.errors import SetupError


class _PartSource(DecoderSource):
    """A decoder that shares its files with a thinker."""

    prefix: str
    names: dict[str, str]
    """Those that differ from a language model's."""

    def module_name(self, name: str) -> str:
        if not name.startswith(self.prefix):
            return f"other.{name}"
        return self.names.get(name := name.removeprefix(self.prefix), name)


class _Qwen25Source(_PartSource):
    own_family = Family(has_mrope=True, model_class="Qwen2_5OmniTalkerModel")
    prefix, names = "talker.", {"codec_head.weight": "lm_head.weight"}

    def configs(self, root: Any) -> tuple[Any, Any]:
        return root.talker_config, root.talker_config


class _Qwen3Source(_PartSource):
    own_family = Family(has_mrope=True, model_class="Qwen3OmniMoeTalkerModel")
    prefix = "talker."
    names = {"codec_head.weight": "lm_head.weight", "model.codec_embedding.weight": "model.embed_tokens.weight"}

    def configs(self, root: Any) -> tuple[Any, Any]:
        return root.talker_config, root.talker_config.text_config

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.hidden_layer = -1  # For its code predictor.


class _PredictorSource(_PartSource):
    own_family = Family(model_class="Qwen3OmniMoeTalkerCodePredictorModel")
    prefix, names = "talker.code_predictor.", {"model.codec_embedding.0.weight": "model.embed_tokens.weight"}

    def configs(self, root: Any) -> tuple[Any, Any]:
        config = root.talker_config.code_predictor_config
        config.max_position_embeddings = PREDICTOR_CONTEXT
        return config, config


class _Qwen25Emitter(DecoderEmitter):
    def _embeddings(self) -> list[str]:
        width = self._source.shape_of("model.embed_tokens.weight")[1]
        return [
            _affine(
                self._parts, self._graph.input("embeddings", np.float32, ["tokens", width]), "thinker_to_talker_proj"
            )
        ]


class _Qwen3Emitter(DecoderEmitter):
    def __init__(self, parts: Parts, attention: AttentionForm) -> None:
        super().__init__(parts, attention)
        self.extra_width = parts.source.shape_of("text_projection.linear_fc1.weight")[1] + 1

    def _embeddings(self) -> list[str]:
        parts, graph = self._parts, self._graph
        given = graph.input("embeddings", np.float32, ["tokens", self._hidden_size + self.extra_width])
        codes, x, is_state = graph.split(given, self._hidden_size, self.extra_width - 1, 1)
        is_text = graph.op("Sub", graph.scalar(1), is_state)
        for name, is_own in (("text_projection", is_text), ("hidden_projection", is_state)):
            # The other's input is zeroed too, or it might overflow half precision.
            inner = parts.activate(_affine(parts, graph.op("Mul", x, is_own), f"{name}.linear_fc1"))
            codes = graph.op("Add", codes, graph.op("Mul", _affine(parts, inner, f"{name}.linear_fc2"), is_own))
        return [codes]


class _PredictorEmitter(DecoderEmitter):
    def _logits(self, x: str) -> str:
        """Each position has an output layer of its own, which is chosen as an expert would be."""
        parts, graph, count = self._parts, self._graph, self._source.config.num_code_groups - 1
        heads = np.clip(np.arange(2 * PREDICTOR_CONTEXT) - 1, 0, count - 1)[:, None]
        chosen = graph.op(
            "Gather", graph.constant(heads), graph.op("Gather", self.mixers.attention.positions(), "wanted")
        )
        weights = [self._source.projection(f"lm_head.{index}") for index in range(count)]
        matmul = expert_matmul_for(parts.precision, parts.with_kernels)
        return graph.op(
            "Squeeze", matmul(graph, graph.op("Unsqueeze", x, graph.ints(1)), chosen, weights), graph.ints(1)
        )


def _affine(parts: Parts, x: str, name: str) -> str:
    return parts.graph.op("Add", parts.matmul(x, name), parts.graph.constant(parts.source.weight(f"{name}.bias")))


class TalkerBuilder(DecoderBuilder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        source_type, emitter_type = _TALKERS[checkpoint.read("config.json")["model_type"]]
        super().__init__(source_type(checkpoint), emitter_type)
        self._speakers = _read_speakers(checkpoint)

    def _write_tables(self, parts: Parts, emitter: DecoderEmitter, folder: Path) -> None:
        super()._write_tables(parts, emitter, folder)
        (folder / SPEAKER_IDS_FILE).write_text(json.dumps(self._speakers))


def predictor_builder(checkpoint: Checkpoint) -> DecoderBuilder:
    return DecoderBuilder(_PredictorSource(checkpoint), _PredictorEmitter)


_TALKERS: dict[str, tuple[type[DecoderSource], type[DecoderEmitter]]] = {
    "qwen2_5_omni": (_Qwen25Source, _Qwen25Emitter),
    "qwen3_omni_moe": (_Qwen3Source, _Qwen3Emitter),
}


def _read_speakers(checkpoint: Checkpoint) -> dict[str, int]:
    """The id that stands for each in the talker's prompt."""
    if speakers := checkpoint.read("config.json")["talker_config"].get("speaker_id"):
        return dict(speakers)
    if not (path := checkpoint.folder / SPEAKERS_FILE).is_file():
        raise SetupError(f"{checkpoint.folder} names no speaker: it has no {SPEAKERS_FILE}.")
    return {name: int(each["bos_token"]) for name, each in torch.load(path, "cpu", weights_only=True).items()}
