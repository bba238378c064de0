"""Merges the operator's status and the coordinators' answers, for the dashboard and the CLI.

The operator knows of workers that have not reached a coordinator yet, and why workers failed. The
coordinators know each worker's load and memory, and are the first to notice a lost worker.
"""

from typing import Literal

from pd_admin.document import Document
from pd_admin.fleet import FleetView, WorkerView, WorkerWarning
from pd_operator.api.names import ROLES, Role
from pd_operator.api.status import PDClusterStatus, Problem, Worker, WorkerState
from pd_operator.plan import warnings

_STARTING_STATES = (WorkerState.CREATING, WorkerState.STARTING, WorkerState.JOINING)


class Health(Document):
    state: Literal["Ready", "Asleep", "Progressing", "Degraded", "Unavailable", "Unknown"]
    reason: str = ""
    message: str = ""


class Note(Document):
    kind: Literal["Lost", "Replaced", "Failed", "Waiting"]
    text: str


class WorkerRow(Document):
    name: str
    incarnation: str
    role: Role
    state: str
    revision: str
    since: float | None = None
    note: Note | None = None
    kernels: str | None = None
    warnings: tuple[WorkerWarning, ...] = ()
    view: WorkerView | None = None
    """The coordinators' view of the worker, if it has reached one."""


def health(status: PDClusterStatus) -> Health:
    """Sums the conditions up as their worst state, with the most specific cause that they give."""
    if not status.conditions:
        return Health(state="Unknown", message="The operator has not reported on it yet.")
    holding = {each.type: each for each in status.conditions if each.status == "True"}
    if not holding.keys() >= {"Available", "Ready"} and _is_only_a_warning(status):
        del holding["Degraded"]  # A warning must not hide an outage's cause, or a rollout.
    cause = holding.get("Degraded") or holding.get("Progressing") or status.condition("Ready")
    why = {"reason": cause.reason, "message": cause.message} if cause else {}
    available = status.condition("Available")
    if available and available.reason == "Waking":
        return Health(state="Progressing", reason=available.reason, message=available.message)
    if "Available" not in holding:
        return Health(state="Unavailable", **why)
    if "Degraded" in holding:
        return Health(state="Degraded", **why)
    if holding["Available"].reason == "Asleep":
        return Health(state="Asleep", message=holding["Available"].message)
    return Health(state="Ready") if "Ready" in holding else Health(state="Progressing", **why)


def _is_only_a_warning(status: PDClusterStatus) -> bool:
    workers = (worker for role in ROLES for worker in status.pool(role).workers)
    reasons = {warning.reason for worker in workers for warning in worker.warnings}
    reasons.add(warnings.TENANTS_INVALID)
    degraded = status.condition("Degraded")
    return degraded is not None and degraded.status == "True" and degraded.reason in reasons


def health_without_status(fleet: FleetView) -> Health:
    """Sums up a local fleet, for which the CLI can ask only the coordinator."""
    if fleet.asleep:
        waking = fleet.requests.queued or any(w.state == "Starting" for w in fleet.workers)
        return Health(state="Progressing", reason="Waking") if waking else Health(state="Asleep")
    if not fleet.can_serve:
        return Health(state="Unavailable")
    states = {worker.state for worker in fleet.workers}
    if "Lost" in states:
        return Health(state="Degraded")
    if states != {"Ready"}:
        return Health(state="Progressing")
    if warning := warnings.of_tenants(fleet) or warnings.summarize(fleet.workers):
        return Health(state="Degraded", reason=warning.reason, message=warning.message)
    return Health(state="Ready")


def rows(role: Role, status: PDClusterStatus | None, fleet: FleetView) -> list[WorkerRow]:
    """Lists a pool's workers.

    If there is a status, it decides which workers are listed, because coordinators keep listing
    dead workers for a while.
    """
    views = {view.incarnation: view for view in fleet.workers if view.role == role}
    if status is None or not status.conditions:
        found = [_from_view(view) for view in views.values()]
    else:
        found = [
            _from_worker(role, worker, views.get(worker.incarnation))
            for worker in status.pool(role).workers
        ]
    return sorted(found, key=lambda row: (len(row.name), row.name))


def _from_view(view: WorkerView) -> WorkerRow:
    return WorkerRow(
        name=view.name,
        incarnation=view.incarnation,
        role=view.role,
        state=view.state,
        revision=view.revision,
        note=_loss(view),
        kernels=view.kernels or None,
        warnings=tuple(view.warnings),
        view=view,
    )


def _from_worker(role: Role, worker: Worker, view: WorkerView | None) -> WorkerRow:
    view_is_newer = view is not None and worker.ready and view.state in ("Lost", "Draining")
    return WorkerRow(
        name=worker.name,
        incarnation=worker.incarnation,
        role=role,
        state=view.state if view and view_is_newer else worker.state,
        revision=worker.revision,
        since=None if view_is_newer else worker.since,
        note=_note(worker, view),
        kernels=(view.kernels if view else None) or worker.kernels,
        warnings=tuple(warnings.accumulate(worker, view)),
        view=view,
    )


def _note(worker: Worker, view: WorkerView | None) -> Note | None:
    failure = worker.last_failure
    if worker.problem:
        return Note(kind="Waiting", text=_describe(worker.problem))
    if failure and worker.state is WorkerState.FAILED:
        times = f" ({worker.failures} times in a row)" if worker.failures > 1 else ""
        return Note(kind="Failed", text=_describe(failure) + times)
    if view and (loss := _loss(view)):
        return loss
    if failure and worker.state in _STARTING_STATES:
        return Note(kind="Lost", text=f"{_describe(failure)}. This is its replacement.")
    if failure and worker.ready:
        return Note(kind="Replaced", text=_describe(failure))
    return None


def _loss(view: WorkerView) -> Note | None:
    if view.state != "Lost":
        return None
    return Note(kind="Lost", text=f"{view.lost_seconds or 0:.0f} s ago: {view.lost_reason}")


def _describe(problem: Problem) -> str:
    return f"{problem.reason}: {problem.message}".rstrip(".: ")
