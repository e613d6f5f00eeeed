"""Refuse a language model that could never load, before its weights are downloaded where its small files tell."""

from dataclasses import dataclass
from importlib.metadata import version

from despina_backends.core.checkpoint import Checkpoint, find_checkpoint, find_config
from despina_backends.core.machine import usable_memory
from despina_backends.llm.models.families import has_graph
from despina_backends.llm.models.graph import runs_on_graph, takes_device_path, tries_export
from despina_backends.llm.precision import torch_precision
from despina_backends.llm.weight_size import INDEX_FILE, WeightSize, estimate_weights, measure_weights
from despina_backends.runtime.placement import Gpu, Placement
from despina_wire.errors import SetupError


@dataclass(frozen=True)
class Holding:
    """How and where a runner will hold a model's weights."""

    precision: str
    keeps_codes: bool
    smaller: tuple[str, ...] = ()
    """What else --precision could say, the best first."""
    gpu: Gpu | None = None

    def bytes_of(self, size: WeightSize) -> int:
        return size.bytes_in(self.precision, keeps_codes=self.keeps_codes)


def admit(source: str, placement: Placement, *, has_lora: bool = False) -> tuple[Checkpoint, int]:
    """Download a checkpoint. Returns it, and about how many bytes its weights take when loaded."""
    preview = find_config(source, ["config.json", INDEX_FILE])
    require_known_family(source, preview)
    holding = _holding(preview, placement, has_lora)
    is_mapped = holding.precision.startswith("int")  # A CPU graph reads a per-layer table's rows from the disk.
    if preview.is_gguf or preview.missing_files():
        _require_room(source, estimate_weights(preview, is_mapped), holding)
    checkpoint = find_checkpoint(source)
    _require_room(source, size := measure_weights(checkpoint, is_mapped), holding)
    return checkpoint, holding.bytes_of(size)


def require_known_family(source: str, checkpoint: Checkpoint) -> None:
    config = checkpoint.read("config.json")
    if has_graph(config) or checkpoint.is_encoder_decoder():
        return
    from transformers.models.auto import modeling_auto as auto  # It imports torch, as this model's stage will.

    known = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if not (family := config.get("model_type")):
        raise SetupError(f"Cannot serve '{source}': its config.json has no model_type; give a transformers checkpoint.")
    if family not in known:
        cause = f"transformers {version('transformers')} has no language model of the family '{family}'"
        own_code = ", and a checkpoint's own code is never run" if "auto_map" in config else ""
        raise SetupError(f"Cannot serve '{source}': {cause}{own_code}; upgrade Despina, or choose another model.")


def _holding(checkpoint: Checkpoint, placement: Placement, has_lora: bool) -> Holding:
    if checkpoint.is_encoder_decoder():
        return Holding("fp32", keeps_codes=False)
    keeps_codes = placement.precision != "fp32"
    if takes_device_path(placement):
        keeps_codes = keeps_codes and not tries_export(checkpoint, placement, has_lora=has_lora)
        return Holding(placement.torch_precision, keeps_codes, ("bf16",), placement.gpu)
    if runs_on_graph(checkpoint.read("config.json")):
        return Holding(placement.cpu_precision or "int8", keeps_codes, ("int8", "int4"))
    return Holding(torch_precision(checkpoint, placement.cpu_precision)[0], keeps_codes, ("bf16",))


def _require_room(source: str, size: WeightSize, holding: Holding) -> None:
    gpu, needed = holding.gpu, holding.bytes_of(size)
    place, room = (f"the {gpu.name}", gpu.memory_bytes) if gpu else ("this machine", usable_memory())
    if needed <= room:
        return
    form = "as it is quantized" if size.num_codes and holding.keeps_codes else f"in {holding.precision}"
    fitting = [each for each in holding.smaller if size.bytes_in(each, keeps_codes=True) <= room]
    remedy = f"--precision {fitting[0]}, or " if fitting else ""
    if not fitting and holding.smaller and size.bytes_in("int4", keeps_codes=False) <= room:
        remedy = "a 4-bit checkpoint of it, or "
    sizes = f"'{source}' needs about {needed >> 20} MiB {form}, and {place} has {room >> 20} MiB"
    raise SetupError(f"{sizes}; try {remedy}a smaller model.")
