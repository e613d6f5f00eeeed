"""The vocode stage's options, and the graphs of each vocoder. The supervisor imports this, so it stays light."""

from functools import partial

from despina_backends.core.checkpoint import Checkpoint, find_checkpoint
from despina_backends.core.kind import Prepared, StageSpec
from despina_backends.core.options import DeviceOptions, Positive, stage_options
from despina_backends.omni.vocoder.networks import CODE2WAV, Network, find_networks
from despina_backends.runtime.placement import place
from despina_backends.runtime.spec import CpuSettings, ExportSettings, GraphBuilder, GraphSpec
from despina_wire.errors import SetupError


class VocodeOptions(DeviceOptions, kw_only=True):
    max_requests: Positive = 128
    """Spoken replies at once. Each choice holds up to 14 MB of state."""


VOCODE = StageSpec("vocode", "despina_backends.stages.vocode:VocodeStage", VocodeOptions)


def vocoder_specs(checkpoint: Checkpoint) -> list[GraphSpec]:
    """In the order that they run. A checkpoint that cannot speak has none."""
    return [_spec(checkpoint, network) for network in find_networks(checkpoint)]


def prepare_vocoder(source: str, parameters: dict[str, str]) -> Prepared:
    from despina_backends.runtime.cpu import find_cpu_graph
    from despina_backends.runtime.graph import device_memory, prepare_export

    placement = place(stage_options(source, parameters, VOCODE.name, VocodeOptions))
    checkpoint = find_checkpoint(source)
    prepared, num_on_device = Prepared(str(checkpoint.folder)), 0
    for network, num_weights in find_networks(checkpoint).items():
        spec = _spec(checkpoint, network)
        if prepare_export(spec, placement):
            num_on_device += num_weights
        else:
            prepared.weight_bytes += find_cpu_graph(spec, placement.cpu_precision).resident_bytes
    if num_on_device:
        prepared.include(device_memory(num_on_device, placement))
    return prepared


def _spec(checkpoint: Checkpoint, network: Network) -> GraphSpec:
    if missing := [name for name in network.files if not (checkpoint.folder / name).is_file()]:
        raise SetupError(f"Cannot serve '{checkpoint.folder}': it has no {missing[0]}, which its vocoder needs.")
    return GraphSpec(
        name=network.name,
        format=1,
        source=checkpoint.folder,
        config=network.settings(checkpoint),
        weights=[*checkpoint.weight_files(), *(checkpoint.folder / name for name in network.files)],
        builder=partial(_builder, checkpoint, network),
        cpu=CpuSettings(precisions=("int8", "fp32"), kernel_precisions=("int8",), spins=False),
        # transformers too keeps Token2Wav out of half precision.
        export=ExportSettings() if network is CODE2WAV else ExportSettings(precisions=("fp32",)),
    )


def _builder(checkpoint: Checkpoint, network: Network) -> GraphBuilder:
    from despina_backends.omni.vocoder.build import VocoderBuilder

    return VocoderBuilder(checkpoint, network)
