"""What the transports do for a GPU, as far as a machine without one can show it."""

import importlib.util
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from pd_engine.protocol.errors import FatalError
from pd_engine.settings import WorkerSettings
from pd_engine.transport import ucx
from pd_engine.transport.allocation import empty_shareable
from pd_engine.transport.buffer import ByteRange
from pd_engine.transport.device_buffer import DeviceBuffer
from pd_engine.transport.factory import check_transport


def settings_of(**given):
    return WorkerSettings(role="decode", name="w", incarnation="i", model="none", **given)


def test_a_gpu_reads_by_cuda_ipc_and_caches_no_mapping_of_a_peer():
    on_gpu = ucx.defaults(settings_of(), on_gpu=True)
    assert (on_gpu["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"], on_gpu["UCX_CUDA_IPC_CACHE"]) == ("on", "n")
    assert not any("CUDA" in name for name in ucx.defaults(settings_of(), on_gpu=False))
    assert ucx.defaults(settings_of(require_rdma=True), True)["UCX_IB_GPU_DIRECT_RDMA"] == "yes"


@pytest.mark.parametrize(
    ("prefix", "library"), [("UCX_CUDA_IPC_", "libuct_cuda.so.*"), ("UCX_IB_", "libuct_ib.so.*")]
)
def test_the_installed_ucx_has_each_option_that_only_a_gpu_would_read(prefix, library):
    """UCX only warns of a variable that it does not know, and on a CPU it reads none of these."""
    packages = Path(importlib.util.find_spec("nixl").origin).parents[1]
    code = next(packages.glob(f"nixl_cu*.libs/ucx/{library}")).read_bytes()
    variables = ucx.defaults(settings_of(require_rdma=True), on_gpu=True)
    options = [name.removeprefix(prefix) for name in variables if name.startswith(prefix)]
    assert options
    assert [name for name in options if f"\0{name}\0".encode() not in code] == []


def table(heading, *rows):
    lines = [f"| remote memory read by ucp_get*(multi) {heading} |", *rows]
    return "".join(f"[1.5] [node:7 :1]   {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("row", "path"),
    [
        ("zero-copy | cuda_ipc/cuda", "CUDA IPC (UCX: zero-copy, cuda_ipc/cuda)"),
        ("software emulation | tcp/eth0", "TCP emulation (UCX: software emulation, tcp/eth0)"),
        ("zero-copy | 50% on rc_mlx5/mlx5_0:1 and 50% on rc_mlx5/mlx5_1:1", "RDMA (UCX: zero-copy"),
    ],
)
def test_the_path_of_gpu_reads_is_not_confused_with_ucxs_own_copies(row, path):
    output = table(
        "into cuda/GPU1 from cuda/dev[0]", "| 0..64 | copy-out | x |", f"| 65..inf | {row} |"
    )
    output += table("into host memory from cuda", "| 0..inf | zero-copy | cuda_copy/cuda |")
    assert str(ucx.read_path(output, on_gpu=True)).startswith(path)
    assert ucx.read_path(output, on_gpu=False) is None


def test_every_thread_sets_its_device_before_it_copies(monkeypatch):
    attached, stream = set(), torch.cpu.stream

    def checked_stream(chosen):
        assert threading.current_thread() in attached
        return stream(chosen)

    monkeypatch.setattr(torch.cpu, "set_device", lambda _: attached.add(threading.current_thread()))
    monkeypatch.setattr(torch.cpu, "stream", checked_stream)
    buffer, ranges = DeviceBuffer(torch.zeros(8, dtype=torch.uint8)), [ByteRange(2, 3)]

    def receive(views):
        views[0][:] = b"abc"

    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as server:
        reader.submit(buffer.fill, ranges, receive).result()
        assert [bytes(view) for view in server.submit(buffer.view, ranges).result()] == [b"abc"]
    assert len(attached) == 2


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_the_cache_alone_is_allocated_without_expandable_segments(monkeypatch, variable):
    users, empty, seen = "max_split_size_mb:512,expandable_segments:True", torch.empty, []

    def watched_empty(*shape, **named):
        seen.append(torch._C._accelerator_getAllocatorSettings())
        return empty(*shape, **named)

    monkeypatch.setenv(variable, users)
    monkeypatch.setattr(torch, "empty", watched_empty)
    try:
        assert empty_shareable((2, 3), torch.bfloat16, torch.device("cpu")).shape == (2, 3)
        assert seen == ["expandable_segments:False"]
        assert torch._C._accelerator_getAllocatorSettings() == users
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


def test_nixl_refuses_an_allocator_whose_memory_cannot_be_shared(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    with pytest.raises(FatalError, match="cudaMallocAsync backend; remove"):
        check_transport(settings_of(), gpu=0)
    assert check_transport(settings_of(transport="Tcp"), gpu=0) == "Tcp"


def test_the_cuda_image_looks_for_the_driver_where_gke_mounts_it():
    dockerfile = (Path(__file__).parents[3] / "Dockerfile").read_text()
    [stage] = [each for each in dockerfile.split("\nFROM ") if "AS engine-cuda\n" in each]
    [folders] = re.findall(r"LD_LIBRARY_PATH=(\S+)", stage)
    assert "/usr/local/nvidia/lib64" in folders.split(":")
