"""The part of `despina doctor` that shows how compose's models would share a GPU, by the supervisor's own plan."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from despina_backends.core.checkpoint import find_config
from despina_backends.core.kind import GIB, GPU_STAGE_BYTES, KVPool
from despina_backends.llm.memory import CHAT_TOKENS, DEVICE_WORK_BYTES, device_kv_bytes, device_pool
from despina_backends.llm.models.graph import DEVICE_CONTEXT, device_context
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.weight_size import INDEX_FILE, estimate_weights, measure_weights
from despina_backends.registry import KINDS_BY_NAME, kind_of
from despina_tools.supervisor.gpu_plan import Tenant, plan_load
from despina_wire.errors import SetupError

_OPTIONS = EngineOptions(checkpoint="")


@dataclass(frozen=True)
class ModelSize:
    id: str
    kind: str
    weight_bytes: int
    text_config: dict[str, Any] = field(default_factory=dict)
    """Of a language model."""
    context_length: int = DEVICE_CONTEXT

    @property
    def tenant(self) -> Tenant:
        kind = KINDS_BY_NAME[self.kind]
        num_stages = sum("device" in stage.options.__struct_fields__ for stage in kind.stages)
        size = self.weight_bytes + num_stages * GPU_STAGE_BYTES + kind.work_bytes
        if not self.text_config:
            return Tenant(self.id, size, KVPool())
        pool = device_pool(self.text_config, _OPTIONS, self.context_length, "")
        return Tenant(self.id, size + DEVICE_WORK_BYTES, pool)


def _qwen3(num_layers: int) -> dict[str, int]:
    return {"num_hidden_layers": num_layers, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


DEFAULT_MODELS = (
    ModelSize("Qwen/Qwen3-4B-Instruct-2507", "chat", 2 * 4_022_000_000, _qwen3(36)),
    ModelSize("Qwen/Qwen3-VL-2B-Instruct", "vision", 2 * 2_128_000_000, _qwen3(28) | {"num_attention_heads": 16}),
    ModelSize("openai/whisper-large-v3-turbo", "transcription", 2 * 809_000_000),
    ModelSize("Qwen/Qwen3-Embedding-0.6B", "embeddings", 2 * 596_000_000),
    ModelSize("SimianLuo/LCM_Dreamshaper_v7", "images", 2 * 1_370_000_000),
)
"""Those of docker-compose.yml that use the GPU, in half precision, so that the plan needs no network."""


def size_of(source: str) -> ModelSize:
    """Of a language model. This downloads no weights."""
    kind, checkpoint = kind_of(source), find_config(source, ["config.json", INDEX_FILE])
    if "chat" not in kind.jobs or checkpoint.is_encoder_decoder():
        raise SetupError(f"'{source}' is no causal language model; give the one that would serve chat.")
    size = estimate_weights(checkpoint) if checkpoint.missing_files() else measure_weights(checkpoint)
    if not (weight_bytes := size.bytes_in("bf16", keeps_codes=True)):
        raise SetupError(f"'{source}' has no index that gives its size; run `hf download {source}` first.")
    return ModelSize(source, kind.name, weight_bytes, checkpoint.text_config(), device_context(checkpoint, None))


def describe_plan(capacity: int, source: str | None = None) -> Iterator[str]:
    """`source` takes the place of the default chat model."""
    chat, *others = DEFAULT_MODELS
    chat = size_of(source) if source else chat
    chat_bytes = device_kv_bytes(chat.text_config, length := min(CHAT_TOKENS, chat.context_length))
    tenant = chat.tenant

    def row(name: str, size: str, outcome: str) -> str:
        return f"  {name:{max(len(each.id) for each in (chat, *others)) + 2}}{size:>9}  {outcome}".rstrip()

    def kv_cache(size: int) -> str:
        return f"{size / GIB:.1f} GiB: {size // chat_bytes} chats of {length:,} tokens"

    yield row("Model", "Needs", "The chat model's KV cache while both are in use")
    fits = tenant.least_bytes <= capacity
    alone = f"Alone, {kv_cache(plan_load(capacity, tenant, []).pool_bytes)}" if fits else "It does not fit."
    yield row(chat.id, f"{tenant.fixed_bytes / GIB:.1f} GiB", alone)
    groups = [(each.id, [each.tenant]) for each in others if each.id != chat.id]
    for name, tenants in [*groups, ("All of these", [tenant for _, (tenant,) in groups])]:
        if sum(each.least_bytes for each in (tenant, *tenants)) <= capacity:
            outcome = kv_cache(plan_load(capacity, tenant, tenants).pool_bytes)
        elif all(each.least_bytes <= capacity for each in tenants):
            outcome = "They take turns on the GPU." if fits else ""
        else:
            outcome = "Some do not fit." if tenants[1:] else "It does not fit."
        yield row(name, f"{sum(each.fixed_bytes for each in tenants) / GIB:.1f} GiB", outcome)
