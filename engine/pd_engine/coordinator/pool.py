"""The ready workers of one role and fingerprint, and the choice among them by cache and load.

However large the pool is, a choice compares a fixed number of workers: a few that hold the prompt's
longest cached prefix, and the next few in rotation. What the pool knows of the workers' caches may
be out of date, which can cost time but cannot change an answer.
"""

from bisect import bisect_left
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from pd_engine.coordinator.worker import Worker
from pd_engine.protocol.messages import CacheUpdate

CANDIDATES_WITH_PREFIX = 4
CANDIDATES_IN_ROTATION = 8
SEQUENCE_TOKENS = 64
"""Each sequence on a worker costs as much as this many prompt tokens in its backlog."""
CACHE_WEIGHT = 4
"""A cached token offsets this many of backlog, since a hit saves work and a backlog only delays it."""
FAIR_SHARE = 1.3
"""A worker with this many times the mean of recent routes gets no credit for its cache."""
RECENT_ROUTES = 64
"""The counts of recent routes are halved whenever their mean passes this."""


class Candidate(NamedTuple):
    worker: Worker
    cached_blocks: int


def _cached_blocks(prefixes: list[int], known: Callable[[int], bool]) -> int:
    """How many leading blocks are known. Bisection works because a prefix is evicted from its end."""
    return bisect_left(prefixes, True, key=lambda prefix: not known(prefix))


class Pool:
    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.capacity = 0
        """The longest sequence, in tokens, that any of its workers could hold."""
        self._holders: dict[int, dict[Worker, None]] = {}
        self._turn = 0
        self._recent_routes = 0.0

    def add(self, worker: Worker) -> None:
        worker.recent_routes = self._recent_routes / len(self.workers) if self.workers else 0
        self._recent_routes += worker.recent_routes
        self.workers.append(worker)
        self.capacity = max(self.capacity, worker.capacity)
        for prefix in worker.prefixes:
            self._holders.setdefault(prefix, {})[worker] = None

    def remove(self, worker: Worker) -> None:
        self.update_prefixes(worker, CacheUpdate([], list(worker.prefixes)))
        self.workers.remove(worker)
        self._recent_routes -= worker.recent_routes
        self.capacity = max((other.capacity for other in self.workers), default=0)

    def update_prefixes(self, worker: Worker, update: CacheUpdate) -> None:
        for prefix in worker.prefixes.intersection(update.lost):
            worker.prefixes.remove(prefix)
            del self._holders[prefix][worker]
            if not self._holders[prefix]:
                del self._holders[prefix]
        most = worker.serves.source.blocks + worker.status.host_blocks.total
        for prefix in update.gained[: max(0, most - len(worker.prefixes))]:
            worker.prefixes.add(prefix)
            self._holders.setdefault(prefix, {})[worker] = None

    def choose(self, prefixes: list[int], suits: Callable[[Worker], bool]) -> Candidate | None:
        known = _cached_blocks(prefixes, self._holders.__contains__)
        holders = self._holders[prefixes[known - 1]] if known else {}
        count = len(self.workers)
        others = [
            self.workers[(self._turn + i) % count]
            for i in range(min(count, CANDIDATES_IN_ROTATION))
        ]
        self._turn += len(others)
        best = self._best([*islice(holders, CANDIDATES_WITH_PREFIX), *others], prefixes, suits)
        if best is None and count > CANDIDATES_IN_ROTATION:
            # The pool is nearly full, so look at every worker before making the request wait.
            return self._best(self.workers, prefixes, suits)
        return best

    def count_route(self, worker: Worker) -> None:
        worker.recent_routes += 1
        self._recent_routes += 1
        if self._recent_routes > RECENT_ROUTES * len(self.workers):
            self._recent_routes /= 2
            for other in self.workers:
                other.recent_routes /= 2

    def _best(
        self, workers: list[Worker], prefixes: list[int], suits: Callable[[Worker], bool]
    ) -> Candidate | None:
        suitable = filter(suits, workers)
        candidates = (
            Candidate(w, _cached_blocks(prefixes, w.prefixes.__contains__)) for w in suitable
        )
        return min(candidates, key=self._cost, default=None)

    def _cost(self, candidate: Candidate) -> tuple[int, float]:
        worker = candidate.worker
        cost = worker.backlog + SEQUENCE_TOKENS * worker.occupancy
        # While the counts are small, the extra 4 lets a conversation stay with its cached prefix.
        if worker.recent_routes <= FAIR_SHARE * self._recent_routes / len(self.workers) + 4:
            cost -= CACHE_WEIGHT * candidate.cached_blocks * worker.serves.block_size
        return cost, worker.recent_routes
