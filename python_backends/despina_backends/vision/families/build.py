"""What a family asks of transformers' own modules while its graph is built. This imports torch."""

from typing import Any

import torch
from transformers import AutoModel

from despina_backends.vision.patches import patch_positions


@torch.inference_mode()
def smolvlm_table_rows(config: Any) -> Any:
    """transformers finds a patch's row by comparing fractions, whose rounding may give a neighbour's. So ask it."""
    vision = config.vision_config
    side = vision.image_size // vision.patch_size
    with torch.device("meta"):
        model = AutoModel.from_config(config, trust_remote_code=False)
    embeddings = type(model.vision_model.embeddings)(vision)
    embeddings.patch_embedding.bias[:] = 0
    embeddings.position_embedding.weight[:] = torch.arange(side * side)[:, None]
    found = embeddings(torch.zeros(1, 3, vision.image_size, vision.image_size), torch.ones(1, side, side).bool())
    return found[0, :, 0].long().numpy()[patch_positions(side, side, config.scale_factor) @ [side, 1]]
