"""Which kernels serve, why not the tuned ones, and how the native threads behave."""

import os
import platform
import subprocess
import sys

import pytest
import torch

from pd_engine.kernels import native
from pd_engine.kernels.interface import KernelError
from pd_engine.kernels.select import _threads, torch_kernels, tuned_kernels

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def restored_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", native.DTYPES, ids=str)
def test_the_native_kernels_serve_where_they_can(dtype):
    kernels = tuned_kernels(CPU, dtype)
    assert kernels.name == f"native-{native.instruction_sets()[0]}"
    assert torch.get_num_threads() == 1
    assert torch_kernels().name == "torch"
    assert torch.get_num_threads() == _threads()


def assert_falls_back(reason, dtype=torch.bfloat16, device=CPU):
    with pytest.raises(KernelError, match=reason):
        tuned_kernels(device, dtype)


def test_torch_serves_float16():
    assert_falls_back("not torch.float16", torch.float16)


def test_torch_serves_when_the_extension_was_not_built(monkeypatch):
    monkeypatch.delitem(sys.modules, "pd_engine.kernels.native")
    monkeypatch.delattr("pd_engine.kernels._native")
    monkeypatch.setitem(sys.modules, "pd_engine.kernels._native", None)
    assert_falls_back("install a C compiler")


def test_torch_serves_on_another_architecture(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    assert_falls_back("not Linux riscv64")


def test_torch_serves_on_a_cpu_that_is_too_old(monkeypatch):
    monkeypatch.setattr(native, "instruction_sets", list)
    assert_falls_back("need AVX2|need NEON")


def test_torch_serves_on_cuda_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "pd_engine.kernels.cuda", None)
    assert_falls_back("Triton cannot run here", device=torch.device("cuda"))


@pytest.mark.parametrize(
    ("affinity", "environment"),
    [
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", {}),
        ("", {"OMP_NUM_THREADS": "1"}),
    ],
    ids=["affinity", "OMP_NUM_THREADS"],
)
@pytest.mark.slow
def test_a_process_held_to_one_core_takes_one_thread(affinity, environment):
    script = f"""
import os
{affinity}
import torch
from pd_engine.kernels.select import tuned_kernels
print(tuned_kernels(torch.device("cpu"), torch.float32).threads)
"""
    inherited = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    printed = subprocess.check_output([sys.executable, "-c", script], env=inherited | environment)
    assert int(printed) == 1
