"""What the autoscaler remembers of one pool. A restart of the operator loses only this."""

from collections import deque
from statistics import median

from pd_operator.api.status import PoolStatus, WorkerState

REMEMBERED_STARTS = 5


class RecentNeeds:
    """The largest size that a pool has needed lately, below which it does not shrink yet."""

    def __init__(self) -> None:
        self._peaks: deque[tuple[float, int]] = deque()
        """Pairs of a time and a size. Later ones are smaller."""

    def add(self, size: int, now: float) -> None:
        while self._peaks and self._peaks[-1][1] <= size:
            self._peaks.pop()
        self._peaks.append((now, size))

    def peak(self, since: float) -> int:
        while self._peaks and self._peaks[0][0] < since:
            self._peaks.popleft()
        return self._peaks[0][1] if self._peaks else 0


class StartupTimes:
    """How long the pool's workers take from being created to being ready."""

    def __init__(self, known: int | None) -> None:
        self._created: dict[str, float] = {}
        self._recent = deque([] if known is None else [float(known)], maxlen=REMEMBERED_STARTS)

    @property
    def seconds(self) -> int | None:
        return round(median(self._recent)) if self._recent else None

    def watch(self, pool: PoolStatus) -> None:
        starting = {}
        for worker in pool.workers:
            created = self._created.get(worker.incarnation)
            if worker.state is WorkerState.CREATING:
                starting[worker.incarnation] = worker.since
            elif created is not None and worker.ready:
                self._recent.append(worker.since - created)
            elif created is not None:
                starting[worker.incarnation] = created
        self._created = starting


class ScaleWatch:
    """Tells a size that somebody else gave the PDPool from one that the autoscaler asked for."""

    def __init__(self) -> None:
        self.changed_at: float | None = None
        """When somebody else last scaled it."""
        self._ours: set[int] = set()

    def see(self, replicas: int | None, now: float) -> None:
        if replicas is None:
            return
        if self._ours and replicas not in self._ours:
            self.changed_at = now
        self._ours.add(replicas)

    def planned(self, size: int, replicas: int | None) -> None:
        """Until the PDPool is seen to have `size`, it may still show any earlier one."""
        self._ours = {size} if replicas == size else self._ours | {size}
