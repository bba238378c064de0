"""What the operator reports. It is also the operator's only memory, so a restart loses nothing."""

from enum import StrEnum
from typing import Literal

from pydantic import Field

from pd_admin.document import Document
from pd_admin.fleet import WorkerWarning
from pd_operator.api.names import Role
from pd_operator.api.schema import Time

ConditionType = Literal["Available", "Ready", "Progressing", "Degraded"]

DecisionCause = Literal[
    "Load",
    "ScaleDownDelay",
    "MinReplicas",
    "MaxReplicas",
    "MaxRanks",
    "Rebalanced",
    "TargetUnreachable",
    "NoFigures",
    "Pinned",
    "ScaledByHand",
    "Asleep",
    "Woken",
]


class Condition(Document):
    type: ConditionType
    """`Available` means that requests can be served. `Ready` means that everything is as specified.
    `Progressing` means that a rollout or scaling is under way. `Degraded` means that something is
    failing, or that a worker has a warning."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause as one word, for programs to match."""
    message: str = ""
    """The cause in plain words."""
    last_transition_time: Time
    """When `status` last changed."""
    observed_generation: int = 0
    """The generation of the spec that it describes."""


class WorkerState(StrEnum):
    CREATING = "Creating"
    """The worker's pods were requested, and not all of them have been seen yet."""
    STARTING = "Starting"
    JOINING = "Joining"
    """The worker has loaded the model, but not every coordinator knows it in this pool's role yet."""
    READY = "Ready"
    LOST = "Lost"
    FAILED = "Failed"
    """The worker is in its back-off. Pods that have exited are kept meanwhile, for their logs."""
    DRAINING = "Draining"
    STOPPING = "Stopping"
    """The worker's pods are being deleted by force."""


class Problem(Document):
    reason: str
    """The cause as one word, for programs to match."""
    message: str
    """The cause in plain words."""
    exit_code: int | None = None
    """The exit code of the process that failed."""


class Worker(Document):
    name: str
    """The worker's name. The replacement of a failed worker takes the same name, and a worker
    that switches roles keeps it."""
    incarnation: str
    """The id of this run of the worker. It is never reused."""
    revision: str
    """The hash of the spec that the worker runs."""
    assignment: int = 0
    """The number of times that the worker has been moved between the pools."""
    pods: int = 1
    """The number of pods that the worker spans."""
    scheduled_pods: int = 0
    """The number of those pods that have a node."""
    state: WorkerState
    """The worker's stage in its life cycle."""
    since: Time
    """When the worker entered that state. While it is starting, this is when a pod of it was last
    scheduled."""
    fingerprint: str | None = None
    """A hash of the weights, tokenizer and KV format. A prefill worker and a decode worker can pair
    only if their fingerprints are equal."""
    kernels: str | None = None
    """The name of the kernels that run the model on this worker."""
    warnings: list[WorkerWarning] = []
    """What makes the worker serve more slowly than it should. A warning makes the cluster `Degraded`,
    but the worker stays ready and is not replaced. In each pool, only the first 10 workers
    with warnings keep their messages."""
    problem: Problem | None = None
    """What keeps the worker's pods from running."""
    failures: int = 0
    """The number of incarnations in a row that have failed."""
    last_failure: Problem | None = None
    """Why the latest of those incarnations failed."""
    retry_at: Time | None = None
    """When a failed worker will be started again. It is unset if only a change of the spec can
    help."""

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
    """The number of workers that the spec or the PDPool asks for."""
    replicas: int = 0
    """The number of workers that exist, not counting those that are draining or stopping."""
    ready_replicas: int = 0
    """The number of workers that take requests."""
    updated_replicas: int = 0
    """The number of workers that run `revision`."""
    draining_replicas: int = 0
    """The number of workers that are draining or stopping."""
    revision: str = ""
    """The hash of the spec fields that this pool's workers depend on."""
    device: str | None = None
    """The device that the workers run on, `Cpu` or `Cuda`."""
    image: str | None = None
    """The container image of the workers that run `revision`."""
    in_place: bool = False
    """Whether this rollout found no node for an extra worker, and so replaces workers in place."""
    stable_blueprint: str | None = None
    """The worker settings of the last revision that rolled out completely. During a rollout, failed
    workers of that revision are recreated from them."""
    incarnations: int = 0
    """The number of workers ever created. It keeps incarnations unique even if the clock jumps."""
    workers: list[Worker] = []
    """The pool's workers. Each is recorded here before its pods are created or deleted."""


class PoolDecision(Document):
    desired_replicas: int
    """The size that the autoscaler chose for the pool. In the mode `Recommend` it is not applied."""
    cause: str
    """What decided the size, as one word for programs to match. docs/autoscaling.md lists them."""
    reason: str
    """Why, in one sentence with its figures."""
    busy_workers: float | None = None
    """How many workers the offered load would keep fully busy. It is unset without figures."""
    startup_seconds: int | None = None
    """How long the pool's workers have lately taken to start, which is how far it looks ahead."""


class AutoscalingStatus(Document):
    prefill: PoolDecision
    """The decision for the prefill pool."""
    decode: PoolDecision
    """The decision for the decode pool."""
    attainment: float | None = None
    """The share of the requests of the last two minutes that met both targets. Refused and failed
    requests count as misses. It is unset if there were no requests."""
    asleep: bool = False
    """Whether the pools are at their `minReplicas` because there was no request for `idleSeconds`."""

    def pool(self, role: Role) -> PoolDecision:
        return self.prefill if role == "prefill" else self.decode


class RoleSwitchingStatus(Document):
    possible: bool
    """Whether a change of the pools' sizes would now move workers between them."""
    reason: str
    """The cause as one word: `PoolsMatch`, `PoolsDiffer`, `RollingOut` or `NotSupported`."""
    message: str
    """The cause in plain words."""


class SpecHistory(Document):
    generation: int
    """The generation of the spec that `current` was taken from."""
    current: str
    """The fields of the spec that a rollout applies, as JSON."""
    complete: bool = False
    """Whether `current` has served, with no pod of an earlier spec left."""
    previous: str | None = None
    """The same of the last spec before it that had, or else of the one just before it."""
    previous_complete: bool = False
    """Whether `previous` had."""
    previous_model_revision: str | None = None
    """The commit of the model that `previous` served, which an undo goes back to."""


class PDClusterStatus(Document):
    observed_generation: int = 0
    """The generation of the spec that this status describes."""
    endpoint: str | None = None
    """The base URL of the OpenAI-compatible API."""
    model_revision: str | None = None
    """The commit that the first worker loaded, and that every later one is told to load."""
    model_source: str | None = None
    """A hash of the model fields that `modelRevision` belongs to."""
    engine_images: dict[str, str] = {}
    """The Helm chart's engine image for each device, as it was when this PDCluster was created."""
    kv_transport: str | None = None
    """The KV transport that the workers report, `Nixl` or `Tcp`."""
    changed_at: Time | None = None
    """When the work that `Progressing` reports began. It is unset when no work is under way."""
    first_available_at: Time | None = None
    """When the operator first saw that requests could be served."""
    history: SpecHistory | None = None
    """What `pdcluster rollout undo` goes back to."""
    prefill: PoolStatus = Field(default_factory=PoolStatus)
    """The status of the prefill pool."""
    decode: PoolStatus = Field(default_factory=PoolStatus)
    """The status of the decode pool."""
    autoscaling: AutoscalingStatus | None = None
    """What the autoscaler decided, and why. It is unset if `spec.autoscaling` is."""
    role_switching: RoleSwitchingStatus | None = None
    """Whether workers can switch roles. It is unset unless `spec.roleSwitching` is true."""
    conditions: list[Condition] = []
    """The conditions `Available`, `Ready`, `Progressing` and `Degraded`."""

    def pool(self, role: Role) -> PoolStatus:
        return self.prefill if role == "prefill" else self.decode

    def condition(self, kind: ConditionType) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    def holds(self, kind: ConditionType) -> bool:
        condition = self.condition(kind)
        return condition is not None and condition.status == "True"


class PDPoolStatus(Document):
    replicas: int = 0
    """The number of workers that exist, not counting those that are draining or stopping."""
    ready_replicas: int = 0
    """The number of workers that take requests."""
    selector: str = ""
    """A label selector that matches one pod of each worker."""
    pinned: bool = False
    """Whether the PDCluster sets this pool's `replicas`, so that scaling it has no lasting effect."""
