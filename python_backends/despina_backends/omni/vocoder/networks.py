"""The networks that vocoders are made of, and where a checkpoint has each."""

import math
from dataclasses import dataclass
from typing import Any

from despina_backends.core.checkpoint import SPEAKERS_FILE, Checkpoint
from despina_backends.core.safetensors_header import read_entries


@dataclass(frozen=True)
class Network:
    name: str
    config_keys: tuple[str, ...]
    """The path to its settings in config.json."""
    prefix: str
    """Of its tensors' names."""
    files: tuple[str, ...] = ()
    """What it reads besides the weights."""

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        settings = checkpoint.read("config.json")
        for key in self.config_keys:
            settings = settings.get(key) or {}
        return settings


CODE2WAV = Network("code2wav", ("code2wav_config",), "code2wav.")
DIT = Network("dit", ("token2wav_config", "dit_config"), "token2wav.code2wav_dit_model.", (SPEAKERS_FILE,))
BIGVGAN = Network("bigvgan", ("token2wav_config", "bigvgan_config"), "token2wav.code2wav_bigvgan_model.")


def find_networks(checkpoint: Checkpoint) -> dict[Network, int]:
    """Those that it has, in the order that they run, each with its number of weights."""
    if not checkpoint.read("config.json").get("enable_audio_output", True):
        return {}
    entries = read_entries(checkpoint.weight_files())
    counts = {
        network: sum(math.prod(entry.shape) for name, entry in entries.items() if name.startswith(network.prefix))
        for network in (CODE2WAV, DIT, BIGVGAN)
    }
    return {network: count for network, count in counts.items() if count}
