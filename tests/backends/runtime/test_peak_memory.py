"""Each figure is taken in a new process, since it lasts for that process's life."""

import json
import subprocess
import sys

from support.stand_in_driver import write_driver

START = "import ctypes, sys; from despina_backends.runtime.peak_memory import peak_memory_bytes as peak\n"


def printed(script, *arguments):
    return json.loads(subprocess.check_output([sys.executable, "-c", START + script, *arguments]))


def test_on_a_cpu_it_counts_memory_that_was_freed_again_and_none_of_the_parents():
    ballast = b"x" * (400 << 20)
    before, after = printed("before = peak(); len(bytes([1]) * (200 << 20)); print([before, peak()])")
    assert 190 << 20 < after - before < 210 << 20
    assert before < len(ballast) // 2


def test_on_a_gpu_it_is_the_most_that_the_driver_has_reported(tmp_path):
    """Only the GPU with a context counts, of which 11 GiB are free."""
    script = """total = ctypes.c_size_t.in_dll(ctypes.CDLL(sys.argv[1]), "total_bytes")
print([(setattr(total, "value", size << 30), peak() >> 30)[1] for size in (24, 30, 20)])"""
    assert printed(script, write_driver(tmp_path)) == [13, 19, 19]
