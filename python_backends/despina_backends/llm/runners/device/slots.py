"""Slots on a device, for the runners that need a sequence's keys side by side."""

import math

import numpy as np
import torch
from torch import Tensor

from despina_backends.llm.models.shapes import MAX_DECODE_WIDTH, KVShapes, capacity_for
from despina_backends.llm.runners.slots import SlotStore


class DeviceSlotStore(SlotStore):
    """Unlike on the host, every slot takes its memory at once.

    Attention multiplies what it masks by zero, so a slot must never hold a value that is not finite.
    """

    def __init__(self, shapes: KVShapes, num_slots: int, context_length: int, dtype: torch.dtype, device: str) -> None:
        self.reach = 0
        """No step has written further into any slot that attention may mask."""
        self._dtype, self._device = dtype, device
        super().__init__(shapes, num_slots, context_length, capacity_for(context_length), dtype.itemsize)

    def _allocate(self, dimensions: tuple[int, ...]) -> Tensor:
        if self._device != "cpu":
            return torch.zeros(dimensions, dtype=self._dtype, device=self._device)
        # NumPy's zeros take no memory until they are written.
        zeros = np.zeros(math.prod(dimensions) * self._dtype.itemsize, np.uint8)
        return torch.from_numpy(zeros).view(self._dtype).view(dimensions)

    def _clone(self, tensor: Tensor) -> Tensor:
        try:
            return tensor.clone()
        except torch.OutOfMemoryError:
            raise MemoryError from None

    def _clear(self, slot: int) -> None:
        for region in self._regions:
            region[:, slot, :, : self.reach + MAX_DECODE_WIDTH] = 0
            region[:, slot, :, self.context_length :] = 0  # Where padding is written.
