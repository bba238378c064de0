"""Decides which workers of old revisions may be retired now. `scaling` then creates new ones.

Invariants:
- A serving worker is retired only if both pools keep their minimum of available workers, and only
  while a coordinator answers and can confirm that.
- The last serving pair is kept, unless the spec allows a whole pool to be unavailable.
- A worker of an abandoned revision that never became ready does not count against the budget.
- When the fingerprint changes, both pools retire their old workers in proportion. The last old
  prefill worker outlasts the old decode workers, because their admitted requests still need it.
"""

from collections.abc import Mapping

from pd_operator.api.names import Role
from pd_operator.api.status import Worker, WorkerState
from pd_operator.plan.budget import RolloutBudget
from pd_operator.plan.capacity import unschedulable
from pd_operator.plan.pairing import Pairing, fingerprints
from pd_operator.plan.pool import PoolPlan
from pd_operator.plan.views import CoordinatorViews


def retire_abandoned(pool: PoolPlan, paused: bool) -> None:
    """Retires the workers of abandoned revisions that never served.

    While the rollout is paused, those that are starting normally are kept.
    """
    for worker in pool.old:
        held = paused and worker.problem is None and worker.state is not WorkerState.FAILED
        if not worker.served and not held and pool.blueprint(worker.revision) is None:
            pool.retire(worker, f"revision {worker.revision} was abandoned")


def must_revert_to_stable(
    pool: PoolPlan, pairing: Pairing, budgets: Mapping[Role, RolloutBudget]
) -> bool:
    """Whether this pool must create workers of the stable revision before it can roll on.

    Suppose that a rollout from model A to model B is interrupted by a change to model C. The other
    pool may then have used its whole surge on B, and need both its A and its B workers to stay
    available. It cannot start a C worker, so a C worker in this pool would never get a peer.
    Another A worker in this pool lets the B workers go, which frees the other pool's surge for C.
    """
    peer = pairing.peer(pool)
    if peer.new or len(peer.old) < peer.desired + budgets[peer.role].surge:
        return False
    unpaired = pairing.needs_peer(pool) and not pairing.available(pool, pool.new)
    paired = fingerprints(pool.old) & fingerprints(peer.old)
    stable = fingerprints(worker for worker in pool.old if pool.blueprint(worker.revision))
    return unpaired and len(paired) > 1 and bool(stable & paired)


def retire_old(
    pool: PoolPlan, pairing: Pairing, budgets: Mapping[Role, RolloutBudget], views: CoordinatorViews
) -> None:
    budget = budgets[pool.role]
    updated = len(pairing.available(pool, pool.new))
    reverting = must_revert_to_stable(pool, pairing, budgets)
    wanted = pool.desired + budget.surge if reverting else budget.min_available
    why = f"rolling out revision {pool.target.revision}"
    candidates = pairing.in_removal_order(pool, pool.old)
    # Abandoned revisions are retired before the stable one, because only workers of the stable
    # revision can still be recreated.
    candidates.sort(key=lambda w: (w.ready, w.ready and pool.blueprint(w.revision) is not None))
    for worker in candidates:
        if pool.desired == 0 or (updated and _cannot_serve(worker, pool, pairing)):
            pool.retire(worker, why)
        elif not worker.ready:
            # This old worker is starting or lost. Until the new revision has shown that it works,
            # the old one is the likelier to serve, so the worker is kept while it is needed.
            if len(pool.old) + updated > wanted:
                pool.retire(worker, why)
        elif views.answered and _can_be_spared(worker, pool, pairing, budgets, updated):
            pool.retire(worker, why)


def _cannot_serve(worker: Worker, pool: PoolPlan, pairing: Pairing) -> bool:
    """Whether an old worker is of no more use, because it is not ready or has no peer left.

    A lost worker may still come back, so neither it nor its peers count as such.
    """
    if not worker.ready:
        return worker.state is not WorkerState.LOST
    return pairing.needs_peer(pool) and not _same_fingerprint(worker, pairing.peer(pool))


def _same_fingerprint(worker: Worker, pool: PoolPlan) -> list[Worker]:
    """Returns the pool's workers that have this worker's fingerprint and may still have requests."""
    return [
        other
        for other in pool.remaining
        if other.fingerprint == worker.fingerprint
        and other.state in (WorkerState.READY, WorkerState.LOST, WorkerState.DRAINING)
    ]


def _can_be_spared(
    worker: Worker,
    pool: PoolPlan,
    pairing: Pairing,
    budgets: Mapping[Role, RolloutBudget],
    updated: int,
) -> bool:
    """Whether a ready old worker can be retired without breaking this module's invariants."""
    budget, peer = budgets[pool.role], pairing.peer(pool)
    if budget.allows_outage:
        return True
    serving = pairing.available(pool, pool.old)
    counted = serving if worker in serving else [other for other in pool.old if other.ready]
    if len(counted) + updated <= budget.min_available or pairing.is_last_pair(worker):
        return False

    ours = sum(other.ready for other in _same_fingerprint(worker, pool))
    theirs = sum(other.ready for other in _same_fingerprint(worker, peer))
    if ours == 1 and pool.role == "prefill" and _same_fingerprint(worker, peer):
        return False
    if ours == 1:
        return not pairing.would_unpair_too_many(pool, worker, budgets[peer.role].min_available)

    superseded = worker.fingerprint not in fingerprints(pool.new) | fingerprints(peer.new)
    # When the fingerprint changes, this pool does not get ahead of the other in retiring old
    # workers. The exception is when the other pool waits for a node, since it may need this
    # worker's GPU.
    if updated and superseded and not any(map(unschedulable, peer.new)):
        return (ours - 1) * peer.desired >= (theirs - 1) * pool.desired
    return True
