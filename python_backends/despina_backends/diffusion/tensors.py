"""Tensors and pictures as blobs."""

import numpy as np
import safetensors.torch
import torch
from PIL import Image

from despina_wire.packing import Blob


def pack_tensor(tensor: torch.Tensor) -> Blob:
    return Blob(safetensors.torch.save({"tensor": tensor.cpu().contiguous()}))


def unpack_tensor(blob: Blob) -> torch.Tensor:
    return safetensors.torch.load(blob.data)["tensor"]


def pack_picture(picture: Image.Image) -> Blob:
    return pack_tensor(torch.from_numpy(np.array(picture)))


def unpack_picture(blob: Blob) -> Image.Image:
    return Image.fromarray(unpack_tensor(blob).numpy())


def raw_bytes(tensor: torch.Tensor) -> bytes:
    """Of any type, from any device."""
    return tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
