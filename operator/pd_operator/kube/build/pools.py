"""Builds each pool's PDPool, by which it is scaled, and the PodDisruptionBudgets."""

from collections.abc import Sequence

from pd_operator.api import names
from pd_operator.api.names import Role
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import PDClusterStatus, PDPoolStatus, Worker, WorkerState
from pd_operator.kube import labels
from pd_operator.kube.build.owner import Owner
from pd_operator.kube.kinds import Object
from pd_operator.kube.object_status import is_terminating, unready_seconds
from pd_operator.plan import evacuation

BLOCK_DRAIN_SECONDS = 300
"""How long pods that cannot be replaced may block a node's drain. It allows time to add a node."""


def pool(owner: Owner, role: Role, replicas: int) -> Object:
    metadata = owner.metadata(names.pool_name(owner.name, role), role)
    return {"metadata": metadata, "spec": {"replicas": replicas}}


def pool_status(
    owner: Owner, role: Role, spec: PDClusterSpec, status: PDClusterStatus
) -> PDPoolStatus:
    leaders = labels.matching(owner.name, role) | {names.POD_INDEX_LABEL: "0"}
    return PDPoolStatus(
        replicas=status.pool(role).replicas,
        ready_replicas=status.pool(role).ready_replicas,
        selector=labels.selector(leaders),
        pinned=spec.pool(role).replicas is not None,
    )


def pool_budget(
    owner: Owner,
    role: Role,
    spec: PDClusterSpec,
    status: PDClusterStatus,
    now: float,
    sees_cordons: bool = False,
) -> Object:
    """Allows one pod to be evicted, which drains its whole worker.

    The next eviction is allowed once that worker's replacement is ready. A pool's only worker may
    not be evicted at all if the operator will notice the drain and move the worker itself.
    """
    workers = [worker for worker in status.pool(role).workers if not worker.leaving]
    expected = status.pool(role).desired_replicas
    ready = status.condition("Ready")
    overdue = (
        ready and ready.status != "True" and now - ready.last_transition_time > BLOCK_DRAIN_SECONDS
    )
    name = names.pool_name(owner.name, role)
    moves_itself = sees_cordons and evacuation.applies_to(spec.pool(role), expected)
    if moves_itself and (not overdue or any(map(_is_on_its_way, workers))):
        return _budget(owner, name, role, minAvailable=sum(worker.pods for worker in workers))
    if overdue:
        stuck = sum(
            bool(worker.problem) or worker.state is WorkerState.FAILED for worker in workers
        )
        expected = min(expected, len(workers) - stuck)
    pods = min([spec.pool(role).pods_per_replica, *(worker.pods for worker in workers)])
    return _budget(owner, name, role, minAvailable=max(0, expected * pods - 1))


def _is_on_its_way(worker: Worker) -> bool:
    """Whether the worker is loading with no sign of trouble, which `startupSeconds` bounds."""
    is_scheduled = worker.scheduled_pods >= worker.pods
    return is_scheduled and not (worker.served or worker.problem or worker.failures)


def coordinator_budget(owner: Owner, pods: Sequence[Object], now: float) -> Object:
    """Allows one coordinator to be evicted, not counting those that have long been unready."""
    staying = [pod for pod in pods if not is_terminating(pod)]
    stuck = sum(unready_seconds(pod, now) > BLOCK_DRAIN_SECONDS for pod in staying)
    return _budget(owner, owner.coordinator, labels.COORDINATOR, maxUnavailable=1 + stuck)


def _budget(owner: Owner, name: str, role: str, **limit: int) -> Object:
    selector = {"matchLabels": labels.matching(owner.name, role)}
    return {
        "metadata": owner.metadata(name, role),
        "spec": {"selector": selector, "unhealthyPodEvictionPolicy": "AlwaysAllow", **limit},
    }
