"""What a shell tells the planner. It may be stale, but never older than what it last reported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pd_admin.fleet import FleetView
from pd_operator.api.names import Role
from pd_operator.api.status import PDClusterStatus, Problem


@dataclass(frozen=True, kw_only=True, slots=True)
class Exit:
    """How a pod ended."""

    code: int | None
    """This is None if the container never ran, as when the kubelet refused the pod."""
    reason: str = ""
    """The reason that Kubernetes gives, such as OOMKilled or Evicted."""
    message: str = ""
    """The termination message, which the engine writes as `Cause: message`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Pod:
    """One pod of a worker or, on a local fleet, the process that takes its place."""

    name: str
    uid: str
    role: Role
    worker: str
    incarnation: str
    revision: str
    index: int = 0
    count: int = 1
    scheduled: bool = True
    cordoned: bool = False
    """Whether its node is marked unschedulable, as it is before a drain."""
    started_at: float | None = None
    """When the engine began to run."""
    ready: bool = False
    terminating: bool = False
    waiting: Problem | None = None
    """Why the pod cannot run, such as Unschedulable or ImagePullBackOff. ContainerCreating is not
    one."""
    exit: Exit | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Coordinators:
    """The shell runs the coordinators itself. The planner only reports on them."""

    ready: int = 0
    settled: bool = False
    """Whether all wanted coordinators are ready and up to date, and no old one is left."""
    outdated: bool = False
    """Whether any coordinator runs, or would start, with settings other than the spec's."""
    problem: Problem | None = None
    answers: Sequence[FleetView | None] = ()
    """Each coordinator's /admin/fleet, or None if it did not answer."""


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
    """Why a worker's pod could not be created, such as a quota, by the worker's incarnation."""
    retries: Mapping[str, str] = field(default_factory=dict)
    """The same for a failure that may pass, after which the shell tries again by itself."""
