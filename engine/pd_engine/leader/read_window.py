"""Paces the KV reads from one prefill worker, and tells a slow link from a dead one.

A rank reports a read only when all of it has arrived, so ended reads are the leader's only sign of
progress. Reads are therefore sized to the link's measured rate, so that several end within each
`transferSeconds`, and a read's deadline starts again whenever a read ahead of it ends.
"""

from collections import deque
from dataclasses import dataclass

FIRST_READ_BYTES = 1 << 20
"""The size of reads until one has ended and the link's rate is known."""
MIN_READ_BYTES, MAX_READ_BYTES = 256 << 10, 64 << 20
MAX_READS_IN_FLIGHT = 16
READS_PER_DEADLINE = 8
"""So the link can become this many times slower at once before a read misses its deadline."""


@dataclass(slots=True)
class _ReadInFlight:
    size: int
    timed_from: float
    """When it was posted, or when a read that was posted before it last ended."""


class ReadWindow:
    def __init__(self, block_bytes: int, transfer_seconds: float, now: float) -> None:
        self.progressed_at = now
        """When a read from this source last ended."""
        self._block_bytes = block_bytes
        self._transfer_seconds = transfer_seconds
        self._in_flight: dict[int, _ReadInFlight] = {}
        self._recent: deque[tuple[int, float]] = deque(maxlen=MAX_READS_IN_FLIGHT)
        """The bytes and the seconds of the last reads. Their times do not overlap."""
        self._target_bytes = float(FIRST_READ_BYTES)
        """What the link is expected to move in a `READS_PER_DEADLINE`th of a deadline."""

    @property
    def is_empty(self) -> bool:
        return not self._in_flight

    @property
    def recent_bytes(self) -> int:
        return sum(size for size, _ in self._recent)

    @property
    def bytes_per_second(self) -> float:
        return _rate(self.recent_bytes, sum(seconds for _, seconds in self._recent))

    def next_read_blocks(self, wanted: int, allowance: int, now: float) -> int:
        """How many of `wanted` blocks to read now, with at most `allowance` bytes in flight.

        The answer is 0 while the window is full. An empty window always takes a read. Overdue reads
        take no room, because they may never end.
        """
        read_bytes = min(self._target_bytes, MAX_READ_BYTES)
        blocks = min(wanted, max(1, int(read_bytes) // self._block_bytes))
        sizes = [read.size for read in self._in_flight.values() if not self._is_overdue(read, now)]
        room = min(allowance, 2 * max(self._target_bytes, self._block_bytes)) - sum(sizes)
        fits = len(sizes) < MAX_READS_IN_FLIGHT and blocks * self._block_bytes <= room
        return blocks if fits or not sizes else 0

    def posted(self, number: int, blocks: int, now: float) -> None:
        self._in_flight[number] = _ReadInFlight(blocks * self._block_bytes, now)

    def ended(self, number: int, succeeded: bool, now: float) -> None:
        read = self._in_flight.pop(number)
        if succeeded:
            self._measure(read.size, now - max(read.timed_from, self.progressed_at))
        self.progressed_at = now
        for later, other in self._in_flight.items():
            if later > number:
                other.timed_from = now

    def is_overdue(self, number: int, now: float) -> bool:
        return self._is_overdue(self._in_flight[number], now)

    def _is_overdue(self, read: _ReadInFlight, now: float) -> bool:
        return now - read.timed_from >= self._transfer_seconds

    def _measure(self, size: int, seconds: float) -> None:
        self._recent.append((size, seconds))
        # The last read shows at once that a link has slowed. The average is needed as well, because
        # reads that shared the link end together, and all but the first then seem to take no time.
        rate = min(_rate(size, seconds), self.bytes_per_second)
        self._target_bytes = max(MIN_READ_BYTES, rate * self._transfer_seconds / READS_PER_DEADLINE)


def _rate(size: int, seconds: float) -> float:
    return size / max(seconds, 1e-6)
