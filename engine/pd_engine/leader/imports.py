"""Decode's side of the handoff: it checks each chunk, has the ranks read it, and commits.

Chunks queue by their source, first come, first served, and `ReadWindow` decides how much of a queue
is being read at once. Waiting in a queue has no deadline of its own: an import times out only when
its source stops making progress.

A read cannot be cancelled, so an import outlives its sequence until its last read has ended on every
rank. Until then the read holds its blocks, in quarantine. A timeout fails the request, but it never
frees a block.
"""

from collections import deque
from dataclasses import dataclass, field

from pd_engine.leader.block_manager import BlockManager
from pd_engine.leader.outbox import Outbox
from pd_engine.leader.read_window import ReadWindow
from pd_engine.leader.sequence import Sequence, SequenceKind, SequenceState
from pd_engine.leader.sequence_table import SequenceTable
from pd_engine.protocol.commands import Read
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.hashing import token_hash
from pd_engine.protocol.messages import Chunk, Offer, ReplyOutcome, TransferEnded
from pd_engine.protocol.topology import blocks_for
from pd_engine.settings import WorkerSettings

MAX_BYTES_IN_FLIGHT = 1 << 30
"""For the worker. Each source that has something to read gets an equal part, whatever the others
have in flight, so that a frozen source holds up nobody else."""
IDLE_SECONDS = 60
"""After this long without a read, a link's rate is forgotten and will be measured again."""
RATE_SAMPLE_BYTES = 256 << 20
"""The time of smaller reads is mostly latency, and says little about the link's rate."""
SLOW_GPU_BYTES_PER_SECOND = 1e9
"""For each rank. UCX emulates a read of GPU memory over TCP at about half of this, and RDMA and
CUDA IPC are more than ten times faster."""


def slow_rate(settings: WorkerSettings, offer: Offer) -> float:
    """The rate below which a link is reported as slow, even if no request waits long for it."""
    on_gpus = any(pod.gpus for pod in offer.pods)
    # Checksums are computed on the host, and take longer than a fast read.
    judged = on_gpus and not settings.verify_checksums
    return SLOW_GPU_BYTES_PER_SECOND * settings.shape.ranks if judged else 0


@dataclass(slots=True, eq=False)
class _Import:
    sequence: Sequence
    source: str
    announced: int | None = None
    """Where the last chunk ended."""
    has_last_chunk: bool = False
    queued_blocks: int = 0
    posted: set[int] = field(default_factory=set)
    """The numbers of its reads in flight."""
    waiting_since: float | None = None
    """Since when it has had blocks queued or in flight, without a break."""
    quarantined_at: float | None = None


@dataclass(slots=True)
class _QueuedChunk:
    """The part of a chunk that no read has taken yet."""

    owner: _Import
    source_blocks: list[int]
    blocks: list[int]
    digests: list[list[bytes]]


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
        slow_bytes_per_second: float,
    ) -> None:
        self._outbox = outbox
        self._block_manager = block_manager
        self._sequences = sequences
        self._fingerprint = fingerprint
        self._block_bytes = block_bytes
        self._slow_bytes_per_second = slow_bytes_per_second
        self._transfer_seconds = transfer_seconds
        self._open: dict[Sequence, _Import] = {}
        self._by_read: dict[int, _Import] = {}
        self._slow_link: str | None = None
        self._failed_reads: set[int] = set()
        self._queues: dict[str, deque[_QueuedChunk]] = {}
        self._windows: dict[str, ReadWindow] = {}

    def sources_in_use(self) -> set[str]:
        return {entry.source for entry in self._open.values()}

    def awaiting_first_chunk(self) -> list[Sequence]:
        """The reservations whose prefill may still be waiting for blocks of its own."""
        unannounced = (entry.sequence for entry in self._open.values() if entry.announced is None)
        return [sequence for sequence in unannounced if sequence.state is SequenceState.READING]

    def oldest_quarantine(self) -> float | None:
        times = (entry.quarantined_at for entry in self._by_read.values())
        return min((time for time in times if time is not None), default=None)

    def take_slow_link(self) -> str | None:
        """Describes a link that has been found slow since the last call."""
        slow_link, self._slow_link = self._slow_link, None
        return slow_link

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
        if blocks:
            entry.queued_blocks += len(blocks)
            queue = self._queues.setdefault(entry.source, deque())
            queue.append(_QueuedChunk(entry, chunk.blocks, blocks, chunk.digests))

    def read_failed(self, number: int, failure: Failure) -> None:
        """A failure on one rank fails the request. The blocks stay held until every rank reports."""
        self._failed_reads.add(number)
        sequence = self._by_read[number].sequence
        if sequence.state is not SequenceState.ENDED:
            self._sequences.end(sequence, ReplyOutcome.FAILED, failure)

    def read_ended(self, number: int, now: float) -> None:
        """The read has ended on every rank."""
        entry = self._by_read.pop(number)
        entry.posted.remove(number)
        self._block_manager.device.release(number)
        self._windows[entry.source].ended(number, number not in self._failed_reads, now)
        self._failed_reads.discard(number)
        if entry.sequence.state is SequenceState.READING:
            self._note_slowness(entry, now)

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
            self._sequences.end(sequence, ReplyOutcome.DONE)

    def advance(self, now: float) -> None:
        for source in self._queues.keys() - self._windows.keys():
            self._windows[source] = ReadWindow(self._block_bytes, self._transfer_seconds, now)
        for entry in list(self._open.values()):
            if entry.sequence.state is SequenceState.READING:
                self._time_out(entry, now)
            ended = entry.sequence.state is SequenceState.ENDED
            if ended and entry.posted:
                self._quarantine(entry, now)
            elif ended or (entry.has_last_chunk and not entry.posted and not entry.queued_blocks):
                self._end_transfer(entry, complete=not ended)
        self._post_reads(now)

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

    def _post_reads(self, now: float) -> None:
        busy = []
        for source, queue in list(self._queues.items()):
            if queue or not self._windows[source].is_empty:
                busy.append(source)
            elif now - self._windows[source].progressed_at >= IDLE_SECONDS:
                del self._queues[source], self._windows[source]
        for source in busy:
            queue, window = self._queues[source], self._windows[source]
            allowance = MAX_BYTES_IN_FLIGHT // len(busy)
            while queue:
                chunk = queue[0]
                if not chunk.blocks or chunk.owner.sequence.state is SequenceState.ENDED:
                    queue.popleft()
                elif count := window.next_read_blocks(len(chunk.blocks), allowance, now):
                    window.posted(self._post(chunk, count), count, now)
                else:
                    break

    def _post(self, chunk: _QueuedChunk, count: int) -> int:
        """Has the ranks read the chunk's next `count` blocks, and returns the read's number."""
        entry, number = chunk.owner, self._outbox.number()
        head, rest = slice(count), slice(count, None)
        read = Read(
            number, entry.source, chunk.source_blocks[head], chunk.blocks[head], chunk.digests[head]
        )
        chunk.source_blocks, chunk.blocks = chunk.source_blocks[rest], chunk.blocks[rest]
        chunk.digests = chunk.digests[rest]
        self._block_manager.device.share(number, read.blocks)
        entry.queued_blocks -= count
        entry.posted.add(number)
        self._by_read[number] = entry
        self._outbox.commands.append(read)
        return number

    def _time_out(self, entry: _Import, now: float) -> None:
        if not entry.posted and not entry.queued_blocks:
            entry.waiting_since = None
            return
        if entry.waiting_since is None:
            entry.waiting_since = now
        window, seconds = self._windows[entry.source], self._transfer_seconds
        source_is_silent = now - max(entry.waiting_since, window.progressed_at) >= seconds
        if source_is_silent or any(window.is_overdue(number, now) for number in entry.posted):
            message = f"the KV transfer made no progress for {seconds:g} s"
            self._sequences.fail(entry.sequence, Code.KV_TRANSFER_TIMEOUT, message)

    def _note_slowness(self, entry: _Import, now: float) -> None:
        assert entry.waiting_since is not None
        window, waited = self._windows[entry.source], now - entry.waiting_since
        rate = window.bytes_per_second
        measured = f"KV from worker {entry.source} arrives at {rate / 1e6:,.1f} MB/s"
        if waited >= self._transfer_seconds:
            self._slow_link = f"{measured}, and a request has waited {waited:.0f} s for it"
        elif rate < self._slow_bytes_per_second and window.recent_bytes >= RATE_SAMPLE_BYTES:
            self._slow_link = f"{measured}, as it does when GPU memory is read through TCP"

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
