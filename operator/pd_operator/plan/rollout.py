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
from pd_operator.api.spec import PoolRollout
from pd_operator.api.status import Worker, WorkerState
from pd_operator.plan.actions import Event
from pd_operator.plan.budget import Budget
from pd_operator.plan.evidence import Evidence
from pd_operator.plan.pairing import Pairing, fingerprints
from pd_operator.plan.roster import Roster

SURGE_PATIENCE_SECONDS = 60


def unschedulable(worker: Worker) -> bool:
    problem = worker.last_failure if worker.state is WorkerState.FAILED else worker.problem
    return problem is not None and problem.reason == "Unschedulable"


def notice_lack_of_room(roster: Roster, rollout: PoolRollout) -> None:
    """Turns a rollout with no stated budget to replacing in place, once its surge has found no room."""
    if rollout.max_surge is not None or rollout.max_unavailable is not None or not roster.rolling:
        roster.in_place = False
    elif not roster.in_place and not roster.leaving and len(roster.active) > roster.desired:
        roster.in_place = any(
            worker.state is WorkerState.FAILED
            or roster.now - worker.since >= SURGE_PATIENCE_SECONDS
            for worker in filter(unschedulable, roster.new)
        )
        if roster.in_place:
            message = f"No room for an extra {roster.role} worker: replacing them in place"
            roster.events.append(Event("Normal", "RollingInPlace", message))


def retire_abandoned(roster: Roster) -> None:
    for worker in roster.old:
        served = worker.state in (WorkerState.READY, WorkerState.LOST)
        if not served and roster.blueprint(worker.revision) is None:
            roster.retire(worker, f"revision {worker.revision} was abandoned")


def must_step_back(roster: Roster, pairing: Pairing, budgets: Mapping[Role, Budget]) -> bool:
    """A second change of model can find the peer's surge spent on the first, and both old ones needed.

    A new worker here would never get a peer. One of the stable revision frees the abandoned one.
    """
    peer = pairing.peer(roster)
    crowded = not peer.new and len(peer.old) >= peer.desired + max(budgets[peer.role].surge, 1)
    unpaired = not pairing.available(roster, roster.new)
    return crowded and unpaired and len(fingerprints(roster.old) & fingerprints(peer.old)) > 1


def retire_old(
    roster: Roster, pairing: Pairing, budgets: Mapping[Role, Budget], evidence: Evidence
) -> None:
    floor = budgets[roster.role].floor
    updated = len(pairing.available(roster, roster.new))
    spare = budgets[roster.role].surge if must_step_back(roster, pairing, budgets) else 0
    why = f"rolling out revision {roster.target.revision}"
    candidates = pairing.least_missed_first(roster, roster.old)
    # An abandoned revision goes before the stable one, of which more workers can still be made.
    candidates.sort(key=lambda w: (w.ready, w.ready and roster.blueprint(w.revision) is not None))
    for worker in candidates:
        if roster.desired == 0 or (updated and _is_useless(worker, roster, pairing)):
            roster.retire(worker, why)
        elif not worker.ready:
            # It is being healed, and until the new revision works, that is the better hope.
            if len(roster.old) + updated > floor + spare:
                roster.retire(worker, why)
        elif evidence.answered and _can_be_spared(worker, roster, pairing, budgets, updated):
            roster.retire(worker, why)


def _is_useless(worker: Worker, roster: Roster, pairing: Pairing) -> bool:
    """Lost workers, and their peers, may yet come back."""
    if not worker.ready:
        return worker.state is not WorkerState.LOST
    return pairing.needs_peer(roster) and not _alike(worker, pairing.peer(roster))


def _alike(worker: Worker, roster: Roster) -> list[Worker]:
    """The workers of a pool that have this one's fingerprint, and may still be at work."""
    return [
        other
        for other in roster.remaining
        if other.fingerprint == worker.fingerprint
        and other.state in (WorkerState.READY, WorkerState.LOST, WorkerState.DRAINING)
    ]


def _can_be_spared(
    worker: Worker, roster: Roster, pairing: Pairing, budgets: Mapping[Role, Budget], updated: int
) -> bool:
    budget, peer = budgets[roster.role], pairing.peer(roster)
    if budget.may_stop:
        return True
    serving = pairing.available(roster, roster.old)
    counted = serving if worker in serving else [other for other in roster.old if other.ready]
    if len(counted) + updated <= budget.floor or pairing.is_last_pair(worker):
        return False

    ours = sum(other.ready for other in _alike(worker, roster))
    theirs = sum(other.ready for other in _alike(worker, peer))
    if ours == 1 and roster.role == "prefill" and _alike(worker, peer):
        return False
    if ours == 1:
        return not pairing.strands_too_many(roster, worker, budgets[peer.role].floor)

    superseded = worker.fingerprint not in fingerprints(roster.new) | fingerprints(peer.new)
    # A pool that waits for a device may need the very one that this worker holds.
    if updated and superseded and not any(map(unschedulable, peer.new)):
        return (ours - 1) * peer.desired >= (theirs - 1) * roster.desired
    return True
