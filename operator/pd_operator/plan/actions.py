"""What the planner asks of a shell.

A shell first stores `Plan.status`, if it differs from the one observed, on the condition that
nobody has written since. Only then does it carry out the actions, each at most once. If it dies
part-way, or an action fails, the next plan makes up for it.
"""

from dataclasses import dataclass
from typing import Literal

from pd_admin.assignments import Assignment
from pd_operator.api.names import Role, pod_name
from pd_operator.api.status import PDClusterStatus
from pd_operator.plan.blueprint import Blueprint


@dataclass(frozen=True)
class CreateWorker:
    """Create all of a worker's pods."""

    name: str
    incarnation: str
    blueprint: Blueprint
    replaces: str | None = None
    """If the worker replaces one that failed or was deleted, this is the reason why that one ended."""

    @property
    def pod_names(self) -> list[str]:
        count = self.blueprint.pool.pods_per_replica
        return [pod_name(self.name, self.incarnation, index) for index in range(count)]


@dataclass(frozen=True)
class DeletePod:
    name: str
    uid: str | None
    """This is None for a pod that was requested but never seen, and so may not exist."""
    force: bool = False
    """Whether to kill the pod at once instead of letting it drain."""


@dataclass(frozen=True)
class ScalePool:
    """Set a PDPool's `spec.replicas` to the count that the PDCluster pins."""

    role: Role
    replicas: int


@dataclass(frozen=True)
class AssignRoles:
    """Send these to every coordinator. Later plans repeat them until they are confirmed."""

    assignments: tuple[Assignment, ...]


@dataclass(frozen=True)
class LabelPod:
    """Change a pod's labels to those of the pool that its worker has moved to."""

    name: str
    role: Role
    revision: str


Action = CreateWorker | DeletePod | ScalePool | AssignRoles | LabelPod


@dataclass(frozen=True)
class Event:
    type: Literal["Normal", "Warning"]
    reason: str
    message: str


@dataclass(frozen=True)
class Plan:
    status: PDClusterStatus
    actions: list[Action]
    events: list[Event]
    wake_seconds: float
    """When to ask the coordinators and plan again, if nothing else has changed by then."""
