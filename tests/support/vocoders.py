"""transformers' vocoders as a reference, and ours fed with no engine."""

from unittest import mock

import numpy as np
import torch

from despina_backends.omni.vocoder.token2wav import flow_noise


@torch.no_grad()
def reference_sound(model, frames, speaker="", seed=0):
    """What a whole model of transformers makes of all the codes at once, from the noise of `Codes.seed`."""
    codes = torch.tensor(np.array(frames)).T
    if hasattr(model, "code2wav"):
        return model.code2wav(codes[None]).numpy().ravel()
    dit, voice = model.token2wav.config.dit_config, model.speaker_map[speaker]
    length = len(frames) * dit.repeats
    noise = flow_noise(seed, range(-(-length // dit.block_size)), dit.block_size, dit.mel_dim)
    with mock.patch("torch.randn", return_value=torch.from_numpy(noise).reshape(1, -1, dit.mel_dim)[:, :length]):
        return model.token2wav(codes, voice["cond"], voice["ref_mel"]).numpy().ravel()


def streamed_sound(vocoder, frames, pace, speaker="", seed=0):
    """The pieces of sound, if `pace` more frames have come whenever the vocoder looks."""
    utterance, chunking, num_done, num_known = vocoder.start(speaker, seed), vocoder.chunking, 0, 0
    while num_done < len(frames):
        num_known = min(len(frames), num_known + pace)
        if count := chunking.next_size(num_done, num_known - num_done, num_known == len(frames)):
            yield from filter(len, utterance.decode(frames[num_done : num_done + count + chunking.look_ahead], count))
            num_done += count


def correlation(found, expected):
    assert len(found) == len(expected)
    return np.corrcoef(found, expected)[0, 1]
