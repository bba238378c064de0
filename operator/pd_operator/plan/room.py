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
from pd_operator.plan.budget import Budget
from pd_operator.plan.pairing import Pairing
from pd_operator.plan.roster import Roster

PATIENCE_SECONDS = 60


def unschedulable(worker: Worker) -> bool:
    problem = worker.last_failure if worker.state is WorkerState.FAILED else worker.problem
    return problem is not None and problem.reason == "Unschedulable"


def _is_placed(worker: Worker) -> bool:
    return worker.scheduled_pods >= worker.pods


def has_waited(worker: Worker, now: float) -> bool:
    """Its lack of a node is more than the wait for a neighbour to exit."""
    gave_up = worker.last_failure is not None and worker.last_failure.reason == "Unschedulable"
    overdue = unschedulable(worker) and now - worker.since >= PATIENCE_SECONDS
    return not _is_placed(worker) and (gave_up or overdue)


def notice_lack_of_room(roster: Roster, rollout: PoolRollout) -> None:
    """Turns a rollout with no stated budget to replacing in place, once its surge has found no room."""
    stated = rollout.max_surge is not None or rollout.max_unavailable is not None
    # With no new worker waiting for it, room that turned up would go unnoticed.
    if stated or not roster.rolling or not roster.new:
        roster.in_place = False
    elif not roster.in_place and not roster.leaving and len(roster.active) > roster.desired:
        roster.in_place = any(has_waited(worker, roster.now) for worker in roster.new)
        if roster.in_place:
            message = f"No room for an extra {roster.role} worker: replacing them in place"
            roster.events.append(Event("Normal", "RollingInPlace", message))


def must_give_way(roster: Roster, pairing: Pairing, budgets: Mapping[Role, Budget]) -> bool:
    """The other pool is short of nodes and can spare no worker, and this one may wait for it."""
    peer = pairing.peer(roster)
    placed = sum(map(_is_placed, peer.remaining))
    stuck = placed <= budgets[peer.role].floor and placed < peer.desired
    awaited = bool(peer.old) or (not placed and pairing.needs_peer(roster))
    return stuck and awaited and any(has_waited(worker, peer.now) for worker in peer.active)
