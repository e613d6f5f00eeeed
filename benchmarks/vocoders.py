"""Each omni vocoder, streamed, beside transformers' module on all the codes at once. Random weights of the real sizes.

python benchmarks/vocoders.py qwen3_omni_moe --seconds 8
python benchmarks/vocoders.py qwen2_5_omni --seconds 3
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import save_file
from transformers.models.qwen2_5_omni import configuration_qwen2_5_omni as qwen2_5_config
from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as qwen2_5
from transformers.models.qwen3_omni_moe import configuration_qwen3_omni_moe as qwen3_config
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as qwen3

from despina_backends.core.machine import usable_cores
from despina_backends.omni.vocoder.engine import VocodeEngine
from despina_backends.omni.vocoder.spec import VocodeOptions

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.omni_checkpoints import FAMILIES, randomize_vocoder
from support.vocoders import correlation, reference_sound, streamed_sound


def write_vocoder(family, folder):
    """Returns a model that has nothing else, and its frames in a second."""
    torch.manual_seed(0)
    if family == "qwen3_omni_moe":
        name, module, rate = "code2wav", qwen3.Qwen3OmniMoeCode2Wav(qwen3_config.Qwen3OmniMoeCode2WavConfig()), 12.5
    else:
        config = qwen2_5_config.Qwen2_5OmniToken2WavConfig(attn_implementation="sdpa")
        name, module, rate = "token2wav", qwen2_5.Qwen2_5OmniToken2WavModel(config), 50
    speakers = {"": {"cond": torch.randn(1, 192), "ref_mel": torch.randn(1, 400, 80)}}
    model = SimpleNamespace(**{name: module.eval()}, speaker_map=speakers)
    randomize_vocoder(family, model)
    if not (folder / "config.json").exists():
        save_file({f"{name}.{key}": value for key, value in module.state_dict().items()}, folder / "model.safetensors")
        torch.save(speakers, folder / "spk_dict.pt")
        (folder / "tokenizer.json").write_text("{}")
        (folder / "config.json").write_text(json.dumps({f"{name}_config": module.config.to_dict()}))
    return model, rate


def timed(pieces):
    """The sound, and the seconds until its first piece, until its last, and of the processor."""
    began, cpu_began, first, sound = time.perf_counter(), time.process_time(), None, []
    for piece in pieces:
        first = first or time.perf_counter() - began
        sound.append(piece)
    return np.concatenate(sound), first, time.perf_counter() - began, time.process_time() - cpu_began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("--seconds", type=float, default=3, help="of sound")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--precision", default="int8", choices=["int8", "fp32"])
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as folder:
        model, rate = write_vocoder(options.family, Path(folder))
        settings = {"device": "cpu", "threads": options.threads, "precision": options.precision}
        vocoder = VocodeEngine(VocodeOptions(checkpoint=folder, **settings)).vocoder
    size = round(options.seconds * rate), vocoder.num_codebooks
    frames = np.random.default_rng(0).integers(vocoder.codebook_size, size=size)
    for warm_up in (reference_sound(model, frames[:2]), *streamed_sound(vocoder, frames[:2], 2)):
        assert len(warm_up)
    runs = {
        "transformers": timed(reference_sound(model, each) for each in [frames]),
        "codes piled up": timed(streamed_sound(vocoder, frames, len(frames))),
        "codes one by one": timed(streamed_sound(vocoder, frames, 1)),
    }
    expected, _, whole, cpu = runs["transformers"]
    print("| Run | First sound | Whole | Speed-up | CPU time | Speed-up | Correlation |\n|---|---|---|---|---|---|---|")
    for name, (sound, first, seconds, cpu_seconds) in runs.items():
        times = (
            f"{first:.2f} s | {seconds:.2f} s | {whole / seconds:.1f} | {cpu_seconds:.2f} s | {cpu / cpu_seconds:.1f}"
        )
        print(f"| {name} | {times} | {correlation(sound, expected):.5f} |")


if __name__ == "__main__":
    main()
