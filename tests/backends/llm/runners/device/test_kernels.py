"""The GPU's attention kernels with no GPU: their numbers in Triton's interpreter, and their binaries for real GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run_cases(*arguments, **variables):
    command = [sys.executable, Path(__file__).with_name("kernel_cases.py"), *arguments]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_they_give_what_plain_attention_gives_and_read_nothing_unwritten():
    errors = run_cases(TRITON_INTERPRET="1")
    assert errors.pop("half") < 4e-3
    assert errors and all(error < 1e-5 for error in errors.values()), errors


@pytest.mark.parametrize(
    ("capability", "dtype", "models", "shared_kib"),
    [
        ("75", "float16", ["qwen3"], 64),
        ("89", "bfloat16", ["qwen3", "gemma4"], 99),
        ("90", "bfloat16", ["gpt_oss"], 227),
    ],
)
def test_they_compile_within_a_gpus_shared_memory(capability, dtype, models, shared_kib, tmp_path):
    shared = run_cases(capability, dtype, *models, TRITON_CACHE_DIR=str(tmp_path))
    assert list(shared) == models and 0 < max(shared.values()) <= shared_kib << 10
