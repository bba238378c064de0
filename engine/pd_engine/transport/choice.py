"""Picks the transport that the settings ask for, and opens it over a rank's cache."""

import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.topology import Geometry
from pd_engine.settings import WorkerSettings
from pd_engine.transport import rdma
from pd_engine.transport.carrier import Origin
from pd_engine.transport.interface import Transport
from pd_engine.transport.memory import HostMemory, Memory
from pd_engine.transport.nixl_carrier import NixlCarrier
from pd_engine.transport.reader import Reader
from pd_engine.transport.tcp_carrier import TcpCarrier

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

    from pd_engine.transport.device_memory import DeviceMemory

    data = kv.view(-1).view(torch.uint8)
    memory = HostMemory(data.numpy()) if data.is_cpu else DeviceMemory(data)
    return transport_over(settings, geometry, rank, memory)


def transport_over(
    settings: WorkerSettings, geometry: Geometry, rank: int, memory: Memory
) -> Transport:
    kind = NixlCarrier if check_transport(settings) == "Nixl" else TcpCarrier
    carrier = kind(settings, Origin(settings.incarnation, rank), memory)
    return Reader(carrier, memory, geometry, settings.shape, rank)
