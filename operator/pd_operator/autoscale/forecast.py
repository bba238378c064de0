"""What both pools need for the present load, and how best to divide a budget that is too small."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field

from pd_admin.fleet import FleetView, WorkerView
from pd_admin.load import WINDOW_SECONDS
from pd_operator.api.names import ROLES, Role
from pd_operator.api.spec import MAX_REPLICAS, Autoscaling, PDClusterSpec
from pd_operator.autoscale import capacity, demand
from pd_operator.autoscale.capacity import Prediction, PrefillPrediction

Sizes = dict[Role, int]

WAIT_FOR_DECODE = 0.5
"""The share of the time to its first token that a request may spend waiting for a place to decode."""
BETTER_ATTAINMENT = 0.02
BETTER_THROUGHPUT = 1.1
"""A worker is given to the other pool only for a gain of one of these two sizes."""
CATCH_UP_SECONDS, MAX_CATCH_UP = 30, 0.5
"""A pool gets the workers that would clear its queue in this time, up to this share of its load."""
BACKLOG_SECONDS = 60


@dataclass(frozen=True)
class Forecast:
    pools: Mapping[Role, Prediction | None]
    """A pool has None while there are no figures for it."""
    allowed: float
    """The share of requests that may miss a target."""
    adaptive: bool
    catching_up: Mapping[Role, float] = field(default_factory=dict)
    """The workers that a pool needs for its queue, on top of those for its load."""
    has_backlog: bool = False
    """Whether more requests wait than have arrived lately, so that the load understates the work."""

    @classmethod
    def of(
        cls, spec: PDClusterSpec, targets: Autoscaling, fleet: FleetView, startup: float
    ) -> "Forecast":
        load = fleet.load
        allowed, adaptive = 1 - targets.attainment, spec.routing.disaggregation == "Adaptive"
        asked = demand.measure(load, targets.scale_down_seconds, startup) if load else None
        if load is None or asked is None:
            lately = load.traffic.requests[-WINDOW_SECONDS:] if load else []
            idle = load is not None and load.idle_seconds > 0 and not any(lately)
            return cls(dict.fromkeys(ROLES, Prediction() if idle else None), allowed, adaptive)
        # With `Adaptive` there may be no prefill worker, and then decode's steps time the prompts.
        on_decode = adaptive and not any(step.prompts for step in load.prefill.steps)
        prefill = capacity.predict_prefill(
            asked,
            load.decode if on_decode else load.prefill,
            (spec.decode if on_decode else spec.prefill).pipeline_parallel,
            targets.time_to_first_token_seconds,
            allowed,
            adaptive,
        )
        decode = capacity.predict_decode(
            asked,
            load.decode,
            spec.decode.pipeline_parallel,
            targets.inter_token_seconds,
            patience=targets.time_to_first_token_seconds * WAIT_FOR_DECODE,
        )
        pools: dict[Role, Prediction | None] = {"prefill": prefill, "decode": decode}
        catching_up = {
            role: _catching_up(fleet, role, pool.busy_workers, asked.requests.mean, targets)
            for role, pool in pools.items()
            if pool and pool.busy_workers and asked.requests.mean
        }
        queued = sum(_queued(fleet, role) for role in ROLES)
        has_backlog = queued > sum(load.traffic.requests[-BACKLOG_SECONDS:])
        return cls(pools, allowed, adaptive, catching_up, has_backlog)

    def needed(self, role: Role, most_prefill: int, share: float = 0.5) -> int:
        """The fewest workers with which the pool causes at most `share` of the allowed misses."""
        pool = self.pools[role] or Prediction()
        lent = self.lent_by_decode(most_prefill) if role == "decode" else 0
        taken = lent + self.catching_up.get(role, 0)

        def is_enough(workers: int) -> bool:
            return workers >= taken and pool.misses(workers - taken) <= self.allowed * share

        return bisect_left(range(MAX_REPLICAS), True, lo=1, key=is_enough)

    def lent_by_decode(self, prefill_workers: int) -> float:
        """The workers' worth of prompts that decode computes, which it does only with `Adaptive`."""
        prefill = self.pools["prefill"]
        if not self.adaptive or not isinstance(prefill, PrefillPrediction):
            return 0
        return prefill.left_to_decode + max(prefill.busy_workers - prefill_workers, 0)

    def divide(self, options: list[Sizes], present: Sizes) -> Sizes:
        """The option with the best attainment, or `present` if that is one and is nearly as good."""
        best = max(options, key=self._merit)
        if present not in options:
            return best
        (attainment, served), (was_attained, was_served) = self._merit(best), self._merit(present)
        if attainment >= was_attained + BETTER_ATTAINMENT:
            return best
        return best if served >= was_served * BETTER_THROUGHPUT else present

    def _merit(self, sizes: Sizes) -> tuple[float, float]:
        """The attainment, and how many times the load the weaker pool could carry.

        Under overload every split attains nothing, and the second figure decides.
        """
        lent = self.lent_by_decode(sizes["prefill"])
        workers = {"prefill": sizes["prefill"] + lent, "decode": max(sizes["decode"] - lent, 0)}
        attainment, served = 1.0, float(MAX_REPLICAS)
        for role, pool in self.pools.items():
            if pool and pool.busy_workers:
                attainment *= 1 - pool.misses(workers[role])
                served = min(served, workers[role] / pool.busy_workers)
        return round(attainment, 2), served


def _catching_up(
    fleet: FleetView, role: Role, busy_workers: float, rate: float, targets: Autoscaling
) -> float:
    """A pool that just carries its load never clears a queue, and meanwhile every request is late.

    While too few workers are ready, the queue says only that, and more workers would overshoot.
    """
    if len(_ready(fleet, role)) < busy_workers:
        return 0
    late_seconds = max(_queued(fleet, role) / rate - targets.time_to_first_token_seconds, 0)
    return busy_workers * min(late_seconds / CATCH_UP_SECONDS, MAX_CATCH_UP)


def _queued(fleet: FleetView, role: Role) -> int:
    at_coordinators: int = getattr(fleet.waiting, role)
    return at_coordinators + sum(worker.waiting for worker in _ready(fleet, role))


def _ready(fleet: FleetView, role: Role) -> list[WorkerView]:
    return [worker for worker in fleet.workers if worker.role == role and worker.state == "Ready"]
