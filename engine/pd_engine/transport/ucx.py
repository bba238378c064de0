"""How UCX, the library beneath NIXL, is configured, and how to tell which path it chose for a read."""

import ipaddress
import re
from typing import NamedTuple

from pd_admin import ucx
from pd_engine.settings import WorkerSettings


def defaults(settings: WorkerSettings, on_gpu: bool) -> dict[str, str]:
    """UCX reads these from the environment. A variable that the user has set takes precedence."""
    variables = ucx.variables(on_gpu)
    if ":" in settings.host:
        # UCX would prefer an interface's IPv4 address, which peers may have no route to.
        variables["UCX_TCP_AF_PRIO"] = "inet6,inet"
    if settings.require_rdma:
        variables["UCX_TLS"] = "^tcp"
        # Without TCP, UCX could still emulate a read with messages that are copied through the host.
        variables["UCX_PROTO_EMULATION_ENABLE"] = "n"
        if on_gpu:
            # UCX then refuses to open an RDMA device that cannot reach GPU memory.
            variables["UCX_IB_GPU_DIRECT_RDMA"] = "yes"
    elif _is_loopback(settings.host):
        variables["UCX_NET_DEVICES"] = "lo"
    return variables


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


_MEDIA = {
    "cuda_ipc": "CUDA IPC",
    "cma|posix|sysv|knem|xpmem": "shared memory",
    r"rc_\w+|dc_\w+|ud_\w+|srd": "RDMA",
    "tcp": "TCP",
}


class ReadPath(NamedTuple):
    protocol: str
    """In UCX's words, such as `zero-copy` or `software emulation`."""
    lanes: str
    """The transports and devices that it uses, such as `rc_mlx5/mlx5_0:1`."""

    @property
    def medium(self) -> str:
        found = [name for lane, name in _MEDIA.items() if re.search(rf"\b({lane})\b", self.lanes)]
        return " and ".join(found) or "an unknown medium"

    @property
    def is_emulated(self) -> bool:
        return "emulation" in self.protocol

    def __str__(self) -> str:
        emulation = " emulation" if self.is_emulated else ""
        return f"{self.medium}{emulation} (UCX: {self.protocol}, {self.lanes})"


def read_path(output: str, on_gpu: bool) -> ReadPath | None:
    """The path of large reads, from what a reader printed under `UCX_PROTO_INFO=y`.

    UCX prints a table for each kind of operation as it first uses it, with a row for each range of
    sizes. It also prints tables for its own copies between GPU and host, which are skipped here.
    """
    memory = "cuda" if on_gpu else "host"
    heading = re.compile(rf"remote memory read by ucp_get.* into {memory}.* from {memory}")
    last_row = re.compile(r"\.\.inf *\| *([^|]*?) *\| *([^|]*?) *\|")
    path, in_table = None, False
    for line in output.splitlines():
        if heading.search(line):
            in_table = True
        elif in_table and (row := last_row.search(line)):
            path, in_table = ReadPath(*row.groups()), False
    return path
