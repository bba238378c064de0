"""Builds each pool's PDPool, by which it is scaled, and the PodDisruptionBudgets."""

from collections.abc import Sequence

from pd_operator.api import names
from pd_operator.api.names import Role
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import PDClusterStatus, PDPoolStatus, WorkerState
from pd_operator.kube import labels
from pd_operator.kube.build.owner import Owner
from pd_operator.kube.kinds import Object
from pd_operator.kube.object_status import is_terminating, unready_seconds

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
    owner: Owner, role: Role, spec: PDClusterSpec, status: PDClusterStatus, now: float
) -> Object:
    """Allows one pod to be evicted, which drains its whole worker.

    The next eviction is allowed once that worker's replacement is ready.
    """
    workers = [worker for worker in status.pool(role).workers if not worker.leaving]
    expected = status.pool(role).desired_replicas
    ready = status.condition("Ready")
    if ready and ready.status != "True" and now - ready.last_transition_time > BLOCK_DRAIN_SECONDS:
        stuck = sum(
            bool(worker.problem) or worker.state is WorkerState.FAILED for worker in workers
        )
        expected = min(expected, len(workers) - stuck)
    pods = min([spec.pool(role).pods_per_replica, *(worker.pods for worker in workers)])
    name = names.pool_name(owner.name, role)
    return _budget(owner, name, role, minAvailable=max(0, expected * pods - 1))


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
