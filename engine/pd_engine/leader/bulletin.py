"""What a leader tells every coordinator without being asked: its room, its totals, its prefixes."""

import math
from bisect import bisect_left

from pd_engine.leader.memory import Memory
from pd_engine.leader.roster import Roster
from pd_engine.leader.scheduler import Scheduler
from pd_engine.leader.sequence import Kind, Sequence, Stage
from pd_engine.protocol.hashing import short
from pd_engine.protocol.messages import (
    STEP_BUCKETS,
    CacheNews,
    Status,
    ToCoordinator,
    Totals,
    WorkerWarning,
)

TOTALS_SECONDS = 0.5
BUSY_WINDOW_SECONDS = 3


def _backlog(sequence: Sequence) -> int:
    if sequence.kind is Kind.IMPORT:
        return 0
    computed = sequence.tenancy.computed if sequence.tenancy else 0
    tokens = len(sequence.tokens) - computed
    return tokens if tokens > 1 and sequence.stage is not Stage.EXPORTED else 0


class Bulletin:
    def __init__(
        self, memory: Memory, roster: Roster, scheduler: Scheduler, prefix_caching: bool, now: float
    ) -> None:
        self._memory = memory
        self._roster = roster
        self._scheduler = scheduler
        self._prefix_caching = prefix_caching
        self._status = Status()
        self._totals = Totals()
        self._prefixes: set[int] = set()
        self._step_counts = [0] * (len(STEP_BUCKETS) + 1)
        self._step_seconds = 0.0
        self._busy_ratio = 0.0
        self._was_busy = False
        self._looked_at = self._totals_at = now

    def count_step(self, seconds: float) -> None:
        self._step_counts[bisect_left(STEP_BUCKETS, seconds)] += 1
        self._step_seconds += seconds

    def so_far(self) -> list[ToCoordinator]:
        """For a new session."""
        return [self._status, self._totals, CacheNews(list(self._prefixes), [])]

    def news(
        self, now: float, draining: bool, warnings: tuple[WorkerWarning, ...]
    ) -> list[ToCoordinator]:
        self._track_busy(now)
        news: list[ToCoordinator] = []
        if cache_news := self._cache_news():
            news.append(cache_news)
        if (status := self._current_status(draining, warnings)) != self._status:
            self._status = status
            news.append(status)
        due = not self._was_busy or now - self._totals_at >= TOTALS_SECONDS
        if due and (totals := self._current_totals()) != self._totals:
            self._totals, self._totals_at = totals, now
            news.append(totals)
        return news

    def _track_busy(self, now: float) -> None:
        kept = math.exp((self._looked_at - now) / BUSY_WINDOW_SECONDS)
        self._busy_ratio = self._busy_ratio * kept + self._was_busy * (1 - kept)
        self._looked_at, self._was_busy = now, bool(self._scheduler.steps_out)

    def _current_status(self, draining: bool, warnings: tuple[WorkerWarning, ...]) -> Status:
        memory, roster = self._memory, self._roster
        return Status(
            blocks=memory.device.census(),
            host_blocks=memory.host.census(),
            room=memory.device.available - sum(map(memory.demand, roster.waiting)),
            seats=roster.seats - len(roster.live),
            waiting=len(roster.waiting),
            backlog=sum(map(_backlog, roster.live.values())),
            draining=draining,
            warnings=warnings,
        )

    def _current_totals(self) -> Totals:
        return Totals(
            preemptions=self._roster.preemptions,
            prompt_tokens=self._scheduler.prompt_tokens,
            step_counts=list(self._step_counts),
            step_seconds=self._step_seconds,
            busy_ratio=round(self._busy_ratio, 2),
        )

    def _cache_news(self) -> CacheNews | None:
        device, host = self._memory.device, self._memory.host
        if not device.changed and not host.changed:
            return None
        changed = sorted(device.changed | host.changed) if self._prefix_caching else []
        device.changed.clear()
        host.changed.clear()
        news = CacheNews([], [])
        for block_hash in changed:
            prefix, kept = short(block_hash), device.has(block_hash) or host.has(block_hash)
            if kept and prefix not in self._prefixes:
                self._prefixes.add(prefix)
                news.gained.append(prefix)
            elif not kept and prefix in self._prefixes:
                self._prefixes.remove(prefix)
                news.lost.append(prefix)
        return news if news.gained or news.lost else None
