"""Turns one read into a transfer from each source rank that holds a part of this rank's shard.

A read ends only when the last of its transfers has ended, even if another failed long before,
because until then bytes can still arrive in its blocks.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import msgspec

from pd_engine.protocol.commands import Read, ReadEnded
from pd_engine.protocol.errors import Code, Failure, RequestError
from pd_engine.protocol.topology import Geometry, Shape, Source, shard_of
from pd_engine.transport import checksums, resharding
from pd_engine.transport.buffer import KvBuffer
from pd_engine.transport.connector import Connector, Endpoint, RankId, Transfer
from pd_engine.transport.resharding import ReadPlan


class _KnownSource(NamedTuple):
    source: Source
    plans: Sequence[ReadPlan]


class _Countdown:
    """Counts a read's transfers down, and keeps the first failure."""

    def __init__(self, transfers: int, on_end: Callable[[Failure | None], None]) -> None:
        self._left = transfers
        self._on_end = on_end
        self._failure: Failure | None = None
        self._lock = threading.Lock()

    def count(self, failure: Failure | None) -> None:
        with self._lock:
            self._failure = self._failure or failure
            self._left -= 1
            last = self._left == 0
        if last:
            self._on_end(self._failure)


class ShardedTransport:
    """Implements `Transport` over either connector."""

    def __init__(
        self, connector: Connector, buffer: KvBuffer, geometry: Geometry, shape: Shape, rank: int
    ) -> None:
        self.name = _name_of(connector.endpoint)
        self.endpoint = msgspec.msgpack.encode(connector.endpoint)
        self._connector = connector
        self._buffer = buffer
        self._geometry, self._shape, self._rank = geometry, shape, rank
        shard, samples = shard_of(geometry, shape, rank), rank == shape.sampling_rank
        self._block_bytes = resharding.block_bytes(geometry, shard, samples)
        self._sources: dict[str, _KnownSource] = {}
        self._checker = ThreadPoolExecutor(1, "checksums")

    def add_source(self, source: Source) -> None:
        plans = resharding.read_plans(self._geometry, source.shape, self._shape, self._rank)
        self._sources.setdefault(source.incarnation, _KnownSource(source, plans))

    def forget_source(self, incarnation: str) -> None:
        if known := self._sources.pop(incarnation, None):
            for plan in known.plans:
                self._connector.forget(RankId(incarnation, plan.source_rank))

    def digests(self, blocks: Sequence[int]) -> list[bytes]:
        sizes = self._block_bytes, self._geometry.cell_bytes
        return [checksums.digest(self._buffer, block, *sizes) for block in blocks]

    def read(self, read: Read, on_end: Callable[[ReadEnded], None]) -> None:
        def end(failure: Failure | None) -> None:
            on_end(ReadEnded(read.number, failure))

        try:
            source, plans = self._validate(read)
            endpoints = [self._endpoint_of(source, plan.source_rank) for plan in plans]
        except RequestError as error:
            end(error.failure)
            return
        countdown = _Countdown(len(plans), partial(self._landed, read, plans, end))
        for plan, endpoint in zip(plans, endpoints, strict=True):
            source_rank = RankId(source.incarnation, plan.source_rank)
            extents = plan.extents(read.source_blocks, read.blocks)
            self._connector.start(Transfer(source_rank, endpoint, extents, countdown.count))

    def _validate(self, read: Read) -> _KnownSource:
        known = self._sources.get(read.source)
        if known is None:
            raise RequestError(
                Code.KV_TRANSFER_FAILED, f"worker {read.source} is not a known source"
            )
        count, ranks = len(read.blocks), known.source.shape.ranks
        if not count or len(read.source_blocks) != count:
            fault = f"{len(read.source_blocks)} blocks were offered for {count}"
        elif not _within(read.source_blocks, known.source.blocks):
            fault = f"a block lies outside the source's {known.source.blocks}"
        elif not _within(read.blocks, self._buffer.size // self._block_bytes):
            fault = "a block lies outside this worker's cache"
        elif read.digests and [len(each) for each in read.digests] != [ranks] * count:
            fault = f"the checksums do not cover {count} blocks on {ranks} ranks"
        else:
            return known
        raise RequestError(Code.KV_HANDOFF_MISMATCH, fault)

    def _endpoint_of(self, source: Source, rank: int) -> Endpoint:
        try:
            endpoint: Endpoint = msgspec.msgpack.decode(source.endpoints[rank], type=Endpoint)
        except (IndexError, ValueError, msgspec.DecodeError):
            fault = f"{RankId(source.incarnation, rank)} gave no usable endpoint"
        else:
            if _name_of(endpoint) == self.name:
                return endpoint
            fault = (
                f"prefill uses the {_name_of(endpoint)} transport and decode {self.name}; "
                "set spec.kvCache.transport to one that both have"
            )
        raise RequestError(Code.KV_TRANSFER_FAILED, fault)

    def _landed(
        self,
        read: Read,
        plans: Sequence[ReadPlan],
        end: Callable[[Failure | None], None],
        failure: Failure | None,
    ) -> None:
        def checked(verdict: Future[Failure | None]) -> None:
            if error := verdict.exception():
                end(Failure(Code.KV_TRANSFER_FAILED, f"could not verify checksums: {error}"))
            else:
                end(verdict.result())

        if failure or not read.digests:
            end(failure)
        else:
            self._checker.submit(self._verify, read, plans).add_done_callback(checked)

    def _verify(self, read: Read, plans: Sequence[ReadPlan]) -> Failure | None:
        digests = zip(read.source_blocks, self.digests(read.blocks), read.digests, strict=True)
        for block, ours, theirs in digests:
            rank = checksums.first_mismatch(ours, theirs, plans, self._geometry.cell_bytes)
            if rank is not None:
                message = f"block {block} from {RankId(read.source, rank)} failed its checksum"
                return Failure(Code.KV_HANDOFF_MISMATCH, message)
        return None


def _name_of(endpoint: Endpoint) -> str:
    return str(endpoint.__struct_config__.tag)


def _within(blocks: Sequence[int], total: int) -> bool:
    return min(blocks) >= 0 and max(blocks) < total
