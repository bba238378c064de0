"""What a user asks for. The docstrings become the CRD's descriptions and the field reference."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PlainValidator, WithJsonSchema, model_validator

from pd_operator.api.engine import VLLM_RULES, Engine, check_for_vllm
from pd_operator.api.names import ROLES, Role
from pd_operator.api.scheduling import Scheduling
from pd_operator.api.schema import Rule, RuleError, Section
from pd_operator.api.speculation import Speculation

MAX_REPLICAS = 1000
MAX_OVERRIDES_BYTES, MAX_OVERRIDES_DEPTH = 16_384, 8
MAX_TEMPLATE_CHARACTERS = 32_000
"""At four bytes each, that many still fit the 128 KiB that Linux allows an environment variable."""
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


def _nests_within(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_nests_within(item, levels - 1) for item in items)


def _small_json(value: dict[str, Any]) -> dict[str, Any]:
    if not _nests_within(value, MAX_OVERRIDES_DEPTH):
        raise ValueError(f"is nested too deeply; use at most {MAX_OVERRIDES_DEPTH} levels")
    try:
        size = len(json.dumps(value, allow_nan=False, sort_keys=True))
    except (TypeError, ValueError) as error:
        raise ValueError(f"must hold only what JSON can: {error}") from None
    if size > MAX_OVERRIDES_BYTES:
        raise ValueError(f"is {size} bytes as JSON; use at most {MAX_OVERRIDES_BYTES}")
    return value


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
Origin = Annotated[
    str, Field(pattern=r"^(\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+)$", max_length=300)
]
Endpoint = Annotated[
    str, Field(pattern=r"^https?://[A-Za-z0-9._:\[\]-]+(/[!-~]*)?$", max_length=1024)
]
Device = Literal["Cpu", "Cuda"]
ToolFormat = Literal[
    "Auto",
    "None",
    "Hermes",
    "Qwen3Coder",
    "Llama",
    "Functionary",
    "Mistral",
    "MistralNemo",
    "DeepSeekV3",
    "DeepSeekV31",
    "Kimi",
    "Glm",
    "Granite",
    "Harmony",
]
CHAT_FIELDS = {"chat_template", "tool_format", "reasoning_format"}
"""The fields of `model` that only coordinators use."""


class Reference(Section):
    name: Word
    """The name of a Secret in the PDCluster's namespace."""


class KeyReference(Reference):
    key: Word
    """The key of the entry within the Secret."""


class Model(Section):
    name: ModelName
    """The model to serve, given as a Hugging Face id or as the path of a folder."""
    revision: Word | None = None
    """The Hugging Face branch, tag or commit to load. All workers are pinned to the commit that the
    first one loaded."""
    served_names: list[ModelName] = Field(default=[], max_length=64)
    """The model names that clients may use in API requests. If the list is empty, they are
    `model.name` and the PDCluster's name."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The data type of the weights, and of the KV cache unless `kvCache.dtype` says otherwise."""
    max_context_tokens: Count | None = None
    """The maximum context length, which counts the prompt and the completion (`max_model_len` in
    vLLM). If it is unset, the model's own limit applies."""
    quantize: Literal["Int8", "Int4", "Fp8"] | None = None
    """Quantizes plain weights while they load, to 8-bit or 4-bit integers or to 8-bit floats. Leave
    it unset for a checkpoint that is already quantized."""
    config_overrides: Annotated[dict[str, Any], AfterValidator(_small_json)] = {}
    """Keys that are merged into the model's `config.json`, for example to turn YaRN on
    (`hf_overrides` in vLLM). They may take up to 16,384 bytes as JSON, in up to 8 levels."""
    chat_template: (
        Annotated[str, Field(max_length=MAX_TEMPLATE_CHARACTERS, pattern=r"^[^\x00]+$")] | None
    ) = None
    """A Jinja chat template to use in place of the model's own. Changing it, or either of the two
    formats, replaces the coordinators and no worker."""
    tool_format: ToolFormat = "Auto"
    """How the model writes tool calls. `Auto` reads that from the chat template. With `None`, a
    call that the model makes by its own choice stays in the answer's text."""
    reasoning_format: Literal["Auto", "None", "Think", "Granite", "Mistral", "Harmony"] = "Auto"
    """How the model marks its reasoning. `Auto` reads that from the chat template. With `None`, the
    reasoning stays in the answer's text."""
    token_secret_ref: KeyReference | None = None
    """The Secret that holds a Hugging Face access token, for gated or private models."""
    cache_claim_name: Word | None = None
    """The name of a PersistentVolumeClaim in which downloaded models are cached."""
    volume: dict[str, Any] | None = None
    """Any Kubernetes volume source that holds the model. It is mounted read-only, and `name` is
    then a path inside it."""


class Claim(Section):
    name: Word
    """The name of an entry in the pod template's `resourceClaims`."""
    request: Word | None = None
    """The name of one request of that claim. If it is unset, the container uses all of them."""


class Resources(Section):
    requests: dict[str, Quantity] = {}
    """The resources, such as CPU and memory, that each pod is guaranteed."""
    limits: dict[str, Quantity] = {}
    """The most that each pod may use of each resource."""
    claims: list[Claim] = []
    """The resource claims that the container uses, for dynamic resource allocation (DRA)."""


class PoolRollout(Section):
    max_surge: CountOrPercent | None = None
    """How many workers above `replicas` may exist during a rolling update. It is a number, or a
    percentage that is rounded up. If it is unset, it is 1."""
    max_unavailable: CountOrPercent | None = None
    """How many workers may be unavailable during a rolling update. It is a number, or a percentage
    that is rounded down. If it is unset, it is 0, or 1 when `maxSurge` is 0."""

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
    """The number of workers. If it is set, the pool is pinned to that size. If it is unset, the
    pool starts with one worker, and `autoscaling`, `kubectl scale` or another autoscaler (HPA or
    KEDA) sets its size through the PDPool."""
    tensor_parallel: int = Field(default=1, ge=1, le=128)
    """The tensor parallel (TP) size, which is the number of ranks that each layer is split across.
    On GPUs, each rank uses one GPU."""
    pipeline_parallel: int = Field(default=1, ge=1, le=128)
    """The pipeline parallel (PP) size, which is the number of stages that the layers are divided
    into."""
    pods_per_replica: int = Field(default=1, ge=1, le=256)
    """The number of pods that one worker spans, for multi-node inference. It must divide
    `tensorParallel` × `pipelineParallel`."""
    worker_topology_key: Word | None = None
    """The key of a node label, such as a zone or a rack. The pods of one worker are placed on nodes
    that have the same value for it."""
    device: Literal["Auto", "Cpu", "Cuda"] = "Auto"
    """The device that the workers run on. `Cuda` requests one GPU for each rank. `Auto` chooses
    CUDA when `resources` request GPUs or, on a local fleet, when the machine has a GPU."""
    gpu_resource_name: str = Field(default="nvidia.com/gpu", max_length=317)
    """The name of the Kubernetes resource by which GPUs are requested. If it is empty, none is
    requested, and `template` must claim the devices."""
    kv_cache_tokens: Count | None = None
    """The size of each worker's KV cache, in tokens. If it is unset, the cache is sized from the
    free GPU memory or, on a CPU, to hold at least one full context."""
    host_cache_tokens: int = Field(default=0, ge=0, le=_INT32)
    """The size of each worker's KV cache in host memory (CPU offloading), in tokens. It keeps
    evicted prefixes and preempted requests. The value 0 turns it off."""
    max_batch_tokens: Count | None = None
    """The most tokens that one step computes (`max_num_batched_tokens` in vLLM). Chunked prefill
    splits longer prompts at this size, so a smaller value lowers the inter-token latency (ITL) of
    requests that share those steps. If it is unset, it is 8192 on a GPU and 512 on a CPU."""
    max_batch_requests: Count | None = None
    """The most requests that continuous batching puts into one step (`max_num_seqs` in vLLM). If it
    is unset, it is 256 on a GPU and 64 on a CPU."""
    rollout: PoolRollout = Field(default_factory=PoolRollout)
    """The limits of this pool's rolling updates. If they are unset, the pool surges by one worker.
    If other pods leave it no room for a minute, workers are replaced in place, one at a time,
    but the last serving pair of prefill and decode workers is kept."""
    resources: Resources = Field(default_factory=Resources)
    """The resources of each pod's engine container, or of vLLM's. They override those in
    `template`."""
    template: dict[str, Any] = {}
    """A pod template for settings such as node selectors, tolerations and variables. It is merged
    into the operator's pod as `kubectl patch` would merge it. The container is named `engine`, and
    vLLM's, if there is one, `vllm`."""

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
    """The number of coordinators. A local fleet always runs one."""
    api_key_secret_ref: KeyReference | None = None
    """The Secret that holds the API key which clients must present. On a local fleet, set the
    variable `PDCLUSTER_API_KEY` instead."""
    tenants_secret_ref: KeyReference | None = None
    """The Secret that holds the [tenants](tenants.md): a YAML list of names, API keys, weights,
    priorities and limits. A change takes effect without a restart. On a local fleet, set the
    variable `PDCLUSTER_TENANTS_FILE` instead."""
    tls_secret_ref: Reference | None = None
    """A Secret of type `kubernetes.io/tls`, with which the API port speaks HTTPS. A renewed
    certificate is served without a restart. On a local fleet, set the variables
    `PDCLUSTER_TLS_CERT_FILE` and `PDCLUSTER_TLS_KEY_FILE` instead."""
    keep_alive_seconds: Seconds = 620
    """How long an idle HTTP connection stays open. Keep it above the idle time of any load balancer
    in front, or the balancer may send a request on a connection that is just closing."""
    allowed_origins: list[Origin] = Field(default=[], max_length=64)
    """The origins whose web pages may call the API (CORS), such as `https://chat.example.com`. The
    entry `*` allows every origin."""
    max_queued_requests: Count = 1024
    """The most requests that may wait in each coordinator's queue. Beyond that, the one with
    the least claim to a place gets the error `overloaded`."""
    request_log: bool = False
    """Whether each request writes [one line of JSON](traces.md#the-request-log) to standard output. It
    has no text of a prompt or an answer."""
    otlp_endpoint: Endpoint | None = None
    """The URL of a collector that takes [traces](traces.md#traces) as OTLP over HTTP, such as
    `http://collector:4318`. The usual `OTEL_*` variables work too."""
    resources: Resources = Field(default_factory=Resources)
    """The resources of each pod's engine container. They override those in `template`."""
    template: dict[str, Any] = {}
    """A pod template for settings such as node selectors, tolerations and variables. It is merged
    into the operator's pod as `kubectl patch` would merge it. The container is named `engine`."""

    @property
    def scheme(self) -> str:
        """The API port's protocol. The admin port's is always `http`."""
        return "https" if self.tls_secret_ref else "http"


class KvCache(Section):
    block_size: int = Field(default=16, ge=1, le=1024)
    """The number of tokens in one block of the paged KV cache."""
    dtype: Literal["auto", "fp8"] = "auto"
    """The dtype of the KV cache (`kv_cache_dtype` in vLLM). `auto` is the model's. `fp8` takes half
    the memory of a 16-bit dtype and halves each KV transfer, and it changes answers slightly."""
    transport: Literal["Auto", "Nixl", "Tcp"] = "Auto"
    """The transport that transfers the KV cache from prefill workers to decode workers. `Auto`
    chooses NIXL wherever it is installed, and TCP otherwise."""
    require_rdma: bool = False
    """Whether KV transfers must use RDMA, such as InfiniBand or RoCE. If it is true, a worker never
    falls back to TCP. It fails at start instead, and names what is missing."""
    prefix_caching: bool = True
    """Whether workers reuse the KV cache of prompt prefixes that they have seen before. Prefix
    caching lowers the time to first token (TTFT) of prompts that begin alike."""
    verify_checksums: bool = False
    """Whether the bytes of every KV transfer are verified with a checksum."""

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
    """When prefill and decode run on separate workers. `Always` sends every prompt to a prefill
    worker. `Adaptive` lets a decode worker compute a prompt itself when that is cheaper."""
    max_retries: int = Field(default=0, ge=0, le=100)
    """How many times a request may resume on other workers after its worker is lost or its handoff
    fails. With 0, such a request fails."""


class Timeouts(Section):
    peer_seconds: Seconds = 3
    """How long a coordinator, a worker or a rank may send no heartbeat before it counts as lost."""
    transfer_seconds: Seconds = 10
    """How long a KV transfer may make no progress before it fails."""
    stall_seconds: Seconds = 60
    """How long a worker may finish no step before it counts as stalled and is replaced."""
    replace_seconds: Seconds = 30
    """How long a running worker may be lost to every coordinator before it is replaced."""
    startup_seconds: Seconds = 1800
    """How long a worker may take to download and load the model."""
    queue_seconds: Seconds = 60
    """How long a request may wait in the queue for a worker with capacity."""
    drain_seconds: Seconds = 120
    """How long a worker or a coordinator may take to finish its requests after SIGTERM (graceful
    shutdown). The pods' termination grace period is derived from it."""


class Rollout(Section):
    paused: bool = False
    """Whether the rolling updates of both pools and of the coordinators are paused. Failed workers
    are still replaced, and pools can still be scaled."""
    progress_deadline_seconds: Seconds = 3600
    """How long a rollout or a scale-up may go without a worker becoming ready before the
    `Progressing` condition reports `ProgressDeadlineExceeded`."""
    restarted_at: Word | None = None
    """Any change of this text replaces every worker and coordinator, in an ordinary rollout.
    `pdcluster rollout restart` sets it to the time."""


class PoolBounds(Section):
    min_replicas: Replicas = 1
    """The fewest workers. With 0, the pool keeps one worker while there are requests, and goes to
    zero after `idleSeconds` without any."""
    max_replicas: int = Field(default=8, ge=1, le=MAX_REPLICAS)
    """The most workers."""

    rules = (
        Rule(
            "!has(self.minReplicas) || !has(self.maxReplicas) || "
            "self.minReplicas <= self.maxReplicas",
            "minReplicas",
            "cannot be more than maxReplicas; lower it or raise maxReplicas",
        ),
    )

    @model_validator(mode="after")
    def _do_not_cross(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise RuleError(
                "minReplicas",
                f"{self.min_replicas} is more than maxReplicas, which is {self.max_replicas}; "
                "lower it or raise maxReplicas",
            )
        return self


class Autoscaling(Section):
    mode: Literal["Apply", "Recommend"] = "Apply"
    """`Apply` sizes the pools. `Recommend` only says, in status and Events, what it would do."""
    time_to_first_token_seconds: Seconds = 2
    """The target for a request's time to first token (TTFT), which includes its time in the queue."""
    inter_token_seconds: Seconds = 0.1
    """The target for a request's mean inter-token latency (ITL)."""
    attainment: float = Field(default=0.95, ge=0.5, le=0.9999)
    """The share of requests that should meet both targets, from 0.5 to 0.9999."""
    prefill: PoolBounds = Field(default_factory=PoolBounds)
    """The bounds on the size of the prefill pool."""
    decode: PoolBounds = Field(default_factory=PoolBounds)
    """The bounds on the size of the decode pool."""
    max_ranks: Count | None = None
    """The GPU budget, which is the most ranks that both pools may have together. Pinned pools count
    towards it. A rollout's extra workers and workers that are draining do not."""
    scale_down_seconds: Seconds = 300
    """How long a worker must have been spare before it is removed."""
    idle_seconds: Seconds = 900
    """How long there must be no request before a pool with `minReplicas: 0` goes to zero."""
    wake_seconds: Seconds = 600
    """How long a request waits for a fleet that is at zero to start."""

    def bounds(self, role: Role) -> PoolBounds:
        return self.prefill if role == "prefill" else self.decode


def _least_ranks_in_cel(role: Role) -> str:
    pool, least = f"self.{role}", f"self.autoscaling.{role}.minReplicas"
    workers = f"(has({pool}.replicas) ? {pool}.replicas : ({least} > 1 ? {least} : 1))"
    return f"{workers} * {pool}.tensorParallel * {pool}.pipelineParallel"


class PDClusterSpec(Section):
    model: Model
    """The model to serve, and where to find it."""
    engine: Engine = Field(default_factory=Engine)
    """The engine that the workers compute with."""
    image: Word | None = None
    """The container image of the workers and the coordinators. If it is unset, they keep the engine
    image that the Helm chart named when this PDCluster was created. With vLLM as the engine, it runs
    the adapter, and `engine.image` runs vLLM."""
    image_pull_secrets: list[Reference] = []
    """The Secrets that are used to pull the image from a private registry."""
    prefill: Pool = Field(default_factory=Pool)
    """The pool of prefill workers, which compute prompts and so determine the time to first token
    (TTFT)."""
    decode: Pool = Field(default_factory=Pool)
    """The pool of decode workers, which generate tokens and so determine the inter-token latency
    (ITL)."""
    coordinator: Coordinator = Field(default_factory=Coordinator)
    """The coordinators, which serve the OpenAI-compatible API and route requests to workers."""
    kv_cache: KvCache = Field(default_factory=KvCache)
    """How the KV cache is stored, reused and transferred."""
    speculation: Speculation = Field(default_factory=Speculation)
    """Speculative decoding, which generates several tokens in one step."""
    routing: Routing = Field(default_factory=Routing)
    """How requests are assigned to workers."""
    scheduling: Scheduling = Field(default_factory=Scheduling)
    """Gang scheduling of each worker's pods, with Kueue, Volcano or Coscheduling."""
    role_switching: bool = False
    """Whether a running worker moves to the other pool when one pool shrinks as the other grows, or
    when a pool has lost its last worker. It keeps its process, its weights and its prefix cache. The
    pools must be equal in all but `replicas` and `rollout`. If they are not, workers are stopped and
    started instead, and `status.roleSwitching` says why."""
    timeouts: Timeouts = Field(default_factory=Timeouts)
    """The fleet's timeouts, in seconds. Fractions of a second are allowed."""
    rollout: Rollout = Field(default_factory=Rollout)
    """The settings that apply to the rolling updates of both pools and of the coordinators."""
    autoscaling: Autoscaling | None = None
    """Latency targets, for which the operator sizes each pool whose `replicas` is unset. If it is
    unset, the operator sizes no pool. `autoscaling: {}` turns it on with the defaults."""

    rules = (
        Rule(
            "!has(self.autoscaling) || !has(self.autoscaling.maxRanks) || "
            f"self.autoscaling.maxRanks >= {' + '.join(map(_least_ranks_in_cel, ROLES))}",
            "autoscaling.maxRanks",
            "is too small for the smallest fleet, which has each pool's replicas if that is set, "
            "and otherwise its minReplicas and at least one worker; raise it",
        ),
        *VLLM_RULES,
    )

    @model_validator(mode="after")
    def _engine_can_honour_it(self) -> Self:
        if self.engine.name == "Vllm":
            check_for_vllm(self, (self.prefill.tensor_parallel, self.decode.tensor_parallel))
        return self

    @model_validator(mode="after")
    def _budget_fits_the_smallest_fleet(self) -> Self:
        budget = self.autoscaling.max_ranks if self.autoscaling else None
        pools = [(self.size_range(role)[0], self.pool(role).ranks, role) for role in ROLES]
        least = sum(workers * ranks for workers, ranks, _ in pools)
        if budget is not None and budget < least:
            parts = " and ".join(f"{workers} {role} × {ranks}" for workers, ranks, role in pools)
            raise RuleError(
                "autoscaling.maxRanks",
                f"{budget} is too small for the smallest fleet, which has {least} ranks ({parts}); "
                f"use at least {least}",
            )
        return self

    def pool(self, role: Role) -> Pool:
        return self.prefill if role == "prefill" else self.decode

    def size_range(self, role: Role) -> range:
        """The sizes that the pool may have while the fleet is awake."""
        if (pinned := self.pool(role).replicas) is not None:
            return range(pinned, pinned + 1)
        if self.autoscaling is None:
            return range(MAX_REPLICAS + 1)
        bounds = self.autoscaling.bounds(role)
        return range(max(bounds.min_replicas, 1), bounds.max_replicas + 1)

    @property
    def may_sleep(self) -> bool:
        """Whether the autoscaler may take a pool to zero."""
        autoscaling = self.autoscaling
        if autoscaling is None or autoscaling.mode != "Apply":
            return False
        return any(
            self.pool(role).replicas is None and autoscaling.bounds(role).min_replicas == 0
            for role in ROLES
        )


class PDPoolSpec(Section):
    replicas: Replicas = 1
    """The number of workers. Changing it has no lasting effect while the PDCluster sets this pool's
    `replicas`."""
