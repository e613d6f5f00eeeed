"""Ask NVIDIA's driver about a GPU's primary context, which torch, ONNX Runtime and TensorRT all share.

Run as a program, this prints the free bytes of the GPU with the given index. That takes a context, and so memory.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import partial

from despina_backends.runtime.placement import LIBRARY

_OUT_OF_MEMORY = 2
_HARMLESS = (0, _OUT_OF_MEMORY, *range(900, 909))
"""The last are about a CUDA graph that another thread is capturing."""


def sticky_error() -> str:
    """The error that has ruined a context of this process, if any. Only a new process gets over one.

    Each library words such errors in its own way, and a request can put words in an error. So the driver is asked,
    which repeats a sticky error in every later call, and forgets any other.
    """
    for cuda, index, device in _devices_in_use():
        if (status := _in_context(cuda, device, cuda.cuCtxSynchronize)) not in _HARMLESS:
            return f"{_error_name(cuda, status)} on cuda:{index}"
    return ""


def used_bytes() -> int:
    """What all processes together hold of the GPUs that this one uses. It does not wait for their work."""
    used = 0
    for cuda, _, device in _devices_in_use():
        free, total = c_size_t(), c_size_t()
        if not _in_context(cuda, device, partial(cuda.cuMemGetInfo_v2, byref(free), byref(total))):
            used += total.value - free.value
    return used


def _devices_in_use() -> Iterator[tuple[ctypes.CDLL, int, c_int]]:
    """The driver, and the index and handle of each GPU on which this process has a context. It makes none."""
    try:
        cuda = ctypes.CDLL(LIBRARY, os.RTLD_NOLOAD)
    except OSError:
        return
    count = c_int()
    cuda.cuDeviceGetCount(byref(count))
    for index in range(count.value):
        device, is_active = c_int(), c_int()
        cuda.cuDeviceGet(byref(device), index)
        cuda.cuDevicePrimaryCtxGetState(device, byref(c_uint()), byref(is_active))
        if is_active.value:
            yield cuda, index, device


def _in_context(cuda: ctypes.CDLL, device: c_int, call: Callable[[], int]) -> int:
    """Returns the driver's status."""
    context = c_void_p()
    status: int = cuda.cuDevicePrimaryCtxRetain(byref(context), device)
    if status:
        return status
    if not (status := cuda.cuCtxPushCurrent_v2(context)):
        status = call()
        cuda.cuCtxPopCurrent_v2(byref(context))
    cuda.cuDevicePrimaryCtxRelease_v2(device)
    return status


def _error_name(cuda: ctypes.CDLL, status: int) -> str:
    name = c_char_p()
    cuda.cuGetErrorName(status, byref(name))
    return (name.value or b"").decode() or f"CUDA error {status}"


def _main(index: int) -> None:
    cuda, device, free = ctypes.CDLL(LIBRARY), c_int(), c_size_t()
    status = cuda.cuInit(0) or cuda.cuDeviceGet(byref(device), index)
    status = status or _in_context(cuda, device, lambda: cuda.cuMemGetInfo_v2(byref(free), byref(c_size_t())))
    if status not in (0, _OUT_OF_MEMORY):  # A full GPU has no room even for a context.
        print(f"Cannot use cuda:{index}: the NVIDIA driver answers {_error_name(cuda, status)}; check nvidia-smi.")
        sys.exit(1)
    print(free.value)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
