"""What a rollout makes of workers that find no node. The pools may well want the same devices.

Invariants:
- Only a pool with no stated budget turns to replacing in place.
- A pool's surge gives way to the other pool once that has lost a worker's room, and cannot roll
  without it. Otherwise each could wait for the other for good.
"""

from collections.abc import Mapping

from pd_operator.api.names import Role
from pd_operator.api.spec import PoolRollout
from pd_operator.api.status import Worker, WorkerState
from pd_operator.plan.actions import Event
from pd_operator.plan.budget import RolloutBudget
from pd_operator.plan.pairing import Pairing
from pd_operator.plan.pool import PoolPlan

UNSCHEDULABLE_SECONDS = 60


def unschedulable(worker: Worker) -> bool:
    problem = worker.last_failure if worker.state is WorkerState.FAILED else worker.problem
    return problem is not None and problem.reason == "Unschedulable"


def _is_placed(worker: Worker) -> bool:
    return worker.scheduled_pods >= worker.pods


def is_stuck_unscheduled(worker: Worker, now: float) -> bool:
    """Its lack of a node is more than the wait for a neighbour to exit."""
    gave_up = worker.last_failure is not None and worker.last_failure.reason == "Unschedulable"
    overdue = unschedulable(worker) and now - worker.since >= UNSCHEDULABLE_SECONDS
    return not _is_placed(worker) and (gave_up or overdue)


def choose_in_place(pool: PoolPlan, rollout: PoolRollout) -> None:
    """Turns a rollout with no stated budget to replacing in place, once its surge has found no room."""
    stated = rollout.max_surge is not None or rollout.max_unavailable is not None
    # With no new worker waiting for it, room that turned up would go unnoticed.
    if stated or not pool.rolling or not pool.new:
        pool.in_place = False
    elif not pool.in_place and not pool.leaving and len(pool.active) > pool.desired:
        pool.in_place = any(is_stuck_unscheduled(worker, pool.now) for worker in pool.new)
        if pool.in_place:
            message = f"No room for an extra {pool.role} worker: replacing them in place"
            pool.events.append(Event("Normal", "RollingInPlace", message))


def must_yield_nodes(
    pool: PoolPlan, pairing: Pairing, budgets: Mapping[Role, RolloutBudget]
) -> bool:
    """The other pool is short of nodes and can spare no worker, and this one may wait for it."""
    peer = pairing.peer(pool)
    placed = sum(map(_is_placed, peer.remaining))
    stuck = placed <= budgets[peer.role].min_available and placed < peer.desired
    awaited = bool(peer.old) or (not placed and pairing.needs_peer(pool))
    return (
        stuck and awaited and any(is_stuck_unscheduled(worker, peer.now) for worker in peer.active)
    )
