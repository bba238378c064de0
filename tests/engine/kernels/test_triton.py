"""The Triton kernels without a GPU.

Triton chooses between interpreting and compiling when it is imported, so each takes a process.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run_tests(name, **environment):
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name(name)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_kernels_match_torch_under_the_interpreter():
    run_tests("triton_interpreted.py", TRITON_INTERPRET="1")


def test_the_kernels_compile_for_sm_90(tmp_path):
    run_tests("triton_compiled.py", TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
