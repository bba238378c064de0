"""Reads over NIXL, with one thread that makes every call to the agent.

NIXL cannot cancel. Releasing a handle or removing a peer leaves its bytes on their way, so a handle
is polled until it completes or its connection is reported dead, and a peer is removed only while it
has none out. For the same reason the agent is never destroyed.

This uses NIXL's bindings rather than its Python wrapper, whose agent spins a core when idle.
"""

import contextlib
import ipaddress
import logging
import os
import queue
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.settings import WorkerSettings
from pd_engine.transport.buffer import KvBuffer
from pd_engine.transport.connector import Endpoint, NixlEndpoint, RankId, Transfer
from pd_engine.transport.resharding import DESTINATION, LENGTH, SOURCE, Extents

log = logging.getLogger(__name__)

_IDLE_PROGRESS_MICROSECONDS = 100_000
"""The progress thread's longest sleep. Traffic wakes it at once."""
_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.0001, 0.05
_KEPT_PEERS = 256
"""Forgotten peers that stay loaded. UCX closes a connection only when one of its ends dies, so each
unloading of a peer that lives, and is read again, would leave a socket open on both sides. A GPU's
rank keeps none: a loaded peer's memory can be mapped here, and would outlive that peer."""


def ucx_defaults(settings: WorkerSettings) -> dict[str, str]:
    """UCX is configured by the environment. A variable that the user has set wins."""
    defaults = {
        # A read from a host that has vanished fails in 5 to 6 s, but only with all four of these.
        "UCX_TCP_USER_TIMEOUT": "5s",
        "UCX_TCP_KEEPIDLE": "2s",
        "UCX_TCP_KEEPINTVL": "1s",
        "UCX_TCP_KEEPCNT": "3",
        # Otherwise adding an unreachable peer blocks the agent, and so every other peer's reads.
        "UCX_TCP_CONN_NB": "y",
    }
    if settings.require_rdma:
        defaults["UCX_TLS"] = "^tcp"
    elif _is_loopback(settings.host):
        defaults["UCX_NET_DEVICES"] = "lo"
    return defaults


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass
class _Peer:
    loaded_as: bytes | None = None
    """The agent's name, while its metadata is loaded."""
    endpoint: Endpoint | None = None
    """What it was last loaded from."""
    broken: bool = False
    """After a disconnect NIXL fails every read, until the peer is removed and added again."""
    forgotten: bool = False
    waiting: list[Transfer] = field(default_factory=list)
    posted: dict[int, Transfer] = field(default_factory=dict)
    """By handle."""


class NixlConnector:
    def __init__(self, settings: WorkerSettings, origin: RankId, buffer: KvBuffer) -> None:
        for name, value in ucx_defaults(settings).items():
            os.environ.setdefault(name, value)
        self._buffer = buffer
        try:
            from nixl import _bindings

            self._nixl: Any = _bindings
            self._agent = self._start_agent(f"{settings.name}/{origin.incarnation}/{origin.rank}")
        except Exception as error:  # NIXL's errors have no narrower base.
            message = f"NIXL did not start: {error}; mend it, or set spec.kvCache.transport to Tcp"
            raise FatalError(Cause.TRANSPORT_UNAVAILABLE, message) from None
        self.endpoint = NixlEndpoint(self._agent.getLocalMD(), buffer.address, buffer.gpu)
        self._peers: dict[RankId, _Peer] = {}
        self._kept: dict[RankId, _Peer] = {}
        """Longest forgotten first."""
        self._asked: queue.SimpleQueue[Transfer | RankId] = queue.SimpleQueue()
        threading.Thread(target=self._run_or_exit, name="nixl", daemon=True).start()

    def start(self, transfer: Transfer) -> None:
        self._asked.put(transfer)

    def forget(self, origin: RankId) -> None:
        self._asked.put(origin)

    def _start_agent(self, name: str) -> Any:
        buffer = self._buffer
        buffer.attach_thread()
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = True  # Over TCP, the source takes part in each read.
        config.pthrDelay = _IDLE_PROGRESS_MICROSECONDS
        config.syncMode = self._nixl.NIXL_THREAD_SYNC_STRICT
        agent = self._nixl.nixlAgent(name, config)
        backend = agent.createBackend("UCX", {})
        region = (buffer.address, buffer.size, buffer.gpu or 0, "")
        agent.registerMem(self._nixl.nixlRegDList(self._segment(buffer.gpu), [region]), [backend])
        return agent

    def _run_or_exit(self) -> None:
        """Without this thread no read would ever end, while the rank's heartbeats went on."""
        try:
            self._run()
        except Exception:
            log.exception("NIXL failed")
            os._exit(1)

    def _run(self) -> None:
        """Polls often just after a post, ever less while nothing ends, and not at all when idle."""
        self._buffer.attach_thread()
        asked_at = 0.0
        while True:
            pause = None
            if any(peer.posted or peer.waiting for peer in self._peers.values()):
                pause = (time.monotonic() - asked_at) / 8
                pause = min(max(pause, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS)
            with contextlib.suppress(queue.Empty):
                self._take(self._asked.get(timeout=pause))
                asked_at = time.monotonic()
                while True:
                    self._take(self._asked.get_nowait())
            for origin, peer in list(self._peers.items()):
                self._advance(peer)
                if peer.forgotten and not (peer.posted or peer.waiting):
                    self._kept[origin] = self._peers.pop(origin)
            while len(self._kept) > (_KEPT_PEERS if self._buffer.gpu is None else 0):
                self._unload(self._kept.pop(next(iter(self._kept))))

    def _take(self, asked: Transfer | RankId) -> None:
        if isinstance(asked, Transfer):
            kept = self._kept.pop(asked.origin, None)
            peer = self._peers.setdefault(asked.origin, kept or _Peer())
            peer.broken |= peer.forgotten and peer.endpoint != asked.endpoint
            peer.forgotten = False
            peer.waiting.append(asked)
        elif asked in self._peers:
            self._peers[asked].forgotten = True

    def _advance(self, peer: _Peer) -> None:
        for handle in list(peer.posted):
            self._poll(peer, handle)
        while peer.waiting and not (peer.broken and peer.posted):
            if peer.broken:
                self._unload(peer)
            if not self._post(peer, peer.waiting[0]):
                return
            del peer.waiting[0]

    def _post(self, peer: _Peer, transfer: Transfer) -> bool:
        """Returns False if the transfer must be tried again."""
        assert isinstance(transfer.endpoint, NixlEndpoint)
        fresh = peer.loaded_as is None
        try:
            if fresh:
                peer.loaded_as = self._agent.loadRemoteMD(transfer.endpoint.metadata)
                peer.endpoint = transfer.endpoint
            ours = self._descriptors(transfer.extents, DESTINATION, self.endpoint)
            theirs = self._descriptors(transfer.extents, SOURCE, transfer.endpoint)
            handle = self._agent.createXferReq(self._nixl.NIXL_READ, ours, theirs, peer.loaded_as)
        except Exception as error:
            peer.broken = True
            transfer.fail(error)
            return True
        try:
            self._agent.postXferReq(handle)
        except self._nixl.nixlRemoteDisconnectError as error:
            self._agent.releaseXferReq(handle)
            peer.broken = True
            if fresh:  # An old connection may have died while idle, and the peer be well.
                transfer.fail(error)
            return fresh
        except Exception as error:
            # Some descriptors may be on their way, with no handle to say when they have landed. A
            # read completes only after all before it on its connection, so the next try will say.
            log.warning(
                "posting a read from %s failed, and will be retried: %s", transfer.origin, error
            )
            self._agent.releaseXferReq(handle)
            return False
        peer.posted[handle] = transfer
        self._poll(peer, handle)  # Over shared memory it has already ended.
        return True

    def _poll(self, peer: _Peer, handle: int) -> None:
        try:
            if self._agent.getXferStatus(handle) == self._nixl.NIXL_IN_PROG:
                return
        except Exception as error:
            peer.broken = True
            peer.posted.pop(handle).fail(error)
        else:
            peer.posted.pop(handle).on_end(None)
        self._agent.releaseXferReq(handle)

    def _unload(self, peer: _Peer) -> None:
        assert not peer.posted
        if peer.loaded_as is not None:
            self._agent.invalidateRemoteMD(peer.loaded_as)
        peer.loaded_as, peer.broken = None, False

    def _descriptors(self, extents: Extents, column: int, side: NixlEndpoint) -> Any:
        rows = np.empty(extents.shape, np.uint64)
        rows[:, 0] = extents[:, column] + side.address
        rows[:, 1] = extents[:, LENGTH]
        rows[:, 2] = side.gpu or 0
        return self._nixl.nixlXferDList(self._segment(side.gpu), rows)

    def _segment(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG
