"""The collectives among one worker's ranks, on NCCL or gloo.

Every rank of a stage makes the same calls in the same order, since all act on the same commands.
No call here needs to time out: when a rank is lost, the leader ends the others' sessions, and they
exit from their link thread.
"""

import contextlib
import ipaddress
import itertools
import os
import socket
from collections import deque
from collections.abc import Iterator
from datetime import timedelta
from typing import TypeVar

import msgspec
import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch._C._distributed_c10d import Store

from pd_engine.layers.partition import aligned_part
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.topology import Shape
from pd_engine.rank import all_reduce
from pd_engine.settings import WorkerSettings

T = TypeVar("T", float, str)


class Group:
    """With a shape of one rank it does nothing, and needs no process group."""

    def __init__(
        self,
        shape: Shape,
        rank: int,
        store: Store | None = None,
        stage: dist.ProcessGroup | None = None,
    ) -> None:
        self.shape = shape
        self.samples = rank == shape.sampling_rank
        self.rank = rank
        self._store, self._stage = store, stage
        self._exchanges = itertools.count()
        self._small_all_reduces: dict[int, all_reduce.AllReduce] = {}
        self._activation_width = 0
        self._sends: deque[tuple[dist.Work, Tensor]] = deque()

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, in rank order, so that all can draw the same conclusion at start."""
        if self._store is None:
            return [value]
        prefix = f"exchange/{next(self._exchanges)}"
        with _peers_needed():
            self._store.set(f"{prefix}/{self.rank}", msgspec.json.encode(value).decode())
            values = [self._store.get(f"{prefix}/{rank}") for rank in range(self.shape.ranks)]
        return [msgspec.json.decode(each) for each in values]

    def tune_all_reduce(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        """For activations of this width, on GPUs that share a pod."""
        if self._stage is None:
            return
        sample = torch.randn(max(all_reduce.TOKEN_COUNTS), width, dtype=dtype, device=device)
        with _peers_needed():
            if others := all_reduce.symmetric_memory_candidates(self._stage, sample, self.exchange):
                chosen = all_reduce.fastest(self._plain_all_reduce, others, sample, self.exchange)
                self._small_all_reduces, self._activation_width = chosen, width

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums `[tokens, width]` in place, across the ranks of this pipeline stage."""
        if self._stage is None:
            return tensor
        method: all_reduce.AllReduce = self._plain_all_reduce
        if tensor.shape[-1] == self._activation_width:
            tuned = self._small_all_reduces.items()
            method = next((each for tokens, each in tuned if len(tensor) <= tokens), method)
        with _peers_needed():
            method(tensor)
        return tensor

    def gather_logits(self, logits: Tensor, vocab_size: int) -> Tensor | None:
        """Joins the last stage's parts of the vocabulary, on the sampling rank alone."""
        if self._stage is None:
            return logits
        ranks = self.shape.tensor
        widths = [len(aligned_part(vocab_size, ranks, index)) for index in range(ranks)]
        padded = F.pad(logits, (0, max(widths) - logits.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths] if self.samples else None
        with _peers_needed():
            dist.gather(padded, parts, dst=self.shape.sampling_rank, group=self._stage)
        if parts is None:
            return None
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def broadcast_tokens(self, tokens: Tensor) -> None:
        """Fills `tokens` with the sampling rank's, across the last stage."""
        if self._stage is not None:
            with _peers_needed():
                dist.broadcast(tokens, src=self.shape.sampling_rank, group=self._stage)

    def receive(self, hidden: Tensor) -> Tensor:
        """Fills `hidden` from the rank at the same place in the stage before."""
        with _peers_needed():
            dist.recv(hidden, src=self.rank - self.shape.tensor)
        return hidden

    def send(self, hidden: Tensor) -> None:
        """Returns before the next stage has taken `hidden`, so that the stages overlap."""
        with _peers_needed():
            work = dist.isend(hidden, dst=self.rank + self.shape.tensor)
            assert work is not None
            self._sends.append((work, hidden))
            if len(self._sends) > self.shape.pipeline:
                self._sends[0][0].wait()
                self._sends.popleft()

    def _plain_all_reduce(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self._stage)


def join_group(
    settings: WorkerSettings,
    rank: int,
    device: torch.device,
    address: str,
    listener: socket.socket | None,
) -> Group:
    """Rank 0 serves the store at `address` from `listener`. Returns once all ranks have come."""
    shape = settings.shape
    if shape.ranks == 1:
        return Group(shape, rank)
    if interface := interface_of(settings.host):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    timeout = timedelta(seconds=settings.startup_seconds + settings.stall_seconds)
    host, _, port = address.rpartition(":")
    with _peers_needed():
        store = dist.TCPStore(  # type: ignore[attr-defined]
            host.strip("[]"),
            int(port),
            is_master=listener is not None,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach() if listener else None,
        )
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=shape.ranks, timeout=timeout
        )
        if shape.tensor == 1:
            return Group(shape, rank, store)
        if shape.pipeline == 1:
            return Group(shape, rank, store, dist.group.WORLD)
        stage, _ = dist.new_subgroups(shape.tensor, timeout=timeout)
        return Group(shape, rank, store, stage)


def interface_of(host: str) -> str | None:
    """Left alone, gloo listens wherever the machine's own name resolves to."""
    address = ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0])
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                own = ipaddress.ip_address(entry.address)
                if own == address or (own.is_loopback and address.is_loopback):
                    return name
    return None


@contextlib.contextmanager
def _peers_needed() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:300]
        raise FatalError(Cause.RANK_LOST, f"a collective failed: {reason}") from None
