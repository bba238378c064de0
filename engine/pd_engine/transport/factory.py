"""Picks the transport that the settings ask for, and opens it over a rank's cache."""

import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.topology import Geometry
from pd_engine.settings import WorkerSettings
from pd_engine.transport import rdma
from pd_engine.transport.buffer import HostBuffer, KvBuffer
from pd_engine.transport.connector import Connector, RankId
from pd_engine.transport.interface import Transport
from pd_engine.transport.nixl_connector import NixlConnector
from pd_engine.transport.sharded import ShardedTransport
from pd_engine.transport.tcp_connector import TcpConnector

if TYPE_CHECKING:
    import torch

_ROOT = Path("/")


def check_transport(settings: WorkerSettings, gpu: int | None = None) -> Literal["Nixl", "Tcp"]:
    """Names the transport to use, or says why it cannot work, before any weights are loaded."""
    installed = importlib.util.find_spec("nixl") is not None
    if settings.transport == "Nixl" and not installed:
        message = (
            "spec.kvCache.transport is Nixl, which is not installed; it has wheels for Linux only"
        )
        raise FatalError(Cause.TRANSPORT_UNAVAILABLE, message)
    nixl = installed and settings.transport != "Tcp"
    if settings.require_rdma:
        lacks = [] if nixl else [rdma.Lack("the transport is Tcp", "RDMA needs Nixl")]
        lacks += rdma.missing(_ROOT, os.environ)
        if gpu is not None:
            lacks += rdma.missing_for_gpudirect(_ROOT, os.environ, gpu)
        _require_nothing_lacking(lacks)
    if nixl and gpu is not None:
        _require_shareable_allocator()
    return "Nixl" if nixl else "Tcp"


def open_transport(
    settings: WorkerSettings, geometry: Geometry, rank: int, kv: "torch.Tensor"
) -> Transport:
    """`kv` is the rank's whole cache, laid out as `protocol.topology` says."""
    import torch

    from pd_engine.transport.device_buffer import DeviceBuffer

    data = kv.view(-1).view(torch.uint8)
    buffer = HostBuffer(data.numpy()) if data.is_cpu else DeviceBuffer(data)
    return transport_over(settings, geometry, rank, buffer)


def transport_over(
    settings: WorkerSettings, geometry: Geometry, rank: int, buffer: KvBuffer
) -> Transport:
    own_id = RankId(settings.incarnation, rank)
    connector: Connector
    if check_transport(settings, buffer.gpu) == "Tcp":
        connector = TcpConnector(settings, own_id, buffer)
    elif settings.require_rdma:
        connector = _nixl_over_rdma(settings, own_id, buffer)
    else:
        connector = NixlConnector(settings, own_id, buffer)
    return ShardedTransport(connector, buffer, geometry, settings.shape, rank)


def _nixl_over_rdma(settings: WorkerSettings, own_id: RankId, buffer: KvBuffer) -> NixlConnector:
    """UCX skips a device that it cannot use and starts anyway, so this checks that it kept one."""
    before = rdma.open_devices(_ROOT)  # NCCL may have opened some already.
    connector = NixlConnector(settings, own_id, buffer)
    if rdma.open_devices(_ROOT) <= before:
        cause = "UCX could use no RDMA device" + ("" if buffer.gpu is None else " for GPUDirect")
        remedy = "see UCX's errors in this log, and check UCX_NET_DEVICES"
        _require_nothing_lacking([rdma.Lack(cause, remedy)])
    return connector


def _require_nothing_lacking(lacks: list[rdma.Lack]) -> None:
    if lacks:
        message = f"spec.kvCache.requireRdma is set, but {'; '.join(map(str, lacks))}"
        raise FatalError(Cause.TRANSPORT_UNAVAILABLE, message)


def _require_shareable_allocator() -> None:
    """Unlike `expandable_segments`, this backend cannot be turned off for the cache alone."""
    import torch

    if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        message = (
            "CUDA IPC cannot share memory from torch's cudaMallocAsync backend; remove that backend "
            "from PYTORCH_CUDA_ALLOC_CONF or PYTORCH_ALLOC_CONF, or set spec.kvCache.transport to Tcp"
        )
        raise FatalError(Cause.TRANSPORT_UNAVAILABLE, message)
