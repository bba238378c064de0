"""The ready workers of one role and fingerprint, and which of them suits a prompt best.

A choice looks at a fixed number of workers, however large the pool: a few that have the prompt's
longest cached prefix, and the next few in rotation. What it knows of their caches is only a hint.
"""

from bisect import bisect_left
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from pd_engine.coordinator.worker import Worker
from pd_engine.protocol.messages import CacheUpdate

HOLDERS_SEEN = 4
OTHERS_SEEN = 8
SEQUENCE_TOKENS = 64
"""A sequence that a worker holds weighs as much as this many prompt tokens that it owes."""
CACHE_WEIGHT = 4
"""A cached token saves its work for good; a token of backlog only delays this request."""
FAIR_SHARE = 1.3
"""A worker that has lately had more than this times the mean gets no credit for its cache."""
RECENT_ROUTES = 64
"""For each worker: how many routes "lately" spans."""


class Candidate(NamedTuple):
    worker: Worker
    cached_blocks: int


def _leading(prefixes: list[int], known: Callable[[int], bool]) -> int:
    """Caches lose a prompt from its end, so a bisection finds how much of it is left."""
    return bisect_left(prefixes, True, key=lambda prefix: not known(prefix))


class Pool:
    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.capacity = 0
        """That of its largest worker."""
        self._holders: dict[int, dict[Worker, None]] = {}
        self._turn = 0
        self._recent = 0.0

    def add(self, worker: Worker) -> None:
        worker.recent = self._recent / len(self.workers) if self.workers else 0
        self._recent += worker.recent
        self.workers.append(worker)
        self.capacity = max(self.capacity, worker.capacity)
        for prefix in worker.prefixes:
            self._holders.setdefault(prefix, {})[worker] = None

    def remove(self, worker: Worker) -> None:
        self.learn(worker, CacheUpdate([], list(worker.prefixes)))
        self.workers.remove(worker)
        self._recent -= worker.recent
        self.capacity = max((other.capacity for other in self.workers), default=0)

    def learn(self, worker: Worker, update: CacheUpdate) -> None:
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
        known = _leading(prefixes, self._holders.__contains__)
        holders = self._holders[prefixes[known - 1]] if known else {}
        count = len(self.workers)
        others = [self.workers[(self._turn + i) % count] for i in range(min(count, OTHERS_SEEN))]
        self._turn += len(others)
        best = self._best([*islice(holders, HOLDERS_SEEN), *others], prefixes, suits)
        if best is None and count > OTHERS_SEEN:  # a full pool is worth a search for its last room
            return self._best(self.workers, prefixes, suits)
        return best

    def count_route(self, worker: Worker) -> None:
        worker.recent += 1
        self._recent += 1
        if self._recent > RECENT_ROUTES * len(self.workers):
            self._recent /= 2
            for other in self.workers:
                other.recent /= 2

    def _best(
        self, workers: list[Worker], prefixes: list[int], suits: Callable[[Worker], bool]
    ) -> Candidate | None:
        suitable = filter(suits, workers)
        candidates = (Candidate(w, _leading(prefixes, w.prefixes.__contains__)) for w in suitable)
        return min(candidates, key=self._cost, default=None)

    def _cost(self, candidate: Candidate) -> tuple[int, float]:
        worker = candidate.worker
        cost = worker.backlog + SEQUENCE_TOKENS * worker.occupancy
        # The slack lets a young pool, whose counts are all small, keep a conversation together.
        if worker.recent <= FAIR_SHARE * self._recent / len(self.workers) + 4:
            cost -= CACHE_WEIGHT * candidate.cached_blocks * worker.serves.block_size
        return cost, worker.recent
