"""Decides which workers of an old revision may go now. `size` then fills the room that this makes.

Invariants:
- A worker that serves goes only if its pool, and the other, keep their budget's floor available,
  and a coordinator is there to confirm it.
- The last serving pair stays, unless the spec lets a whole pool be unavailable.
- A worker that never got ready uses up no budget once its revision is abandoned.
- When the fingerprint changes, the pools give up their old workers in proportion, and the last old
  prefill worker outlasts the old decode workers, whose admitted requests still need it.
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
    """A pause keeps those that are on their way to being ready."""
    for worker in pool.old:
        held = paused and worker.problem is None and worker.state is not WorkerState.FAILED
        if not worker.served and not held and pool.blueprint(worker.revision) is None:
            pool.retire(worker, f"revision {worker.revision} was abandoned")


def must_revert_to_stable(
    pool: PoolPlan, pairing: Pairing, budgets: Mapping[Role, RolloutBudget]
) -> bool:
    """A second change of model can find the peer's surge spent on the first, and both old ones needed.

    A new worker here would never get a peer. One of the stable revision frees the abandoned one.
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
    # An abandoned revision goes before the stable one, of which more workers can still be made.
    candidates.sort(key=lambda w: (w.ready, w.ready and pool.blueprint(w.revision) is not None))
    for worker in candidates:
        if pool.desired == 0 or (updated and _cannot_serve(worker, pool, pairing)):
            pool.retire(worker, why)
        elif not worker.ready:
            # It is being healed, and until the new revision works, that is the better hope.
            if len(pool.old) + updated > wanted:
                pool.retire(worker, why)
        elif views.answered and _can_be_spared(worker, pool, pairing, budgets, updated):
            pool.retire(worker, why)


def _cannot_serve(worker: Worker, pool: PoolPlan, pairing: Pairing) -> bool:
    """Lost workers, and their peers, may yet come back."""
    if not worker.ready:
        return worker.state is not WorkerState.LOST
    return pairing.needs_peer(pool) and not _same_fingerprint(worker, pairing.peer(pool))


def _same_fingerprint(worker: Worker, pool: PoolPlan) -> list[Worker]:
    """The workers of a pool that have this one's fingerprint, and may still be at work."""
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
    # A pool that waits for a device may need the very one that this worker holds.
    if updated and superseded and not any(map(unschedulable, peer.new)):
        return (ours - 1) * peer.desired >= (theirs - 1) * pool.desired
    return True
