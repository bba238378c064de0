"""`pdcluster rollout`: waits for a rollout, restarts a fleet, or goes back to the spec before."""

import time
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any

import typer

from pd_operator.api.manifest import ManifestError, parse_spec
from pd_operator.api.names import ROLES
from pd_operator.api.status import PDClusterStatus, WorkerState
from pd_operator.cli.display import open_console, plain
from pd_operator.cli.errors import TargetError
from pd_operator.cli.target import Context, Kubeconfig, Namespace, connect
from pd_operator.plan import history

_POLL_SECONDS = 1
_HOPELESS = "ProgressDeadlineExceeded", "InvalidSpec"


class Action(StrEnum):
    STATUS = "status"
    RESTART = "restart"
    UNDO = "undo"


def rollout(
    action: Annotated[Action, typer.Argument(help="What to do.")],
    name: Annotated[str, typer.Argument(help="A PDCluster.")],
    watch: Annotated[
        bool, typer.Option(help="For status: wait until the rollout has ended.")
    ] = True,
    timeout: Annotated[
        float,
        typer.Option(
            min=0,
            max=7 * 86400,
            metavar="SECONDS",
            help="For status: give up after this long. 0 never does.",
        ),
    ] = 0,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Wait for a PDCluster's rollout, restart its pods one by one, or undo the last change.

    `status` exits with 0 once everything is as specified, and with 1 if the rollout fails or the
    time runs out. `undo` leaves the pools' sizes and the autoscaler as they are.

    \b
    Examples:
      pdcluster rollout restart chat -n serving
      pdcluster rollout status chat --timeout 600
      pdcluster rollout undo chat
    """
    with connect(name, namespace=namespace, context=context, kubeconfig=kubeconfig) as target:
        cluster, console = target.cluster, open_console()
        assert cluster
        if action is not Action.STATUS:
            cluster.edit(_restarted if action is Action.RESTART else _undone)
            done = "restarts" if action is Action.RESTART else "rolls back"
            console.print(plain(f"{name} {done}; follow it with `pdcluster rollout status {name}`"))
            return
        deadline, shown = time.monotonic() + (timeout or float("inf")), None
        while (waiting := _waiting_for(cluster.resource())) is not None:
            if waiting != shown:
                console.print(plain(shown := waiting))
            if not watch:
                return
            if time.monotonic() >= deadline:
                raise TargetError(f"{name} had not rolled out after {timeout:g} s")
            time.sleep(_POLL_SECONDS)
        console.print(plain(f"{name} has rolled out."))


def _waiting_for(resource: dict[str, Any]) -> str | None:
    """None once the rollout is complete. It raises if waiting cannot help."""
    status = PDClusterStatus.model_validate(resource.get("status") or {})
    progressing, ready = status.condition("Progressing"), status.condition("Ready")
    if (
        not (progressing and ready)
        or status.observed_generation < resource["metadata"]["generation"]
    ):
        return "Waiting for the operator to see the latest spec"
    if status.holds("Ready"):
        return None
    if progressing.reason in _HOPELESS:
        raise _failed(progressing.reason, progressing.message)
    for pool in map(status.pool, ROLES):
        for worker in pool.workers:
            is_final = worker.state is WorkerState.FAILED and worker.retry_at is None
            if is_final and worker.last_failure and worker.revision == pool.revision:
                failure = worker.last_failure
                raise _failed(failure.reason, f"{worker.name}: {failure.message}")
    cause = ready if progressing.reason == "Complete" else progressing
    return f"{cause.reason}: {cause.message}"


def _failed(reason: str, message: str) -> TargetError:
    return TargetError(f"the rollout has failed ({reason}): {plain(message).plain}")


def _unpaused(resource: dict[str, Any]) -> dict[str, Any]:
    spec: dict[str, Any] = resource["spec"]
    if spec.get("rollout", {}).get("paused"):
        raise TargetError("rollouts are paused; set spec.rollout.paused to false first")
    return spec


def _restarted(resource: dict[str, Any]) -> dict[str, Any]:
    spec, now = _unpaused(resource), datetime.now(UTC).isoformat(timespec="milliseconds")
    return spec | {"rollout": spec.get("rollout", {}) | {"restartedAt": now}}


def _undone(resource: dict[str, Any]) -> dict[str, Any]:
    live = _unpaused(resource)
    status = PDClusterStatus.model_validate(resource.get("status") or {})
    known = status.history
    try:
        earlier = history.earlier_than(parse_spec(live), known)
    except ManifestError:  # The operator never applied this one.
        earlier = known.current if known else None
    if earlier is None:
        raise TargetError("the operator has recorded no earlier spec, so there is nothing to undo")
    spec = history.undone(live, earlier)
    if commit := history.forgotten_commit(earlier, status):
        spec["model"]["revision"] = commit
    return spec
