"""Keeps a rollout moving when new workers find no node. Both pools may need the same GPUs.

Invariants:
- A pool replaces workers in place only if its spec sets neither `maxSurge` nor `maxUnavailable`,
  and only if the scheduler's message shows that an old worker's node could take a new one.
- A pool gives up its extra workers if the other pool is short of nodes and cannot roll without
  them. Otherwise each pool could wait for the other for ever.
"""

from collections.abc import Mapping

from pd_operator.api.names import Role
from pd_operator.api.spec import PoolRollout
from pd_operator.api.status import Worker, WorkerState
from pd_operator.plan import room
from pd_operator.plan.actions import Event
from pd_operator.plan.budget import RolloutBudget
from pd_operator.plan.pairing import Pairing
from pd_operator.plan.pool import PoolPlan

UNSCHEDULABLE_SECONDS = 60


def unschedulable(worker: Worker) -> bool:
    problem = worker.last_failure if worker.state is WorkerState.FAILED else worker.problem
    return problem is not None and problem.reason in ("Unschedulable", "SchedulingGated")


def _is_placed(worker: Worker) -> bool:
    return worker.scheduled_pods >= worker.pods


def is_stuck_unscheduled(worker: Worker, now: float) -> bool:
    """Whether the worker has lacked a node for longer than another pod would take to exit."""
    gave_up = worker.last_failure is not None and worker.last_failure.reason == "Unschedulable"
    overdue = unschedulable(worker) and now - worker.since >= UNSCHEDULABLE_SECONDS
    return not _is_placed(worker) and (gave_up or overdue)


def _is_stuck_for_room(worker: Worker, pool: PoolPlan) -> bool:
    """Whether the worker is stuck only because other pods fill the nodes that it could use."""
    problem, blueprint = worker.problem or worker.last_failure, pool.blueprint(worker.revision)
    return (
        problem is not None
        and is_stuck_unscheduled(worker, pool.now)
        and room.could_be_made(problem.message, blueprint or pool.target, pool.stable)
    )


def choose_in_place(pool: PoolPlan, rollout: PoolRollout) -> None:
    """Switches a rollout with default limits to replacing in place, if its surge finds no node."""
    stated = rollout.max_surge is not None or rollout.max_unavailable is not None
    # The flag is also cleared when the pool has no new worker, so that it tries to surge again and
    # notices any node that has become free.
    if stated or not pool.rolling or not pool.new:
        pool.in_place = False
    elif not pool.in_place and not pool.leaving and len(pool.active) > pool.desired:
        pool.in_place = any(_is_stuck_for_room(worker, pool) for worker in pool.new)
        if pool.in_place:
            message = f"No room for an extra {pool.role} worker: replacing them in place"
            pool.events.append(Event("Normal", "RollingInPlace", message))


def must_yield_nodes(
    pool: PoolPlan, pairing: Pairing, budgets: Mapping[Role, RolloutBudget]
) -> bool:
    """Whether this pool must give up its surge, so that the other pool can have those nodes.

    That is so when the other pool has a worker that is stuck without a node, cannot retire a worker
    to make room, and either is still rolling or has no worker at all for this pool to pair with.
    """
    peer = pairing.peer(pool)
    placed = sum(map(_is_placed, peer.remaining))
    stuck = placed <= budgets[peer.role].min_available and placed < peer.desired
    awaited = bool(peer.old) or (not placed and pairing.needs_peer(pool))
    return stuck and awaited and any(_is_stuck_for_room(worker, peer) for worker in peer.active)
