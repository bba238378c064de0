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
from pd_operator.plan.evidence import Evidence
from pd_operator.plan.observed import Observed
from pd_operator.plan.pairing import Pairing, fingerprints
from pd_operator.plan.roster import Roster


class Verdict(NamedTuple):
    holds: bool
    reason: str
    message: str


def record(kind: ConditionType, verdict: Verdict, observed: Observed, now: float) -> Condition:
    before = observed.status.condition(kind)
    unchanged = before if observed.status.holds(kind) == verdict.holds else None
    return Condition(
        type=kind,
        status="True" if verdict.holds else "False",
        reason=verdict.reason,
        message=verdict.message,
        last_transition_time=unchanged.last_transition_time if unchanged else now,
        observed_generation=observed.generation,
    )


def judge(
    spec: PDClusterSpec,
    observed: Observed,
    rosters: Sequence[Roster],
    pairing: Pairing,
    evidence: Evidence,
    idle_seconds: float,
) -> dict[ConditionType, Verdict]:
    """`idle_seconds` have passed since the work began, or an up-to-date worker last became ready."""
    problem = next(_problems(observed, rosters), None)
    work = _work_left(observed, rosters)
    if work and observed.coordinators.ready and not evidence.answered:
        work = Problem(
            reason=work.reason, message=f"{work.message}; no coordinator answers the operator"
        )
    rolling = any(roster.rolling for roster in rosters) or (
        observed.coordinators.outdated and all(map(_is_at_size, rosters))
    )

    if work is None:
        progressing = Verdict(False, "Complete", "Every worker is up to date")
    elif spec.rollout.paused and rolling:
        progressing = Verdict(False, "Paused", f"{work.message}, held by rollout.paused")
    else:
        message = f"{work.message}; {problem.message}" if problem else work.message
        overdue = idle_seconds >= spec.rollout.progress_deadline_seconds
        progressing = Verdict(
            not overdue, "ProgressDeadlineExceeded" if overdue else work.reason, message
        )

    obstacle = problem or work
    return {
        "Available": _availability(spec, observed, rosters, pairing, evidence, obstacle),
        "Ready": Verdict(False, obstacle.reason, obstacle.message)
        if obstacle
        else Verdict(True, "AsSpecified", "Everything is as specified"),
        "Progressing": progressing,
        "Degraded": Verdict(True, problem.reason, problem.message)
        if problem
        else Verdict(False, "Healthy", "Nothing is failing"),
    }


def _availability(
    spec: PDClusterSpec,
    observed: Observed,
    rosters: Sequence[Roster],
    pairing: Pairing,
    evidence: Evidence,
    obstacle: Problem | None,
) -> Verdict:
    paired = pairing.can_serve() and (evidence.fleet.can_serve or not evidence.answered)
    if paired and observed.coordinators.ready:
        return Verdict(True, "Serving", "Requests can be served")
    needed = [roster for roster in rosters if roster.role == "decode" or not pairing.adaptive]
    if empty := next((roster for roster in needed if roster.desired == 0), None):
        return Verdict(False, "ScaledToZero", f"The {empty.role} pool has no workers")
    if spec.coordinator.replicas == 0:
        return Verdict(False, "ScaledToZero", "There are no coordinators")
    if obstacle:
        return Verdict(False, obstacle.reason, obstacle.message)
    return Verdict(False, "NoServingPair", "No coordinator has a prefill and a decode worker")


def _work_left(observed: Observed, rosters: Sequence[Roster]) -> Problem | None:
    def tally(pools: list[Roster]) -> str:
        return ", ".join(
            f"{_finished(roster)} of {roster.desired} {roster.role} workers" for roster in pools
        )

    if rolling := [roster for roster in rosters if roster.rolling]:
        return Problem(reason="RollingOut", message=f"{tally(rolling)} updated and ready")
    if uneven := [roster for roster in rosters if not _is_at_size(roster)]:
        return Problem(reason="Scaling", message=f"{tally(uneven)} ready")
    if not observed.coordinators.settled:
        return Problem(reason="RollingOut", message="Waiting for the coordinators")
    return None


def _is_at_size(roster: Roster) -> bool:
    return len(roster.remaining) == _finished(roster) == roster.desired


def _finished(roster: Roster) -> int:
    return sum(w.ready and all(pod.ready for pod in roster.pods(w)) for w in roster.new)


def _problems(observed: Observed, rosters: Sequence[Roster]) -> Iterator[Problem]:
    for roster in rosters:
        for worker in roster.new + roster.old:
            if problem := _trouble(worker):
                yield Problem(reason=problem.reason, message=f"{worker.name}: {problem.message}")
    for roster, peer in (rosters, reversed(rosters)):
        offered = fingerprints(peer.workers)
        if peer.new and all(worker.ready for worker in peer.new):
            for worker in roster.new:
                if worker.ready and worker.fingerprint not in offered:
                    yield _mismatch(worker, peer.new[0])
    for roster in rosters:  # each may have a peer, and then two models answer under one name
        for worker, other in pairwise(w for w in roster.new if w.ready and w.fingerprint):
            if worker.fingerprint != other.fingerprint:
                yield _mismatch(worker, other)
    if observed.coordinators.problem:
        yield observed.coordinators.problem


def _trouble(worker: Worker) -> Problem | None:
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
