"""The figure behind `timings.peak_memory`. The kernel and the driver keep the counts, so no step pays for it."""

import re
from pathlib import Path

from despina_backends.runtime.cuda_context import used_bytes

_STATUS = Path("/proc/self/status")
"""`getrusage` would do, but its peak outlasts `exec`, and so may be that of the Triton that forked this stage."""

_gpu_peak_bytes = 0


def peak_memory_bytes() -> int:
    """The most that any call has found in use on this process's GPUs or, with none, its peak resident set.

    The driver is asked, since torch's own count has nothing of what TensorRT and ONNX Runtime allocate.
    """
    global _gpu_peak_bytes
    _gpu_peak_bytes = max(_gpu_peak_bytes, used_bytes())
    return _gpu_peak_bytes or _peak_resident_bytes()


def _peak_resident_bytes() -> int:
    """0 if it cannot be read, as with no file descriptor left, which must not cost a reply."""
    try:
        found = re.search(rb"VmHWM:\s*(\d+) kB", _STATUS.read_bytes())
    except OSError:
        return 0
    return int(found[1]) << 10 if found else 0
