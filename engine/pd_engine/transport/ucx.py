"""How UCX, the library beneath NIXL, is configured, and how to tell which path it chose for a read."""

import ipaddress
import re
from typing import NamedTuple

from pd_engine.settings import WorkerSettings


def defaults(settings: WorkerSettings, on_gpu: bool) -> dict[str, str]:
    """UCX reads these from the environment. A variable that the user has set takes precedence."""
    variables = {
        # A read from a host that has vanished fails in 5 to 6 s, but only with all four of these.
        "UCX_TCP_USER_TIMEOUT": "5s",
        "UCX_TCP_KEEPIDLE": "2s",
        "UCX_TCP_KEEPINTVL": "1s",
        "UCX_TCP_KEEPCNT": "3",
        # Otherwise adding an unreachable peer blocks the agent, and so every other peer's reads.
        "UCX_TCP_CONN_NB": "y",
    }
    if ":" in settings.host:
        # UCX would prefer an interface's IPv4 address, which peers may have no route to.
        variables["UCX_TCP_AF_PRIO"] = "inet6,inet"
    if on_gpu:
        # Left to itself, UCX reads by CUDA IPC only on GPUs that have NVLink, and otherwise by TCP.
        variables["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"
        # This cache keeps a peer's whole KV cache mapped until this process exits, so the peer's
        # GPU memory would stay taken after its death, and its replacement could not start.
        variables["UCX_CUDA_IPC_CACHE"] = "n"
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
