"""What the autoscaler remembers. A restart of the operator loses only this."""

from collections import deque
from collections.abc import Sequence
from statistics import median

from pd_admin.fleet import FleetView
from pd_admin.load import WINDOW_SECONDS, LoadView, Traffic
from pd_operator.api.status import PoolStatus, WorkerState

REMEMBERED_STARTS = 5
REMEMBERED_SECONDS = 900


class TrafficHistory:
    """Joins the coordinators' overlapping windows into a longer one."""

    def __init__(self) -> None:
        self._series: dict[str, list[int]] = {name: [] for name in Traffic.model_fields}
        self._seen_at = 0
        self._answers: Sequence[FleetView | None] = ()

    def extend(self, answers: Sequence[FleetView | None], load: LoadView, now: float) -> LoadView:
        """Returns the answers' combined `load` with all the traffic that is remembered.

        An event may bring a new plan before there are new answers, and the old ones add nothing.
        """
        if list(map(id, answers)) != list(map(id, self._answers)):
            elapsed = int(now) - self._seen_at
            self._seen_at, self._answers = int(now), list(answers)
            for name, window in load.traffic:
                series = self._series[name]
                overlap = len(series) if elapsed > WINDOW_SECONDS else len(window) - elapsed
                start, known = max(len(series) - overlap, 0), max(overlap, 0)
                # A coordinator that has gone takes its counts along, but the load was real.
                if elapsed <= WINDOW_SECONDS and sum(window[:known]) < sum(series[start:]):
                    series += window[known:]
                else:
                    series[start:] = window
                del series[:-REMEMBERED_SECONDS]
        return load.model_copy(update={"traffic": Traffic(**self._series)})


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
