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
from pd_engine.transport.connector import RankId
from pd_engine.transport.interface import Transport
from pd_engine.transport.nixl_connector import NixlConnector
from pd_engine.transport.sharded import ShardedTransport
from pd_engine.transport.tcp_connector import TcpConnector

if TYPE_CHECKING:
    import torch


def check_transport(settings: WorkerSettings) -> Literal["Nixl", "Tcp"]:
    """Cheap, so that a rank can find out before it loads any weights."""
    installed = importlib.util.find_spec("nixl") is not None
    if settings.transport == "Nixl" and not installed:
        message = (
            "spec.kvCache.transport is Nixl, which is not installed; it has wheels for Linux only"
        )
        raise FatalError(Cause.TRANSPORT_UNAVAILABLE, message)
    nixl = installed and settings.transport != "Tcp"
    if settings.require_rdma:
        lacks = rdma.missing(Path("/"), os.environ)
        if not nixl:
            lacks.insert(0, "the transport is Tcp (RDMA needs Nixl)")
        if lacks:
            message = f"spec.kvCache.requireRdma is set, but {'; '.join(lacks)}"
            raise FatalError(Cause.TRANSPORT_UNAVAILABLE, message)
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
    kind = NixlConnector if check_transport(settings) == "Nixl" else TcpConnector
    connector = kind(settings, RankId(settings.incarnation, rank), buffer)
    return ShardedTransport(connector, buffer, geometry, settings.shape, rank)
