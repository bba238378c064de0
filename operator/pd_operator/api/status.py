"""What the operator reports. It is also the operator's only memory, so a restart loses nothing."""

from enum import StrEnum
from typing import Literal

from pydantic import Field

from pd_admin.document import Document
from pd_admin.fleet import WorkerWarning
from pd_operator.api.names import Role
from pd_operator.api.schema import Time

ConditionType = Literal["Available", "Ready", "Progressing", "Degraded"]


class Condition(Document):
    type: ConditionType
    """Available: can serve. Ready: all as specified. Progressing: getting there. Degraded: a fault."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """The cause, in one word."""
    message: str = ""
    """The cause, in plain words."""
    last_transition_time: Time
    """When `status` last changed."""
    observed_generation: int = 0
    """The generation of the spec that it describes."""


class WorkerState(StrEnum):
    CREATING = "Creating"
    """Its pods were asked for, and not all have been seen yet."""
    STARTING = "Starting"
    JOINING = "Joining"
    """It has loaded, and not every coordinator has heard from it yet."""
    READY = "Ready"
    LOST = "Lost"
    FAILED = "Failed"
    """Waiting out its back-off. Pods that have exited stay until then, for their logs."""
    DRAINING = "Draining"
    STOPPING = "Stopping"
    """Being killed."""


class Problem(Document):
    reason: str
    """The cause, in one word."""
    message: str
    """The cause, in plain words."""
    exit_code: int | None = None
    """Of the process that failed."""


class Worker(Document):
    name: str
    """A failed worker's replacement takes its name."""
    incarnation: str
    """Never reused."""
    revision: str
    """The hash of the spec that it runs."""
    pods: int = 1
    """How many pods it spans."""
    scheduled_pods: int = 0
    """How many of them have a node."""
    state: WorkerState
    """Where it is in its life."""
    since: Time
    """When it entered that state or, while it starts, last had a pod scheduled."""
    fingerprint: str | None = None
    """Workers pair only when their fingerprints agree."""
    kernels: str | None = None
    """The name of the kernels that run the model on this worker."""
    warnings: list[WorkerWarning] = []
    """What makes the worker serve more slowly than it should. A warning makes the cluster `Degraded`,
    but the worker stays ready and is not replaced. In each pool, only the first 10 workers
    with warnings keep their messages."""
    problem: Problem | None = None
    """What keeps its pods from running."""
    failures: int = 0
    """How many incarnations in a row have failed."""
    last_failure: Problem | None = None
    """Why the latest of them failed."""
    retry_at: Time | None = None
    """When a failed worker is tried again. Unset if only a change of spec can help."""

    @property
    def leaving(self) -> bool:
        return self.state in (WorkerState.DRAINING, WorkerState.STOPPING)

    @property
    def ready(self) -> bool:
        return self.state is WorkerState.READY

    @property
    def served(self) -> bool:
        return self.state in (WorkerState.READY, WorkerState.LOST)


class PoolStatus(Document):
    desired_replicas: int = 1
    """Workers asked for, by the spec or through the PDPool."""
    replicas: int = 0
    """Workers that exist, apart from those that are leaving."""
    ready_replicas: int = 0
    """Workers that take requests."""
    updated_replicas: int = 0
    """Workers at `revision`."""
    draining_replicas: int = 0
    """Workers that are leaving."""
    revision: str = ""
    """The hash of the spec fields that this pool's workers depend on."""
    device: str | None = None
    """Cpu or Cuda."""
    image: str | None = None
    """The image that workers at `revision` run."""
    in_place: bool = False
    """Whether this rollout found no room to surge, and replaces workers in place."""
    stable_blueprint: str | None = None
    """The last revision that rolled out, from which old workers are healed during a rollout."""
    incarnations: int = 0
    """Workers ever created, so that no two share an incarnation, whatever the clock does."""
    workers: list[Worker] = []
    """Every worker, recorded before its pods are created or deleted."""


class PDClusterStatus(Document):
    observed_generation: int = 0
    """The generation of the spec that this status describes."""
    endpoint: str | None = None
    """The API's base URL."""
    model_revision: str | None = None
    """The commit that the first worker loaded, and that every later one is told to load."""
    model_source: str | None = None
    """A hash of the model fields that `modelRevision` belongs to."""
    engine_images: dict[str, str] = {}
    """The chart's engine images, by device, when this PDCluster was created."""
    kv_transport: str | None = None
    """Nixl or Tcp, as observed."""
    changed_at: Time | None = None
    """When the work that `Progressing` reports began. Unset when there is none."""
    prefill: PoolStatus = Field(default_factory=PoolStatus)
    """The prefill pool."""
    decode: PoolStatus = Field(default_factory=PoolStatus)
    """The decode pool."""
    conditions: list[Condition] = []
    """Available, Ready, Progressing and Degraded."""

    def pool(self, role: Role) -> PoolStatus:
        return self.prefill if role == "prefill" else self.decode

    def condition(self, kind: ConditionType) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    def holds(self, kind: ConditionType) -> bool:
        condition = self.condition(kind)
        return condition is not None and condition.status == "True"


class PDPoolStatus(Document):
    replicas: int = 0
    """Workers that exist, apart from those that are leaving."""
    ready_replicas: int = 0
    """Workers that take requests."""
    selector: str = ""
    """A label selector that matches one pod of each worker."""
    pinned: bool = False
    """Whether the PDCluster sets this pool's `replicas`, so that scaling it has no lasting effect."""
