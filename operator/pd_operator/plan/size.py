"""Brings a pool to the number of workers that it should have, and decides at which revision.

Invariants:
- A pool has at least `replicas` workers, and is never made to exceed them by more than its surge.
- A surge waits for draining workers to go, and gives way as `room` says.
- Making up a shortfall waits for nothing.
- Scaling down takes the workers that will be missed least, and never the last serving pair.
- While a rollout is paused, or its revision is failing, capacity comes from the stable revision.
"""

from collections.abc import Mapping

from pd_operator.api.names import Role, other_role
from pd_operator.api.status import Worker, WorkerState
from pd_operator.plan.budget import Budget
from pd_operator.plan.evidence import Evidence
from pd_operator.plan.pairing import Pairing
from pd_operator.plan.rollout import must_step_back
from pd_operator.plan.room import must_give_way, unschedulable
from pd_operator.plan.roster import Roster


def resize(
    roster: Roster, pairing: Pairing, budgets: Mapping[Role, Budget], evidence: Evidence
) -> None:
    budget, goal = budgets[roster.role], roster.target
    if roster.fallback and must_step_back(roster, pairing, budgets):
        goal = roster.fallback
        for worker in roster.new:
            roster.retire(worker, "an interrupted rollout must be undone first")

    updated = pairing.available(roster, roster.new)
    if roster.fallback and not updated and any(map(_failing, roster.new)):
        for _ in range(budget.floor - len(roster.old)):
            roster.add(roster.fallback)

    room = roster.desired + budget.surge - len(roster.old)
    begun = any(w.state not in (WorkerState.CREATING, WorkerState.FAILED) for w in roster.new)
    keep = min(roster.desired, max(room, len(updated), begun))
    surplus = max(len(roster.new) - keep, 0)
    for worker in pairing.least_missed_first(roster, roster.new)[:surplus]:
        roster.retire(worker, _scaling(roster))

    giving_way = must_give_way(roster, pairing, budgets)
    if giving_way and evidence.answered:
        _give_up_surge(roster, pairing, budgets)

    shortfall = roster.desired - len(roster.active)
    surge = 0 if roster.in_place or giving_way else max(budget.surge - len(roster.leaving), 0)
    for _ in range(min(shortfall + surge, roster.desired - len(roster.new))):
        roster.add(goal)


def _give_up_surge(roster: Roster, pairing: Pairing, budgets: Mapping[Role, Budget]) -> None:
    peer = other_role(roster.role)
    for worker in pairing.least_missed_first(roster, roster.new):
        available = pairing.available(roster, roster.active)
        needed = (
            (worker in available and len(available) <= budgets[roster.role].floor)
            or pairing.is_last_pair(worker)
            or pairing.strands_too_many(roster, worker, budgets[peer].floor)
        )
        if len(roster.active) > roster.desired and not needed:
            roster.retire(worker, f"the {peer} pool needs the room")


def resize_paused(roster: Roster, pairing: Pairing, budgets: Mapping[Role, Budget]) -> None:
    budget, peer_floor = budgets[roster.role], budgets[other_role(roster.role)].floor
    hopeless = sum(map(_failing, roster.new)) if roster.fallback else 0
    for _ in range(roster.desired - len(roster.active) + hopeless):
        roster.add(roster.fallback or roster.target)

    candidates = pairing.least_missed_first(roster, roster.active)
    # Of those that are not ready, the new go before the old, which are known to work.
    candidates.sort(key=lambda worker: (worker.ready, worker.ready or worker in roster.old))
    for worker in candidates:
        surge = budget.surge if len({w.revision for w in roster.active}) > 1 else 0
        if len(roster.active) <= roster.desired + surge:
            break
        needed = pairing.is_last_pair(worker) or pairing.strands_too_many(
            roster, worker, peer_floor
        )
        if roster.desired == 0 or not needed:
            roster.retire(worker, _scaling(roster))


def _failing(worker: Worker) -> bool:
    """A lack of room says nothing against a revision."""
    troubled = worker.problem is not None or worker.failures > 0
    return troubled and not worker.ready and not unschedulable(worker)


def _scaling(roster: Roster) -> str:
    return f"the {roster.role} pool is to have {roster.desired}"
