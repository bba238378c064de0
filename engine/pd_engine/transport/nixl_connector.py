"""Reads over NIXL, with one thread that makes every call to the agent.

NIXL cannot cancel. Releasing a handle or removing a peer leaves its bytes on their way, so a handle
is polled until it completes or its connection is reported dead, and a peer is removed only while it
has none out. For the same reason the agent is never destroyed.

This uses NIXL's bindings rather than its Python wrapper, whose agent spins a core when idle.
"""

import contextlib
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
from pd_engine.transport import ucx
from pd_engine.transport.buffer import KvBuffer
from pd_engine.transport.connector import Endpoint, NixlEndpoint, RankId, Transfer
from pd_engine.transport.resharding import DESTINATION, LENGTH, SOURCE, Extents

log = logging.getLogger(__name__)

_IDLE_PROGRESS_MICROSECONDS = 100_000
"""The progress thread's longest sleep. Traffic wakes it at once."""
_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.0001, 0.05
_KEPT_PEERS = 256
"""How many forgotten peers stay loaded. UCX closes a connection only when one of its ends dies, so
unloading a living peer and reading from it again would leak a socket on both sides. A rank on a GPU
keeps none, because a loaded peer's GPU memory can be mapped here and would stay taken after its death.
"""
_RDMA_HINT = (
    "; with requireRdma this also happens when UCX has no direct path to that rank, "
    "and this worker's log then says so"
)
"""NIXL reports a read that UCX refuses to emulate as a disconnection."""


@dataclass
class _RemoteAgent:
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
    def __init__(self, settings: WorkerSettings, own_id: RankId, buffer: KvBuffer) -> None:
        for name, value in ucx.defaults(settings, on_gpu=buffer.gpu is not None).items():
            os.environ.setdefault(name, value)
        self._buffer = buffer
        self._hint = _RDMA_HINT if settings.require_rdma else ""
        try:
            from nixl import _bindings

            self._nixl: Any = _bindings
            self._agent = self._start_agent(f"{settings.name}/{own_id.incarnation}/{own_id.rank}")
        except Exception as error:  # NIXL's errors have no narrower base.
            message = f"NIXL did not start: {error}; fix that, or set spec.kvCache.transport to Tcp"
            raise FatalError(Cause.TRANSPORT_UNAVAILABLE, message) from None
        self.endpoint = NixlEndpoint(self._agent.getLocalMD(), buffer.address, buffer.gpu)
        self._peers: dict[RankId, _RemoteAgent] = {}
        self._kept: dict[RankId, _RemoteAgent] = {}
        """Forgotten peers that are still loaded, oldest first."""
        self._inbox: queue.SimpleQueue[Transfer | RankId] = queue.SimpleQueue()
        threading.Thread(target=self._run_or_exit, name="nixl", daemon=True).start()

    def start(self, transfer: Transfer) -> None:
        self._inbox.put(transfer)

    def forget(self, source: RankId) -> None:
        self._inbox.put(source)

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
        """Ends the rank if this thread fails, since it would look healthy while no read ever ended."""
        try:
            self._run()
        except Exception:
            log.exception("NIXL failed")
            os._exit(1)

    def _run(self) -> None:
        """Polls often just after a post, less often as time passes, and not at all when idle."""
        self._buffer.attach_thread()
        received_at = 0.0
        while True:
            pause = None
            if any(peer.posted or peer.waiting for peer in self._peers.values()):
                pause = (time.monotonic() - received_at) / 8
                pause = min(max(pause, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS)
            with contextlib.suppress(queue.Empty):
                self._take(self._inbox.get(timeout=pause))
                received_at = time.monotonic()
                while True:
                    self._take(self._inbox.get_nowait())
            for source, peer in list(self._peers.items()):
                self._advance(peer)
                if peer.forgotten and not (peer.posted or peer.waiting):
                    self._kept[source] = self._peers.pop(source)
            while len(self._kept) > (_KEPT_PEERS if self._buffer.gpu is None else 0):
                self._unload(self._kept.pop(next(iter(self._kept))))

    def _take(self, item: Transfer | RankId) -> None:
        if isinstance(item, Transfer):
            kept = self._kept.pop(item.source, None)
            peer = self._peers.setdefault(item.source, kept or _RemoteAgent())
            peer.broken |= peer.forgotten and peer.endpoint != item.endpoint
            peer.forgotten = False
            peer.waiting.append(item)
        elif item in self._peers:
            self._peers[item].forgotten = True

    def _advance(self, peer: _RemoteAgent) -> None:
        for handle in list(peer.posted):
            self._poll(peer, handle)
        while peer.waiting and not (peer.broken and peer.posted):
            if peer.broken:
                self._unload(peer)
            if not self._post(peer, peer.waiting[0]):
                return
            del peer.waiting[0]

    def _post(self, peer: _RemoteAgent, transfer: Transfer) -> bool:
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
            # An old connection may have died while idle, so only a new one's failure is final.
            if fresh:
                transfer.fail(f"{error}{self._hint}")
            return fresh
        except Exception as error:
            # Some descriptors may already be in flight, with no handle to poll, so the transfer
            # must not be failed yet. A read completes only after all earlier ones on its connection,
            # so the end of the retry shows that they have arrived too.
            log.warning(
                "posting a read from %s failed, and will be retried: %s", transfer.source, error
            )
            self._agent.releaseXferReq(handle)
            return False
        peer.posted[handle] = transfer
        self._poll(peer, handle)  # Over shared memory it has already ended.
        return True

    def _poll(self, peer: _RemoteAgent, handle: int) -> None:
        try:
            if self._agent.getXferStatus(handle) == self._nixl.NIXL_IN_PROG:
                return
        except Exception as error:
            peer.broken = True
            peer.posted.pop(handle).fail(error)
        else:
            peer.posted.pop(handle).on_end(None)
        self._agent.releaseXferReq(handle)

    def _unload(self, peer: _RemoteAgent) -> None:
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
