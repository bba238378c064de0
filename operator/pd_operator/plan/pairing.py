"""Decides which workers can serve. A ready worker needs a peer that has the same fingerprint."""

from collections.abc import Iterable, Mapping

from pd_operator.api.names import Role, other_role
from pd_operator.api.status import Worker, WorkerState
from pd_operator.plan.pool import PoolPlan
from pd_operator.plan.views import CoordinatorViews


def fingerprints(workers: Iterable[Worker]) -> set[str | None]:
    return {worker.fingerprint for worker in workers if worker.ready}


class Pairing:
    def __init__(
        self, pools: Mapping[Role, PoolPlan], views: CoordinatorViews, adaptive: bool
    ) -> None:
        self._pools = pools
        self._views = views
        self.adaptive = adaptive

    def peer(self, pool: PoolPlan) -> PoolPlan:
        return self._pools[other_role(pool.role)]

    def needs_peer(self, pool: PoolPlan) -> bool:
        return self.peer(pool).desired > 0 and not (self.adaptive and pool.role == "decode")

    def available(self, pool: PoolPlan, workers: Iterable[Worker]) -> list[Worker]:
        """Returns those of `workers` that are ready and, if they need a peer, have one."""
        ready = [worker for worker in workers if worker.ready]
        if not self.needs_peer(pool):
            return ready
        peers = fingerprints(self.peer(pool).workers)
        return [worker for worker in ready if worker.fingerprint in peers]

    def can_serve(self, without: Worker | None = None) -> bool:
        def offered(role: Role) -> set[str | None]:
            return fingerprints(w for w in self._pools[role].workers if w is not without)

        return bool(offered("decode") if self.adaptive else offered("decode") & offered("prefill"))

    def is_last_pair(self, worker: Worker) -> bool:
        """Whether the fleet can serve now, but could not without this worker."""
        return worker.ready and not self.can_serve(without=worker) and self.can_serve()

    def would_unpair_too_many(
        self, pool: PoolPlan, worker: Worker, peer_min_available: int
    ) -> bool:
        """Whether removing the worker would leave the other pool with too few paired workers."""
        peer = self.peer(pool)
        others = fingerprints(other for other in pool.workers if other is not worker)
        if not worker.ready or worker.fingerprint in others or not self.needs_peer(peer):
            return False
        available = self.available(peer, peer.active)
        left = sum(other.fingerprint != worker.fingerprint for other in available)
        return left < min(len(available), peer_min_available)

    def in_removal_order(self, pool: PoolPlan, workers: list[Worker]) -> list[Worker]:
        """Sorts unready workers first, then unpaired ones, then the least busy, then the newest.

        Of the unready ones, those that are joining come last, since they have loaded the model.
        """
        available = {worker.incarnation for worker in self.available(pool, workers)}
        return sorted(
            workers,
            key=lambda w: (
                w.ready,
                w.state is WorkerState.JOINING,
                w.incarnation in available,
                self._views.load(w),
                -w.since,
            ),
        )
