"""What a shell tells the planner. Any of it may be stale, as long as it never goes back in time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pd_admin.fleet import FleetView
from pd_operator.api.names import Role
from pd_operator.api.status import PDClusterStatus, Problem


@dataclass(frozen=True, kw_only=True, slots=True)
class Exit:
    """How a pod ended."""

    code: int | None
    """None if the container never ran, as after a refusal by the kubelet."""
    reason: str = ""
    """The platform's word, such as OOMKilled or Evicted."""
    message: str = ""
    """The termination message, which the engine writes as `Cause: message`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Pod:
    """One pod of a worker, or the process that stands in for it."""

    name: str
    uid: str
    role: Role
    worker: str
    incarnation: str
    revision: str
    index: int = 0
    count: int = 1
    scheduled: bool = True
    started_at: float | None = None
    """When the engine began to run."""
    ready: bool = False
    terminating: bool = False
    waiting: Problem | None = None
    """Why it cannot run: Unschedulable, ImagePullBackOff and the like, but not ContainerCreating."""
    exit: Exit | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Coordinators:
    """The shell runs the coordinators itself. The planner only reports on them."""

    ready: int = 0
    settled: bool = False
    """All that are wanted are ready and up to date, and no old one is left."""
    outdated: bool = False
    """Some run, or would start, with other settings than the spec's."""
    problem: Problem | None = None
    answers: Sequence[FleetView | None] = ()
    """Each one's /admin/fleet, or None for its silence."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Observed:
    name: str
    uid: str
    generation: int
    status: PDClusterStatus = field(default_factory=PDClusterStatus)
    endpoint: str | None = None
    pods: Sequence[Pod] = ()
    coordinators: Coordinators = Coordinators()
    pool_replicas: Mapping[Role, int] = field(default_factory=dict)
    """The `spec.replicas` of each PDPool that exists."""
    engine_images: Mapping[str, str] = field(default_factory=dict)
    """The chart's images for Cpu and Cuda. A local fleet has none."""
    refusals: Mapping[str, str] = field(default_factory=dict)
    """By incarnation, why a pod could not be created: a quota, say, or an invalid template."""
