"""Which kernels serve, what the log says, and how the native threads behave."""

import logging
import os
import platform
import subprocess
import sys

import pytest
import torch

from pd_engine.kernels import native
from pd_engine.kernels.select import select_kernels

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def restored_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", native.DTYPES, ids=str)
def test_the_native_kernels_serve_where_they_can(caplog, dtype):
    caplog.set_level(logging.INFO, "pd_engine")
    name = select_kernels(CPU, dtype).name
    assert name == f"native-{native.instruction_sets()[0]}"
    assert f"The {name} kernels serve" in caplog.text
    assert torch.get_num_threads() == 1


def assert_falls_back(caplog, reason, dtype=torch.bfloat16, device=CPU):
    assert select_kernels(device, dtype).name == "torch"
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert reason in record.message


def test_torch_serves_float16(caplog):
    assert_falls_back(caplog, "not torch.float16", torch.float16)


def test_torch_serves_when_the_extension_was_not_built(caplog, monkeypatch):
    monkeypatch.delitem(sys.modules, "pd_engine.kernels.native")
    monkeypatch.delattr("pd_engine.kernels._native")
    monkeypatch.setitem(sys.modules, "pd_engine.kernels._native", None)
    assert_falls_back(caplog, "install a C compiler")


def test_torch_serves_on_arm(caplog, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert_falls_back(caplog, "not Linux aarch64")


def test_torch_serves_without_avx2(caplog, monkeypatch):
    monkeypatch.setattr(native, "instruction_sets", list)
    assert_falls_back(caplog, "need AVX2")


def test_torch_serves_on_cuda_without_triton(caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "pd_engine.kernels.cuda", None)
    assert_falls_back(caplog, "Triton cannot run here", device=torch.device("cuda"))


@pytest.mark.parametrize(
    ("affinity", "environment"),
    [
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", {}),
        ("", {"OMP_NUM_THREADS": "1"}),
    ],
    ids=["affinity", "OMP_NUM_THREADS"],
)
def test_a_process_held_to_one_core_takes_one_thread(affinity, environment):
    script = f"""
import os
{affinity}
import torch
from pd_engine.kernels.select import select_kernels
print(select_kernels(torch.device("cpu"), torch.float32).threads)
"""
    inherited = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    printed = subprocess.check_output([sys.executable, "-c", script], env=inherited | environment)
    assert int(printed) == 1
