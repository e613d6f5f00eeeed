"""A library with the signatures of NVIDIA's driver. It has two GPUs, and a context on the second."""

import subprocess

from support.programs import program

_SOURCE = r"""
#include <stdio.h>
int context_status;
int cuInit(unsigned flags) { return STATUS; }
int cuGetErrorName(int status, const char **name) {
    *name = status == 700 ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "CUDA_ERROR_NO_DEVICE";
    return 0;
}
int cuDriverGetVersion(int *version) { *version = 13020; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index + 10; return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Card %d", device); return 0; }
int cuDeviceGetAttribute(int *value, int key, int device) { *value = key == 75 ? 8 : key == 76 ? 9 : -1; return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 24UL << 30; return 0; }

static __thread size_t current;
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = device == 11; return 0; }
int cuDevicePrimaryCtxRetain(size_t *context, int device) { *context = (size_t)device << 30; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxPushCurrent_v2(size_t context) { current = context; return 0; }
int cuCtxPopCurrent_v2(size_t *context) { *context = current; current = 0; return 0; }
int cuCtxSynchronize(void) { return current ? context_status : 201; }
size_t total_bytes = 24UL << 30;
int cuMemGetInfo_v2(size_t *free, size_t *total) {
    *free = current, *total = total_bytes;
    return current ? context_status : 201;
}
"""


def write_driver(folder, status=0):
    """`status` is what cuInit returns. The GPUs have 10 and 11 GiB free."""
    folder.mkdir(exist_ok=True)
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-DSTATUS={status}"]
    library = folder / "libcuda.so.1"
    subprocess.run([program("gcc"), *flags, "-xc", "-", "-o", library], input=_SOURCE, text=True, check=True)
    return library
