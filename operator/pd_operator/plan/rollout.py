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
from pd_operator.plan.budget import Budget
from pd_operator.plan.evidence import Evidence
from pd_operator.plan.pairing import Pairing, fingerprints
from pd_operator.plan.room import unschedulable
from pd_operator.plan.roster import Roster


def retire_abandoned(roster: Roster, paused: bool) -> None:
    """A pause keeps those that are on their way to being ready."""
    for worker in roster.old:
        held = paused and worker.problem is None and worker.state is not WorkerState.FAILED
        if not worker.served and not held and roster.blueprint(worker.revision) is None:
            roster.retire(worker, f"revision {worker.revision} was abandoned")


def must_step_back(roster: Roster, pairing: Pairing, budgets: Mapping[Role, Budget]) -> bool:
    """A second change of model can find the peer's surge spent on the first, and both old ones needed.

    A new worker here would never get a peer. One of the stable revision frees the abandoned one.
    """
    peer = pairing.peer(roster)
    if peer.new or len(peer.old) < peer.desired + budgets[peer.role].surge:
        return False
    unpaired = pairing.needs_peer(roster) and not pairing.available(roster, roster.new)
    paired = fingerprints(roster.old) & fingerprints(peer.old)
    stable = fingerprints(worker for worker in roster.old if roster.blueprint(worker.revision))
    return unpaired and len(paired) > 1 and bool(stable & paired)


def retire_old(
    roster: Roster, pairing: Pairing, budgets: Mapping[Role, Budget], evidence: Evidence
) -> None:
    budget = budgets[roster.role]
    updated = len(pairing.available(roster, roster.new))
    stepping_back = must_step_back(roster, pairing, budgets)
    wanted = roster.desired + budget.surge if stepping_back else budget.floor
    why = f"rolling out revision {roster.target.revision}"
    candidates = pairing.least_missed_first(roster, roster.old)
    # An abandoned revision goes before the stable one, of which more workers can still be made.
    candidates.sort(key=lambda w: (w.ready, w.ready and roster.blueprint(w.revision) is not None))
    for worker in candidates:
        if roster.desired == 0 or (updated and _is_useless(worker, roster, pairing)):
            roster.retire(worker, why)
        elif not worker.ready:
            # It is being healed, and until the new revision works, that is the better hope.
            if len(roster.old) + updated > wanted:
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
