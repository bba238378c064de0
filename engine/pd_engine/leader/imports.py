"""Decode's side of the handoff: it checks each chunk, has the ranks read it, and commits.

A read cannot be cancelled, so an import outlives its sequence until its last read has ended on every
rank. Until then the read holds its blocks, in quarantine. A timer here fails a request, or at last
the worker. It never frees a block.
"""

from collections import deque
from dataclasses import dataclass, field

from pd_engine.leader.block_manager import BlockManager
from pd_engine.leader.outbox import Outbox
from pd_engine.leader.sequence import Sequence, SequenceKind, SequenceState
from pd_engine.leader.sequence_table import SequenceTable
from pd_engine.protocol.commands import Read
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.hashing import token_hash
from pd_engine.protocol.messages import Chunk, Outcome, TransferEnded
from pd_engine.protocol.topology import blocks_for

READ_BYTES = 64 << 20
READS_IN_FLIGHT = 2
"""For each import. More would only queue in the network, with `transferSeconds` running."""


@dataclass(slots=True, eq=False)
class _Import:
    sequence: Sequence
    source: str
    announced: int | None = None
    """Where the last chunk ended."""
    has_last_chunk: bool = False
    unposted: deque[Read] = field(default_factory=deque)
    posted: dict[int, float] = field(default_factory=dict)
    """When each read that is still out was posted."""
    quarantined_at: float | None = None


class Imports:
    def __init__(
        self,
        outbox: Outbox,
        block_manager: BlockManager,
        sequences: SequenceTable,
        *,
        fingerprint: str,
        block_bytes: int,
        transfer_seconds: float,
    ) -> None:
        self._outbox = outbox
        self._block_manager = block_manager
        self._sequences = sequences
        self._fingerprint = fingerprint
        self._read_blocks = max(1, READ_BYTES // block_bytes)
        self._transfer_seconds = transfer_seconds
        self._open: dict[Sequence, _Import] = {}
        self._by_read: dict[int, _Import] = {}

    def sources_in_use(self) -> set[str]:
        return {entry.source for entry in self._open.values()}

    def oldest_quarantine(self) -> float | None:
        times = (entry.quarantined_at for entry in self._by_read.values())
        return min((time for time in times if time is not None), default=None)

    def open(self, sequence: Sequence, source: str) -> None:
        self._open[sequence] = _Import(sequence, source)

    def chunk(self, sequence: Sequence, chunk: Chunk) -> None:
        entry = self._open.get(sequence)
        if entry is None or entry.has_last_chunk or sequence.state is not SequenceState.READING:
            self._sequences.fail(sequence, Code.KV_HANDOFF_MISMATCH, "a chunk came out of turn")
            return
        if mismatch := self._mismatch(entry, chunk):
            self._sequences.fail(sequence, Code.KV_HANDOFF_MISMATCH, mismatch)
            return
        entry.announced, entry.has_last_chunk = chunk.end, chunk.summary is not None
        first = chunk.start // self._block_manager.block_size
        blocks = sequence.block_table[first : first + len(chunk.blocks)]
        for offset in range(0, len(blocks), self._read_blocks):
            part = slice(offset, offset + self._read_blocks)
            number = self._outbox.number()
            entry.unposted.append(
                Read(number, entry.source, chunk.blocks[part], blocks[part], chunk.digests[part])
            )

    def read_failed(self, number: int, failure: Failure) -> None:
        """One rank's word is enough to fail the request, though not to free its blocks."""
        sequence = self._by_read[number].sequence
        if sequence.state is not SequenceState.ENDED:
            self._sequences.end(sequence, Outcome.FAILED, failure)

    def read_ended(self, number: int) -> None:
        """On every rank."""
        del self._by_read.pop(number).posted[number]
        self._block_manager.device.release(number)

    def commit(self, sequence: Sequence, token: int) -> None:
        if sequence.state is not SequenceState.TRANSFERRED:
            self._sequences.fail(sequence, Code.KV_HANDOFF_MISMATCH, "told to commit unverified KV")
            return
        sequence.computed_tokens = sequence.scheduled_tokens = len(sequence.tokens)
        self._block_manager.publish(sequence)
        sequence.kind = SequenceKind.LOCAL
        sequence.move(SequenceState.RUNNING)
        sequence.tokens.append(token)
        if sequence.sampling.finish_reason(token, sequence.generated):
            self._sequences.end(sequence, Outcome.DONE)

    def advance(self, now: float) -> None:
        for entry in list(self._open.values()):
            sequence = entry.sequence
            if sequence.state is SequenceState.READING:
                self._post(entry, now)
                self._time_out(entry, now)
            ended = sequence.state is SequenceState.ENDED
            if ended and entry.posted:
                self._quarantine(entry, now)
            elif ended or (entry.has_last_chunk and not entry.posted):
                self._end_transfer(entry, complete=not ended)

    def _mismatch(self, entry: _Import, chunk: Chunk) -> str | None:
        sequence, size = entry.sequence, self._block_manager.block_size
        length = len(sequence.tokens)
        start = sequence.computed_tokens if entry.announced is None else entry.announced
        if chunk.start != start:
            return f"prefill exports from token {chunk.start}, but decode has {start} tokens"
        if chunk.summary is None and (not start < chunk.end < length or chunk.end % size):
            return f"a chunk ends at token {chunk.end} of {length}, in blocks of {size}"
        if chunk.summary and chunk.end != length:
            return f"prefill exported {chunk.end} tokens, but decode reserved {length}"
        count = blocks_for(chunk.end - start, size)
        if len(chunk.blocks) != count or len(chunk.digests) not in (0, count):
            return f"tokens {start} to {chunk.end} came in {len(chunk.blocks)} blocks, not {count}"
        if chunk.summary and chunk.summary.fingerprint != self._fingerprint:
            return (
                f"prefill's model is {chunk.summary.fingerprint}, and decode's {self._fingerprint}"
            )
        if chunk.summary and chunk.summary.token_hash != token_hash(sequence.tokens):
            return "prefill computed other tokens than decode reserved"
        return None

    def _post(self, entry: _Import, now: float) -> None:
        while entry.unposted and len(entry.posted) < READS_IN_FLIGHT:
            read = entry.unposted.popleft()
            self._block_manager.device.share(read.number, read.blocks)
            entry.posted[read.number] = now
            self._by_read[read.number] = entry
            self._outbox.commands.append(read)

    def _time_out(self, entry: _Import, now: float) -> None:
        if entry.posted and now - min(entry.posted.values()) >= self._transfer_seconds:
            message = f"a KV read took longer than {self._transfer_seconds:g} s"
            self._sequences.fail(entry.sequence, Code.KV_TRANSFER_TIMEOUT, message)

    def _quarantine(self, entry: _Import, now: float) -> None:
        if entry.quarantined_at is None:
            entry.quarantined_at = now
            for number in entry.posted:
                self._block_manager.device.quarantine(number)

    def _end_transfer(self, entry: _Import, complete: bool) -> None:
        sequence = entry.sequence
        del self._open[sequence]
        if complete:
            sequence.move(SequenceState.TRANSFERRED)
        self._outbox.send(sequence.session, TransferEnded(sequence.attempt, complete))
