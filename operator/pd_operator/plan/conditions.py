"""Sums a cluster up in four conditions.

Invariants:
- `Ready` holds only when everything is as specified and the last old worker has gone.
- A condition changes only when the facts do, so a settled fleet's status is never rewritten.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import Condition, ConditionType, Problem, Worker, WorkerState
from pd_operator.plan import warnings
from pd_operator.plan.observed import Observed
from pd_operator.plan.pairing import Pairing, fingerprints
from pd_operator.plan.pool import PoolPlan
from pd_operator.plan.views import CoordinatorViews


class ConditionValue(NamedTuple):
    holds: bool
    reason: str
    message: str


def record(kind: ConditionType, value: ConditionValue, observed: Observed, now: float) -> Condition:
    before = observed.status.condition(kind)
    unchanged = before if observed.status.holds(kind) == value.holds else None
    return Condition(
        type=kind,
        status="True" if value.holds else "False",
        reason=value.reason,
        message=value.message,
        last_transition_time=unchanged.last_transition_time if unchanged else now,
        observed_generation=observed.generation,
    )


def evaluate(
    spec: PDClusterSpec,
    observed: Observed,
    pools: Sequence[PoolPlan],
    pairing: Pairing,
    views: CoordinatorViews,
    idle_seconds: float,
) -> dict[ConditionType, ConditionValue]:
    """Computes the four conditions.

    `idle_seconds` is the time since the current rollout or scaling began, or since an up-to-date
    worker last became ready, whichever is later.
    """
    problem = next(_problems(observed, pools), None)
    work = _work_left(observed, pools)
    if work and observed.coordinators.ready and not views.answered:
        work = Problem(
            reason=work.reason, message=f"{work.message}; no coordinator answers the operator"
        )
    rolling = any(pool.rolling for pool in pools) or (
        observed.coordinators.outdated and all(map(_is_at_size, pools))
    )

    if work is None:
        progressing = ConditionValue(False, "Complete", "Every worker is up to date")
    elif spec.rollout.paused and rolling:
        progressing = ConditionValue(False, "Paused", f"{work.message}, held by rollout.paused")
    else:
        message = f"{work.message}; {problem.message}" if problem else work.message
        overdue = idle_seconds >= spec.rollout.progress_deadline_seconds
        progressing = ConditionValue(
            not overdue, "ProgressDeadlineExceeded" if overdue else work.reason, message
        )

    obstacle = problem or work
    degradation = (
        problem
        or warnings.of_tenants(views.fleet)
        or warnings.summarize(w for pool in pools for w in pool.active)
    )
    return {
        "Available": _availability(spec, observed, pools, pairing, views, obstacle),
        "Ready": ConditionValue(False, obstacle.reason, obstacle.message)
        if obstacle
        else ConditionValue(True, "AsSpecified", "Everything is as specified"),
        "Progressing": progressing,
        "Degraded": ConditionValue(True, degradation.reason, degradation.message)
        if degradation
        else ConditionValue(False, "Healthy", "Nothing is failing"),
    }


def _availability(
    spec: PDClusterSpec,
    observed: Observed,
    pools: Sequence[PoolPlan],
    pairing: Pairing,
    views: CoordinatorViews,
    obstacle: Problem | None,
) -> ConditionValue:
    paired = pairing.can_serve() and (views.fleet.can_serve or not views.answered)
    if paired and observed.coordinators.ready:
        return ConditionValue(True, "Serving", "Requests can be served")
    needed = [pool for pool in pools if pool.role == "decode" or not pairing.adaptive]
    if empty := [pool.role for pool in needed if pool.desired == 0]:
        wakes = spec.may_sleep and all(spec.pool(role).replicas is None for role in empty)
        if wakes and observed.coordinators.ready:
            return ConditionValue(True, "Asleep", "The next request starts the workers")
        return ConditionValue(False, "ScaledToZero", f"The {empty[0]} pool has no workers")
    if spec.coordinator.replicas == 0:
        return ConditionValue(False, "ScaledToZero", "There are no coordinators")
    if obstacle:
        before = observed.status.condition("Available")
        waking = before and before.reason in ("Asleep", "Waking") and obstacle.reason == "Scaling"
        return ConditionValue(False, "Waking" if waking else obstacle.reason, obstacle.message)
    return ConditionValue(
        False, "NoServingPair", "No coordinator has a prefill and a decode worker"
    )


def _work_left(observed: Observed, pools: Sequence[PoolPlan]) -> Problem | None:
    def progress(pools: list[PoolPlan]) -> str:
        return ", ".join(
            f"{_finished(pool)} of {pool.desired} {pool.role} workers" for pool in pools
        )

    if rolling := [pool for pool in pools if pool.rolling]:
        return Problem(reason="RollingOut", message=f"{progress(rolling)} updated and ready")
    if uneven := [pool for pool in pools if not _is_at_size(pool)]:
        return Problem(reason="Scaling", message=f"{progress(uneven)} ready")
    if not observed.coordinators.settled:
        return Problem(reason="RollingOut", message="Waiting for the coordinators")
    return None


def _is_at_size(pool: PoolPlan) -> bool:
    return len(pool.remaining) == _finished(pool) == pool.desired


def _finished(pool: PoolPlan) -> int:
    return sum(map(pool.is_settled, pool.new))


def _problems(observed: Observed, pools: Sequence[PoolPlan]) -> Iterator[Problem]:
    for pool in pools:
        for worker in pool.new + pool.old:
            if problem := _worker_problem(worker):
                yield Problem(reason=problem.reason, message=f"{worker.name}: {problem.message}")
    for pool, peer in (pools, reversed(pools)):
        offered = fingerprints(peer.workers)
        if peer.new and all(worker.ready for worker in peer.new):
            for worker in pool.new:
                if worker.ready and worker.fingerprint not in offered:
                    yield _mismatch(worker, peer.new[0])
    # Workers of one pool must match too. If each had a peer, two models would answer under one
    # name.
    for pool in pools:
        for worker, other in pairwise(w for w in pool.new if w.ready and w.fingerprint):
            if worker.fingerprint != other.fingerprint:
                yield _mismatch(worker, other)
    if observed.coordinators.problem:
        yield observed.coordinators.problem


def _worker_problem(worker: Worker) -> Problem | None:
    if worker.state is WorkerState.LOST:
        return Problem(reason="WorkerLost", message="no coordinator hears from it")
    if worker.ready or worker.problem or worker.last_failure is None:
        return worker.problem
    failure = worker.last_failure
    code = "" if failure.exit_code is None else f"exit code {failure.exit_code}, "
    message = f"{failure.message} ({code}failure {worker.failures} in a row)"
    return Problem(reason=failure.reason, message=message)


def _mismatch(worker: Worker, peer: Worker) -> Problem:
    return Problem(
        reason="FingerprintMismatch",
        message=f"{worker.name} ({worker.fingerprint}) does not match {peer.name} "
        f"({peer.fingerprint}): their weights, tokenizer, dtype, block size or engine version differ; "
        "if the model's files have changed, delete the workers that loaded the unwanted ones",
    )
