"""What a user asks for. The docstrings become the CRD's descriptions and the field reference."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from pd_operator.api.names import Role
from pd_operator.api.schema import Rule, RuleError, Section

MAX_REPLICAS = 1000
_INT32 = 2**31 - 1


def _int_or_string(pattern: str, expected: str) -> tuple[PlainValidator, WithJsonSchema]:
    def check(value: object) -> object:
        if type(value) is int and value >= 0:
            return value
        if isinstance(value, str) and re.fullmatch(pattern, value):
            return value
        raise ValueError(f"{value!r} is not {expected}")

    schema = {"x-kubernetes-int-or-string": True, "pattern": pattern, "minimum": 0}
    return PlainValidator(check), WithJsonSchema(schema)


_COUNT_OR_PERCENT = _int_or_string(
    r"^(100|[1-9]?[0-9])%$", 'a number of workers, or a percentage such as "25%"'
)
_QUANTITY = _int_or_string(
    r"^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$",
    'a quantity such as 2, "0.5", 500m or 16Gi',
)

CountOrPercent = Annotated[int | str, *_COUNT_OR_PERCENT]
Quantity = Annotated[int | str, *_QUANTITY]
Count = Annotated[int, Field(ge=1, le=_INT32)]
Replicas = Annotated[int, Field(ge=0, le=MAX_REPLICAS)]
Seconds = Annotated[float, Field(gt=0, le=7 * 24 * 3600)]
Word = Annotated[str, Field(pattern=r"^[^ \t\r\n]+$", max_length=1024)]
ModelName = Annotated[str, Field(pattern=r"^[^,]+$", max_length=1024)]
Device = Literal["Cpu", "Cuda"]


class Reference(Section):
    name: Word
    """The Secret's name, in the PDCluster's namespace."""


class KeyReference(Reference):
    key: Word
    """The key within the Secret."""


class Model(Section):
    name: ModelName
    """A Hugging Face id, or the path of a folder."""
    revision: Word | None = None
    """A branch, tag or commit. Workers are pinned to the commit that the first one loaded."""
    served_names: list[ModelName] = Field(default=[], max_length=64)
    """The API's model names. If empty, `model.name` and the cluster's name."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type of the weights and the KV cache."""
    max_context_tokens: Count | None = None
    """The longest prompt plus completion. If unset, the model's own limit."""
    token_secret_ref: KeyReference | None = None
    """A Hugging Face token."""
    cache_claim_name: Word | None = None
    """A PersistentVolumeClaim for downloads."""
    volume: dict[str, Any] | None = None
    """Any volume source, mounted read-only. `name` is then a path inside it."""


class Claim(Section):
    name: Word
    """An entry of the pod template's `resourceClaims`."""
    request: Word | None = None
    """One request of that claim. If unset, all of them."""


class Resources(Section):
    requests: dict[str, Quantity] = {}
    """What each pod is guaranteed."""
    limits: dict[str, Quantity] = {}
    """The most that each pod may use."""
    claims: list[Claim] = []
    """The resource claims that the container uses."""


class PoolRollout(Section):
    max_surge: CountOrPercent | None = None
    """Workers above `replicas` during a rollout: a number, or a percentage rounded up. If unset, 1."""
    max_unavailable: CountOrPercent | None = None
    """Workers that may be missing during a rollout: a number, or a percentage rounded down.
    If unset, 0, or 1 when `maxSurge` is 0."""

    rules = (
        Rule(
            "!(has(self.maxSurge) && string(self.maxSurge) in ['0', '0%'] && "
            "has(self.maxUnavailable) && string(self.maxUnavailable) in ['0', '0%'])",
            "maxUnavailable",
            "cannot be 0 when maxSurge is 0, or no worker could ever be replaced; raise one of them",
        ),
    )

    @model_validator(mode="after")
    def _allows_progress(self) -> Self:
        if self.max_surge in (0, "0%") and self.max_unavailable in (0, "0%"):
            raise RuleError(self.rules[0].field, self.rules[0].message)
        return self


class Pool(Section):
    replicas: Replicas | None = None
    """Workers. If set, the count is pinned. If unset, it starts at 1 and the PDPool owns it."""
    tensor_parallel: int = Field(default=1, ge=1, le=128)
    """Ranks that share each layer."""
    pipeline_parallel: int = Field(default=1, ge=1, le=128)
    """Stages that the layers are divided into."""
    pods_per_replica: int = Field(default=1, ge=1, le=256)
    """Pods that one worker spans. It must divide `tensorParallel` × `pipelineParallel`."""
    worker_topology_key: Word | None = None
    """A node label. The pods of one worker go to nodes that share its value."""
    device: Literal["Auto", "Cpu", "Cuda"] = "Auto"
    """`Cuda` asks for one GPU a rank. `Auto` is CUDA when `resources` ask for GPUs or, on a local
    fleet, when the machine has one."""
    gpu_resource_name: str = Field(default="nvidia.com/gpu", max_length=317)
    """The resource to ask for. If empty, none is asked for, and the template claims the devices."""
    kv_cache_tokens: Count | None = None
    """A worker's KV cache. If unset, sized from free GPU memory or, on a CPU, to at least one
    full context."""
    host_cache_tokens: int = Field(default=0, ge=0, le=_INT32)
    """Host memory for evicted prefixes and preempted requests."""
    max_batch_tokens: Count | None = None
    """The most tokens in one step. If unset, chosen by device."""
    max_batch_requests: Count | None = None
    """The most requests in one step. If unset, chosen by device."""
    rollout: PoolRollout = Field(default_factory=PoolRollout)
    """If unset, the pool surges by one worker. If that one stays unschedulable for a minute, workers
    are replaced in place, one at a time, but never the last serving pair."""
    resources: Resources = Field(default_factory=Resources)
    """Of each pod's engine container. They win over `template`."""
    template: dict[str, Any] = {}
    """A pod template, merged as `kubectl patch` would. Its container is named `engine`."""

    rules = (
        Rule(
            "!has(self.podsPerReplica) || self.podsPerReplica < 1 || "
            "(self.tensorParallel * self.pipelineParallel) % self.podsPerReplica == 0",
            "podsPerReplica",
            "must divide tensorParallel × pipelineParallel",
        ),
    )

    @model_validator(mode="after")
    def _pods_share_the_ranks_equally(self) -> Self:
        if self.ranks % self.pods_per_replica:
            *first, last = (str(n) for n in range(1, self.ranks + 1) if self.ranks % n == 0)
            raise RuleError(
                "podsPerReplica",
                f"{self.pods_per_replica} does not divide {self.ranks} rank{'s' if first else ''} "
                f"(tensorParallel {self.tensor_parallel} × pipelineParallel {self.pipeline_parallel}); "
                f"use {', '.join(first) + ' or ' if first else ''}{last}",
            )
        return self

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def ranks_per_pod(self) -> int:
        return self.ranks // self.pods_per_replica

    @property
    def kubernetes_device(self) -> Device:
        if self.device != "Auto":
            return self.device
        asked = (self.resources.requests | self.resources.limits).get(self.gpu_resource_name, 0)
        return "Cpu" if asked in (0, "0") else "Cuda"


class Coordinator(Section):
    replicas: Replicas = 2
    """Coordinators. A local fleet runs one."""
    api_key_secret_ref: KeyReference | None = None
    """The key that clients must present. On a local fleet, set the variable `PDCLUSTER_API_KEY`."""
    max_queued_requests: Count = 1024
    """Requests that may wait at each coordinator. Any more get `overloaded`."""
    resources: Resources = Field(default_factory=Resources)
    """Of each pod's engine container. They win over `template`."""
    template: dict[str, Any] = {}
    """A pod template, merged as `kubectl patch` would. Its container is named `engine`."""


class KvCache(Section):
    block_size: int = Field(default=16, ge=1, le=1024)
    """Tokens in one block."""
    transport: Literal["Auto", "Nixl", "Tcp"] = "Auto"
    """What moves KV between workers. `Auto` is NIXL wherever it is installed."""
    require_rdma: bool = False
    """Never fall back to TCP: fail at start, naming what is missing."""
    prefix_caching: bool = True
    """Reuse the KV of prompt prefixes that were seen before."""
    verify_checksums: bool = False
    """Check the bytes of every transfer."""

    rules = (
        Rule(
            "!(has(self.requireRdma) && self.requireRdma && self.transport == 'Tcp')",
            "requireRdma",
            "cannot be true when transport is Tcp; use transport Auto or Nixl",
        ),
    )

    @model_validator(mode="after")
    def _rdma_needs_nixl(self) -> Self:
        if self.require_rdma and self.transport == "Tcp":
            raise RuleError(self.rules[0].field, self.rules[0].message)
        return self


class Routing(Section):
    disaggregation: Literal["Always", "Adaptive"] = "Always"
    """`Adaptive` lets a decode worker prefill for itself when that is cheaper."""
    max_retries: int = Field(default=0, ge=0, le=100)
    """How often a request may resume elsewhere after its worker is lost. With 0 it fails."""


class Timeouts(Section):
    peer_seconds: Seconds = 3
    """Silence before a peer is lost."""
    transfer_seconds: Seconds = 10
    """One KV read."""
    stall_seconds: Seconds = 60
    """One step."""
    replace_seconds: Seconds = 30
    """A worker that is running, but lost to every coordinator for this long, is replaced."""
    startup_seconds: Seconds = 1800
    """Download and load."""
    queue_seconds: Seconds = 60
    """A request's wait for room."""
    drain_seconds: Seconds = 120
    """Finishing streams after SIGTERM. The pods' grace period follows from it."""


class Rollout(Section):
    paused: bool = False
    """Holds the pools' and the coordinators' rollouts where they are. Healing and scaling go on."""
    progress_deadline_seconds: Seconds = 3600
    """With no worker becoming ready for this long, `Progressing` says `ProgressDeadlineExceeded`."""


class PDClusterSpec(Section):
    model: Model
    """What to serve."""
    image: Word | None = None
    """The engine image. If unset, pinned to the chart's engine image at creation."""
    image_pull_secrets: list[Reference] = []
    """Secrets for pulling the image."""
    prefill: Pool = Field(default_factory=Pool)
    """The workers that compute prompts."""
    decode: Pool = Field(default_factory=Pool)
    """The workers that generate."""
    coordinator: Coordinator = Field(default_factory=Coordinator)
    """The servers that take requests and route them."""
    kv_cache: KvCache = Field(default_factory=KvCache)
    """How KV is kept and moved."""
    routing: Routing = Field(default_factory=Routing)
    """How requests find workers."""
    timeouts: Timeouts = Field(default_factory=Timeouts)
    """Deadlines. Fractions of a second are allowed."""
    rollout: Rollout = Field(default_factory=Rollout)
    """Controls the rollouts of both pools and of the coordinators."""

    def pool(self, role: Role) -> Pool:
        return self.prefill if role == "prefill" else self.decode


class PDPoolSpec(Section):
    replicas: Replicas = 1
    """Workers. It has no lasting effect while the PDCluster sets this pool's `replicas`."""
