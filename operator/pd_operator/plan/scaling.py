"""Brings a pool to the number of workers that it should have, and decides at which revision.

Invariants:
- A pool has at least `replicas` workers, and never exceeds that number by more than its surge.
- Extra workers are created only once draining ones have gone, and are given up when `capacity`
  finds that the other pool needs their nodes.
- Missing workers are created at once.
- Scaling down removes the least useful workers first, and never the last serving pair.
- While a rollout is paused, or its revision is failing, added workers get the stable revision.
"""

from collections.abc import Mapping

from pd_operator.api.names import Role, other_role
from pd_operator.api.status import Worker, WorkerState
from pd_operator.plan.budget import RolloutBudget
from pd_operator.plan.capacity import must_yield_nodes, unschedulable
from pd_operator.plan.pairing import Pairing
from pd_operator.plan.pool import PoolPlan
from pd_operator.plan.rollout import must_revert_to_stable
from pd_operator.plan.views import CoordinatorViews


def resize(
    pool: PoolPlan, pairing: Pairing, budgets: Mapping[Role, RolloutBudget], views: CoordinatorViews
) -> None:
    budget, goal = budgets[pool.role], pool.target
    if pool.fallback and must_revert_to_stable(pool, pairing, budgets):
        goal = pool.fallback
        for worker in pool.new:
            pool.retire(worker, "an interrupted rollout must be undone first")

    updated = pairing.available(pool, pool.new)
    if pool.fallback and not updated and any(map(_failing, pool.new)):
        for _ in range(budget.min_available - len(pool.old)):
            pool.add(pool.fallback)

    allowed = pool.desired + budget.surge - len(pool.old)
    begun = any(w.state not in (WorkerState.CREATING, WorkerState.FAILED) for w in pool.new)
    keep = min(pool.desired, max(allowed, len(updated), begun))
    surplus = max(len(pool.new) - keep, 0)
    for worker in pairing.in_removal_order(pool, pool.new)[:surplus]:
        pool.retire(worker, _scale_down_reason(pool))

    yielding = must_yield_nodes(pool, pairing, budgets)
    if yielding and views.answered:
        _give_up_surge(pool, pairing, budgets)

    shortfall = pool.desired - len(pool.active)
    surge = 0 if pool.in_place or yielding else max(budget.surge - len(pool.leaving), 0)
    for _ in range(min(shortfall + surge, pool.desired - len(pool.new))):
        pool.add(goal)


def _give_up_surge(pool: PoolPlan, pairing: Pairing, budgets: Mapping[Role, RolloutBudget]) -> None:
    peer = other_role(pool.role)
    for worker in pairing.in_removal_order(pool, pool.new):
        available = pairing.available(pool, pool.active)
        needed = (
            (worker in available and len(available) <= budgets[pool.role].min_available)
            or pairing.is_last_pair(worker)
            or pairing.would_unpair_too_many(pool, worker, budgets[peer].min_available)
        )
        if len(pool.active) > pool.desired and not needed:
            pool.retire(worker, f"the {peer} pool needs the room")


def resize_paused(pool: PoolPlan, pairing: Pairing, budgets: Mapping[Role, RolloutBudget]) -> None:
    budget, peer_min_available = budgets[pool.role], budgets[other_role(pool.role)].min_available
    failing = sum(map(_failing, pool.new)) if pool.fallback else 0
    for _ in range(pool.desired - len(pool.active) + failing):
        pool.add(pool.fallback or pool.target)

    candidates = pairing.in_removal_order(pool, pool.active)
    # Among unready workers, new ones are removed first, because the old revision is known to work.
    candidates.sort(key=lambda worker: (worker.ready, worker.ready or worker in pool.old))
    for worker in candidates:
        surge = budget.surge if len({w.revision for w in pool.active}) > 1 else 0
        if len(pool.active) <= pool.desired + surge:
            break
        needed = pairing.is_last_pair(worker) or pairing.would_unpair_too_many(
            pool, worker, peer_min_available
        )
        if pool.desired == 0 or not needed:
            pool.retire(worker, _scale_down_reason(pool))


def _failing(worker: Worker) -> bool:
    """Whether the worker suggests that its revision is broken.

    Lacking a node does not suggest that.
    """
    troubled = worker.problem is not None or worker.failures > 0
    return troubled and not worker.ready and not unschedulable(worker)


def _scale_down_reason(pool: PoolPlan) -> str:
    return f"the {pool.role} pool is to have {pool.desired}"
