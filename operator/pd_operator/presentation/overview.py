"""Merges the operator's status and the coordinators' answers, for the dashboard and the CLI.

The operator knows of workers that have not reached a coordinator yet, and why workers failed. The
coordinators know each worker's load and memory, and are the first to notice a lost worker.
"""

from typing import Literal

from pd_admin.document import Document
from pd_admin.fleet import WorkerView, WorkerWarning
from pd_operator.api.names import ROLES, Role
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import PDClusterStatus, Problem, Worker, WorkerState
from pd_operator.plan import warnings
from pd_operator.plan.blueprint import Blueprint
from pd_operator.presentation.health import Evidence

REJOIN_SHOWN_SECONDS = 3600
_STARTING_STATES = (WorkerState.CREATING, WorkerState.STARTING, WorkerState.JOINING)
_STAGES = {
    "Gathering": "waiting for its ranks",
    "Preparing": "preparing its devices",
    "Downloading": "downloading the model",
    "Checking": "checking the weights and the kernels",
    "Loading": "loading the weights",
    "Warming": "allocating the KV cache and warming up",
    "Launching": "waiting for vLLM to load the model",
}


class Note(Document):
    kind: Literal["Lost", "Replaced", "Failed", "Waiting", "Rejoined"]
    text: str


class Stage(Document):
    text: str
    progress: float | None = None


class WorkerRow(Document):
    name: str
    incarnation: str
    role: Role
    state: str
    revision: str
    since: float | None = None
    stage: Stage | None = None
    """What it is doing, while it starts."""
    note: Note | None = None
    kernels: str | None = None
    facts: tuple[str, ...] = ()
    """Its engine, its weights' format, its speculation and its role switches."""
    warnings: tuple[WorkerWarning, ...] = ()
    view: WorkerView | None = None
    """The coordinators' view of the worker, if it has reached one."""


def rows(role: Role, evidence: Evidence) -> list[WorkerRow]:
    """Lists a pool's workers.

    If there is a status, it decides which workers are listed, because coordinators keep listing
    dead workers for a while.
    """
    views = {view.incarnation: view for view in evidence.fleet.workers}
    if status := evidence.reported:
        found = [
            _from_worker(role, worker, views.get(worker.incarnation), evidence.is_confirmed)
            for worker in status.pool(role).workers
        ]
    else:
        found = [_from_view(view) for view in views.values() if view.role == role]
    return sorted(found, key=lambda row: (len(row.name), row.name))


def models(
    spec: PDClusterSpec | None, status: PDClusterStatus | None
) -> tuple[str | None, str | None]:
    """The model that serves, and the spec's if that is another. Before any serves, it is the spec's."""
    wanted, serving = spec.model.name if spec else None, []
    for pool in map(status.pool, ROLES) if status else ():
        stable = Blueprint.loads(pool.stable_blueprint)
        if stable and any(w.served and w.revision == stable.revision for w in pool.workers):
            serving.append(stable.model.name)
    model = next((name for name in serving if name != wanted), wanted)
    return model, None if model == wanted else wanted


def _from_view(view: WorkerView) -> WorkerRow:
    return WorkerRow(
        name=view.name,
        incarnation=view.incarnation,
        role=view.role,
        state=view.state,
        revision=view.revision,
        stage=_reported_stage(view),
        note=_loss(view) or _rejoin(view),
        kernels=view.kernels or None,
        facts=_facts(view),
        warnings=tuple(view.warnings),
        view=view,
    )


def _from_worker(role: Role, worker: Worker, view: WorkerView | None, confirmed: bool) -> WorkerRow:
    state, note = str(worker.state), _note(worker, view)
    if worker.ready:
        state = view.state if view else "Lost" if confirmed else "Unknown"
        if state == "Lost" and not view:
            note = Note(kind="Lost", text="no coordinator knows it, though the status lists it")
    return WorkerRow(
        name=worker.name,
        incarnation=worker.incarnation,
        role=role,
        state=state,
        revision=worker.revision,
        since=worker.since if state == worker.state else None,
        stage=_stage(worker, view),
        note=note,
        kernels=(view.kernels if view else None) or worker.kernels,
        facts=_facts(view) if view else (),
        warnings=tuple(warnings.accumulate(worker, view)),
        view=view,
    )


def _reported_stage(view: WorkerView) -> Stage | None:
    if view.state != "Starting":
        return None
    text = _STAGES.get(view.stage or "Loading", view.stage or "")
    return Stage(text=text, progress=view.progress)


def _stage(worker: Worker, view: WorkerView | None) -> Stage | None:
    if worker.state not in _STARTING_STATES:
        return None
    if view and view.state != "Lost":
        return _reported_stage(view) or Stage(text="joining the coordinators")
    if worker.state is WorkerState.CREATING:
        return Stage(text="creating its pods")
    if worker.scheduled_pods < worker.pods:
        return Stage(text="waiting for a node", progress=worker.scheduled_pods / worker.pods)
    is_loaded = worker.state is WorkerState.JOINING
    return Stage(text="joining the coordinators" if is_loaded else "starting its processes")


def _facts(view: WorkerView) -> tuple[str, ...]:
    facts = [
        view.engine and f"{view.engine} engine",
        view.weight_format and f"{view.weight_format} weights",
    ]
    if speculation := view.speculation:
        proposed = speculation.accepted_tokens + speculation.rejected_tokens
        accepted = f"{speculation.accepted_tokens / proposed:.0%} accepted" if proposed else "idle"
        facts.append(f"{speculation.method} speculation, {accepted}")
    if view.assignment:
        facts.append(f"switched roles {_times(view.assignment)}")
    return tuple(filter(None, facts))


def _note(worker: Worker, view: WorkerView | None) -> Note | None:
    failure = worker.last_failure
    if worker.problem:
        return Note(kind="Waiting", text=_describe(worker.problem))
    if failure and worker.state is WorkerState.FAILED:
        times = f" ({worker.failures} times in a row)" if worker.failures > 1 else ""
        return Note(kind="Failed", text=_describe(failure) + times)
    if view and (note := _loss(view) or _rejoin(view)):
        return note
    if failure and worker.state in _STARTING_STATES:
        return Note(kind="Lost", text=f"{_describe(failure)}. This is its replacement.")
    if failure and worker.ready:
        return Note(kind="Replaced", text=_describe(failure))
    return None


def _loss(view: WorkerView) -> Note | None:
    if view.state != "Lost":
        return None
    return Note(kind="Lost", text=f"{view.lost_seconds or 0:.0f} s ago: {view.lost_reason}")


def _rejoin(view: WorkerView) -> Note | None:
    rejoin = view.rejoined
    if not rejoin or rejoin.seconds > REJOIN_SHOWN_SECONDS:
        return None
    when = f"{rejoin.seconds:.0f} s" if rejoin.seconds < 90 else f"{rejoin.seconds / 60:.0f} min"
    text = (
        f"{when} ago, after it was lost: {rejoin.reason}. It has been lost {_times(rejoin.times)}."
    )
    return Note(kind="Rejoined", text=text)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


def _describe(problem: Problem) -> str:
    return f"{problem.reason}: {problem.message}".rstrip(".: ")
