import contextlib
import os
import resource
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.settings import WorkerSettings
from pd_engine.transport import factory, rdma, ucx
from pd_engine.transport.buffer import HostBuffer
from pd_engine.transport.connector import NixlEndpoint
from pd_engine.transport.factory import check_transport
from tests.engine.transport.ranks import GEOMETRY


def settings_of(**given):
    return WorkerSettings(role="decode", name="w", incarnation="i", model="none", **given)


def ucx_defaults(settings, on_gpu=False):
    return ucx.defaults(settings, on_gpu)


def test_auto_is_nixl_wherever_it_is_installed(monkeypatch):
    assert check_transport(settings_of()) == "Nixl"
    assert check_transport(settings_of(transport="Tcp")) == "Tcp"
    monkeypatch.setitem(sys.modules, "nixl", None)
    assert check_transport(settings_of()) == "Tcp"
    with pytest.raises(FatalError, match="transport is Nixl, which is not installed"):
        check_transport(settings_of(transport="Nixl"))


def test_only_a_local_fleet_is_kept_to_loopback_and_only_rdma_rules_out_tcp():
    assert ucx_defaults(settings_of())["UCX_NET_DEVICES"] == "lo"
    assert {"UCX_NET_DEVICES", "UCX_TLS"}.isdisjoint(ucx_defaults(settings_of(host="10.0.0.7")))
    assert ucx_defaults(settings_of(require_rdma=True))["UCX_TLS"] == "^tcp"
    assert "UCX_NET_DEVICES" not in ucx_defaults(settings_of(require_rdma=True))


def test_require_rdma_refuses_the_tcp_transport():
    with pytest.raises(FatalError, match="requireRdma is set, but the transport is Tcp") as raised:
        check_transport(settings_of(require_rdma=True, transport="Tcp"))
    assert raised.value.cause is Cause.TRANSPORT_UNAVAILABLE


STATE, DEVICE, STATUS = (
    "sys/class/infiniband/mlx5_0/ports/1/state",
    "dev/infiniband/uverbs0",
    "proc/self/status",
)
READY = {STATE: "4: ACTIVE\n", DEVICE: "", STATUS: "CapEff:\t0000000000000000\n"}
UNLIMITED = resource.RLIM_INFINITY


def lay_out(root, files):
    for name, text in files.items():
        if text is not None:
            (root / name).parent.mkdir(parents=True)
            (root / name).write_text(text)


@pytest.fixture
def rdma_node(tmp_path, monkeypatch):
    """The files of a node that has all that RDMA needs."""
    lay_out(tmp_path, READY)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (UNLIMITED, UNLIMITED))
    monkeypatch.setattr(factory, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "environ", {})
    return tmp_path


@pytest.mark.parametrize(
    ("files", "memlock", "environment", "lacks"),
    [
        ({}, UNLIMITED, {}, []),
        ({STATE: None, DEVICE: None}, 65536, {}, ["no RDMA device", "uverbs", "limited to 64 KiB"]),
        ({STATE: "1: DOWN\n"}, UNLIMITED, {}, ["no RDMA port is active"]),
        ({STATUS: "CapEff:\t0000000000004000\n"}, 65536, {}, []),
        ({}, UNLIMITED, {"UCX_TLS": "tcp,cuda_copy"}, ["UCX_TLS=tcp,cuda_copy"]),
        ({}, UNLIMITED, {"UCX_TLS": "cuda_copy,rc_x"}, []),
        ({}, UNLIMITED, {"UCX_TLS": "rc_x,tcp"}, ["UCX_TLS=rc_x,tcp"]),
        ({}, UNLIMITED, {"UCX_TLS": "^ib"}, ["UCX_TLS=^ib"]),
        ({}, UNLIMITED, {"UCX_TLS": "^sm,tcp"}, []),
        ({}, UNLIMITED, {"UCX_PROTO_EMULATION_ENABLE": "y"}, ["emulated in software"]),
        ({}, UNLIMITED, ucx_defaults(settings_of(require_rdma=True), on_gpu=True), []),
    ],
)
def test_each_thing_that_rdma_lacks_is_named(
    tmp_path, monkeypatch, files, memlock, environment, lacks
):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (memlock, memlock))
    lay_out(tmp_path, READY | files)
    for words, lack in zip(lacks, rdma.missing(tmp_path, environment), strict=True):
        assert words in str(lack)


KERNEL, PEERMEM = "proc/sys/kernel/osrelease", "sys/module/nvidia_peermem/version"


@pytest.mark.parametrize(
    ("files", "dma_buf", "environment", "refusal"),
    [
        ({PEERMEM: "580"}, False, {}, None),
        ({KERNEL: "6.8.0-1-gke"}, True, {}, None),
        ({KERNEL: "6.8.0-1-gke"}, False, {}, "driver has no DMA-BUF .load nvidia_peermem"),
        ({KERNEL: "5.4.0"}, True, {}, "Linux 5.4.0 is too old"),
        ({PEERMEM: "580"}, True, {"UCX_IB_GPU_DIRECT_RDMA": "no"}, "turns GPUDirect off"),
    ],
)
def test_on_a_gpu_require_rdma_also_requires_gpudirect(
    rdma_node, monkeypatch, files, dma_buf, environment, refusal
):
    lay_out(rdma_node, files)
    monkeypatch.setattr(rdma, "supports_dma_buf", lambda gpu: dma_buf)
    monkeypatch.setattr(factory, "_require_shareable_allocator", lambda: None)
    os.environ.update(environment)
    assert check_transport(settings_of(require_rdma=True)) == "Nixl"
    with pytest.raises(FatalError, match=refusal) if refusal else contextlib.nullcontext():
        assert check_transport(settings_of(require_rdma=True), gpu=0) == "Nixl"


@pytest.mark.parametrize("opens_a_device", [False, True])
def test_require_rdma_fails_if_ucx_opens_no_device(rdma_node, monkeypatch, opens_a_device):
    descriptors = rdma_node / "proc/self/fd"
    descriptors.mkdir()
    (descriptors / "3").symlink_to("/dev/infiniband/uverbs0")  # as NCCL leaves it

    def start_nixl(*_):
        (descriptors / "4").symlink_to("/dev/infiniband/uverbs0" if opens_a_device else "/dev/null")
        return SimpleNamespace(endpoint=NixlEndpoint(b"", 0, None))

    monkeypatch.setattr(factory, "NixlConnector", start_nixl)
    refused = pytest.raises(
        FatalError, match="requireRdma is set, but UCX could use no RDMA device"
    )
    with contextlib.nullcontext() if opens_a_device else refused:
        buffer = HostBuffer(np.zeros(1, np.uint8))
        factory.transport_over(settings_of(require_rdma=True), GEOMETRY, 0, buffer)
