"""The one verdict on a fleet's health, which the dashboard, its list of clusters and the CLI all show.

There are two witnesses. The coordinators say what is so now. The operator's status says why, and what
should be, but it has no age of its own: it stays as it is when the operator stops. So the status alone
can never make a fleet `Ready`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from pd_admin.document import Document
from pd_admin.fleet import FleetView
from pd_operator.api.names import ROLES
from pd_operator.api.status import PDClusterStatus, Problem, Worker
from pd_operator.plan import warnings
from pd_operator.plan.fleet import combine

FRESH_SECONDS = 15
"""Older answers of the coordinators prove nothing."""
_JOIN_SECONDS = 45
"""Workers find a new coordinator through DNS, whose caches can take half a minute."""

State = Literal[
    "Ready", "Asleep", "Starting", "Progressing", "Draining", "Degraded", "Unavailable", "Unknown"
]


@dataclass(frozen=True)
class Evidence:
    status: PDClusterStatus | None = None
    answers: Mapping[str, FleetView | None] | None = None
    """By coordinator, with None for one that was silent. It is None if they could not be asked."""
    age_seconds: float = 0
    """Of the answers."""
    passing: Collection[str] = field(default=())
    """The coordinators that are starting or ending, and so may be silent."""
    generation: int | None = None
    """Of the spec, where that may be ahead of the status."""

    @cached_property
    def fleet(self) -> FleetView:
        """It is empty unless `is_confirmed`."""
        return combine(self.answers.values() if self.answers and self.is_confirmed else ())

    @property
    def is_fresh(self) -> bool:
        return self.answers is not None and self.age_seconds <= FRESH_SECONDS

    @property
    def is_confirmed(self) -> bool:
        return self.is_fresh and any((self.answers or {}).values())

    @property
    def reported(self) -> PDClusterStatus | None:
        return self.status if self.status and self.status.conditions else None


class Health(Document):
    state: State
    reason: str = ""
    message: str = ""
    headline: str = ""
    """One sentence that says what the state means for clients."""


def health(evidence: Evidence) -> Health:
    fleet, status = evidence.fleet, evidence.reported
    if evidence.is_confirmed and fleet.draining:
        headline = "It takes no new requests, and is finishing those that it has."
        return Health(state="Draining", reason="ShuttingDown", headline=headline)
    available = status.condition("Available") if status else None
    # A coordinator calls any fleet asleep that may sleep and has no workers, whatever the reason.
    if fleet.can_serve or (fleet.asleep and (available is None or available.reason == "Asleep")):
        return _while_it_serves(evidence)
    failure, work = _failure(status), _work(evidence)
    if not evidence.is_fresh and not (status and not status.holds("Available")):
        return _unconfirmed(evidence)
    if not failure and _is_first_start(evidence):
        return _verdict(
            "Starting", "It is starting, and serves once a pair of workers has loaded.", work
        )
    if available and available.reason == "Waking" and not failure:
        return _verdict("Starting", _WAKING, Problem(reason="Waking", message=available.message))
    if available and available.reason == "ScaledToZero":
        work = Problem(reason=available.reason, message=available.message)
    lack = _lack(evidence)
    return _verdict(
        "Unavailable", f"Nothing can be served: {lack.message}.", failure or work or lack
    )


def reconciled(before: Evidence, after: Evidence) -> Evidence:
    """The answers and the status are never of one moment, so they are read in both orders.

    A worker that joins or leaves in between looks lost by one of the two, so the milder one counts.
    """
    if before == after:
        return after
    return min(after, before, key=lambda each: _ALARMS.get(health(each).state, 0))


_ALARMS = {"Degraded": 1, "Unavailable": 2}
_WAKING = "It is waking, and requests wait until its workers have started."


def _verdict(state: State, headline: str, cause: Problem | None = None) -> Health:
    why = {"reason": cause.reason, "message": cause.message} if cause else {}
    return Health(state=state, headline=headline, **why)


def _unconfirmed(evidence: Evidence) -> Health:
    if evidence.answers is None:
        cause = Problem(reason="NotAsked", message="The coordinators have not been reached.")
    else:
        message = f"The coordinators were last asked {evidence.age_seconds:.0f} s ago."
        cause = Problem(reason="StaleEvidence", message=message)
    return _verdict(
        "Unknown", "Nothing shows whether it serves.", _failure(evidence.reported) or cause
    )


def _while_it_serves(evidence: Evidence) -> Health:
    fleet, status = evidence.fleet, evidence.reported
    if failure := _failure(status) or _unreported_failure(evidence):
        return _verdict("Degraded", _degradation(evidence, failure), failure)
    if fleet.asleep:
        if fleet.requests.queued or any(view.state == "Starting" for view in fleet.workers):
            return _verdict("Starting", _WAKING, Problem(reason="Waking", message=""))
        return _verdict("Asleep", "The fleet is asleep, and the next request starts its workers.")
    if work := _work(evidence):
        doing = {"Scaling": "it scales", "Paused": "a rollout is paused"}.get(work.reason)
        return _verdict("Progressing", f"It serves, while {doing or 'a change rolls out'}.", work)
    recorded = _workers(status)
    if warning := warnings.of_tenants(fleet) or warnings.summarize(recorded or fleet.workers):
        return _verdict("Degraded", "It serves, but with a warning.", warning)
    return _verdict("Ready", "It serves, as specified.")


def _degradation(evidence: Evidence, failure: Problem) -> str:
    if failure.reason == "InvalidSpec":
        return "The latest spec was rejected, and the fleet serves as it was."
    status = evidence.reported
    pools = [status.pool(role) for role in ROLES] if status else []
    new = [w for pool in pools for w in pool.workers if w.revision == pool.revision]
    has_old = len(new) < sum(len(pool.workers) for pool in pools)
    is_stuck = failure.reason == "ProgressDeadlineExceeded"
    if has_old and (is_stuck or any(not w.ready and (w.problem or w.last_failure) for w in new)):
        return "The rollout is failing, and the workers from before it still serve."
    return "It serves, but part of it is failing."


def _workers(status: PDClusterStatus | None) -> list[Worker]:
    return [worker for role in ROLES for worker in status.pool(role).workers] if status else []


def _failure(status: PDClusterStatus | None) -> Problem | None:
    """A warning is none, so that it hides neither an outage's cause nor a rollout."""
    if status is None:
        return None
    warned = {w.reason for worker in _workers(status) for w in worker.warnings}
    for each in filter(None, (status.condition("Degraded"), status.condition("Progressing"))):
        is_warning = each.reason in warned or each.reason == warnings.TENANTS_INVALID
        fails = each.type == "Degraded" and each.status == "True" and not is_warning
        if fails or each.reason == "ProgressDeadlineExceeded":
            return Problem(reason=each.reason, message=each.message)
    return None


def _unreported_failure(evidence: Evidence) -> Problem | None:
    """What the coordinators show and the status does not, whether the operator is slow or down."""
    fleet, status, answers = evidence.fleet, evidence.reported, evidence.answers or {}
    expected = [worker for worker in _workers(status) if worker.ready]

    def first_missing(seen: FleetView) -> str | None:
        ready = {view.incarnation for view in seen.workers if view.state == "Ready"}
        lost = (view.name for view in seen.workers if view.state == "Lost" and not status)
        return next((w.name for w in expected if w.incarnation not in ready), next(lost, None))

    if worker := first_missing(fleet):
        return Problem(reason="WorkerLost", message=f"{worker}: no coordinator gives it work")
    for name, answer in sorted(answers.items()):
        if answer is None and name not in evidence.passing:
            return Problem(reason="CoordinatorSilent", message=f"{name} does not answer")
        is_settled = answer and answer.uptime_seconds > _JOIN_SECONDS and not answer.draining
        if answer and is_settled and (worker := first_missing(answer)):
            return Problem(reason="CoordinatorCutOff", message=f"{name} lacks {worker}")
    return None


def _work(evidence: Evidence) -> Problem | None:
    status = evidence.reported
    if status is None:
        states = {view.state for view in evidence.fleet.workers}
        changing = Problem(reason="Scaling", message="Workers are starting or draining")
        return changing if states & {"Starting", "Draining"} else None
    if (evidence.generation or 0) > status.observed_generation:
        message = f"The operator has not yet acted on generation {evidence.generation}"
        return Problem(reason="NotObserved", message=message)
    progressing = status.condition("Progressing")
    if progressing and progressing.reason != "Complete":
        return Problem(reason=progressing.reason, message=progressing.message)
    return None


def _is_first_start(evidence: Evidence) -> bool:
    if status := evidence.reported:
        is_wanted = not any(each.reason == "ScaledToZero" for each in status.conditions)
        # Release 0.1.0's operator records no history, and no time of the first availability either.
        has_served = status.first_available_at is not None or status.history is None
        return is_wanted and not has_served
    states = {view.state for view in evidence.fleet.workers}
    return "Starting" in states and states <= {"Starting", "Ready"}


def _lack(evidence: Evidence) -> Problem:
    if not evidence.is_fresh:
        return Problem(reason="NotAvailable", message="so the operator reports")
    if not evidence.is_confirmed:
        message = "no coordinator answers" if evidence.answers else "no coordinator is running"
        return Problem(reason="CoordinatorSilent", message=message)
    ready = {view.role for view in evidence.fleet.workers if view.state == "Ready"}
    if len(ready) == len(ROLES):
        message = "no prefill worker can pair with a decode worker"
        return Problem(reason="NoServingPair", message=message)
    role = "decode " if "prefill" in ready else "prefill " if ready else ""
    return Problem(reason="NoServingPair", message=f"no {role}worker is ready")
