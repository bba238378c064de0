"""What a leader tells every coordinator unasked: its spare room, its totals and its cached prefixes."""

import math
from bisect import bisect_left
from typing import Protocol

from pd_engine.leader.block_manager import BlockManager
from pd_engine.leader.sequence import Sequence, SequenceKind, SequenceState
from pd_engine.leader.sequence_table import SequenceTable
from pd_engine.leader.step_times import StepTimes
from pd_engine.protocol.hashing import short
from pd_engine.protocol.messages import (
    STEP_BUCKETS,
    CacheUpdate,
    Status,
    ToCoordinator,
    Totals,
    WorkerWarning,
)

TOTALS_SECONDS = 0.5
BUSY_WINDOW_SECONDS = 3


class Work(Protocol):
    """What has the sequences computed."""

    prompt_tokens: int

    @property
    def is_busy(self) -> bool: ...

    @property
    def proposed(self) -> tuple[int, int]:
        """The tokens that speculation has had accepted, and rejected."""


def _backlog(sequence: Sequence) -> int:
    """The prompt tokens that this worker has yet to compute for the sequence."""
    if sequence.kind is SequenceKind.IMPORT:
        return 0
    tokens = len(sequence.tokens) - sequence.computed_tokens
    return tokens if tokens > 1 and sequence.state is not SequenceState.EXPORTED else 0


class StatusReporter:
    def __init__(
        self,
        block_manager: BlockManager,
        sequences: SequenceTable,
        work: Work,
        prefix_caching: bool,
        now: float,
    ) -> None:
        self.step_times = StepTimes()
        self._block_manager = block_manager
        self._sequences = sequences
        self._work = work
        self._prefix_caching = prefix_caching
        self._status = Status()
        self._totals = Totals()
        self._prefixes: set[int] = set()
        self._step_counts = [0] * (len(STEP_BUCKETS) + 1)
        self._step_seconds = 0.0
        self._busy_ratio = 0.0
        self._was_busy = False
        self._looked_at = self._totals_at = now

    def count_step(
        self, prompts: bool, tokens: int, attended: float, seconds: float, pace: float = 1
    ) -> None:
        """`pace` is the tokens that it gave each sequence. The autoscaler is told the time of one."""
        self.step_times.count(prompts, tokens, attended, seconds / pace)
        self._step_counts[bisect_left(STEP_BUCKETS, seconds)] += 1
        self._step_seconds += seconds

    def snapshot(self) -> list[ToCoordinator]:
        """Brings a new session up to date."""
        return [self._status, self._totals, CacheUpdate(list(self._prefixes), [])]

    def updates(
        self, now: float, draining: bool, warnings: tuple[WorkerWarning, ...]
    ) -> list[ToCoordinator]:
        """The messages whose contents have changed since the last call."""
        self._track_busy(now)
        updates: list[ToCoordinator] = []
        if cache_update := self._cache_update():
            updates.append(cache_update)
        if (status := self._current_status(draining, warnings)) != self._status:
            self._status = status
            updates.append(status)
        due = not self._was_busy or now - self._totals_at >= TOTALS_SECONDS
        if due and (totals := self._current_totals()) != self._totals:
            self._totals, self._totals_at = totals, now
            updates.append(totals)
        return updates

    def _track_busy(self, now: float) -> None:
        """Keeps an exponential moving average of whether a step is in flight."""
        kept = math.exp((self._looked_at - now) / BUSY_WINDOW_SECONDS)
        self._busy_ratio = self._busy_ratio * kept + self._was_busy * (1 - kept)
        self._looked_at, self._was_busy = now, self._work.is_busy

    def _current_status(self, draining: bool, warnings: tuple[WorkerWarning, ...]) -> Status:
        block_manager, sequences = self._block_manager, self._sequences
        awaited_blocks = sum(map(block_manager.blocks_needed, sequences.waiting))
        return Status(
            blocks=block_manager.device.counts(),
            host_blocks=block_manager.host.counts(),
            spare_blocks=block_manager.device.available - awaited_blocks,
            spare_sequences=sequences.max_sequences - len(sequences.live),
            waiting=len(sequences.waiting),
            backlog=sum(map(_backlog, sequences.live.values())),
            draining=draining,
            warnings=warnings,
        )

    def _current_totals(self) -> Totals:
        accepted, rejected = self._work.proposed
        return Totals(
            accepted_tokens=accepted,
            rejected_tokens=rejected,
            preemptions=self._sequences.preemptions,
            prompt_tokens=self._work.prompt_tokens,
            step_counts=list(self._step_counts),
            step_seconds=self._step_seconds,
            busy_ratio=round(self._busy_ratio, 2),
            steps=self.step_times.means(),
            prompt_rate=self.step_times.prompt_rate,
        )

    def _cache_update(self) -> CacheUpdate | None:
        device, host = self._block_manager.device, self._block_manager.host
        if not device.changed and not host.changed:
            return None
        changed = sorted(device.changed | host.changed) if self._prefix_caching else []
        device.changed.clear()
        host.changed.clear()
        update = CacheUpdate([], [])
        for block_hash in changed:
            prefix, kept = short(block_hash), device.has(block_hash) or host.has(block_hash)
            if kept and prefix not in self._prefixes:
                self._prefixes.add(prefix)
                update.gained.append(prefix)
            elif not kept and prefix in self._prefixes:
                self._prefixes.remove(prefix)
                update.lost.append(prefix)
        return update if update.gained or update.lost else None
