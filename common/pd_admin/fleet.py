"""The answer to `GET /admin/fleet`: the workers and requests that one coordinator knows of."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from pd_admin.document import Document
from pd_admin.load import LoadView

FLEET_PATH = "/admin/fleet"

MAX_WARNINGS = 4
MAX_TENANTS = 20
MAX_NAME_CHARACTERS = 64
MAX_MESSAGE_CHARACTERS = 1000


def _shortened_to(limit: int) -> AfterValidator:
    """Long text is cut rather than refused, because a refusal would hide the whole fleet."""
    return AfterValidator(lambda text: text if len(text) <= limit else f"{text[: limit - 1]}…")


class BlockCounts(Document):
    """The blocks of a KV cache. The last four counts add up to `total`."""

    total: int = 0
    free: int = 0
    cached: int = 0
    """Blocks that no request uses, which are kept for prefix caching."""
    held: int = 0
    quarantined: int = 0
    """Blocks that an aborted KV transfer may still write to."""


class PodPlacement(Document):
    name: str = ""
    node: str = ""
    gpus: list[str] = Field(default_factory=list)


class WorkerWarning(Document):
    """Something that makes a worker serve more slowly than it should."""

    reason: Annotated[str, _shortened_to(MAX_NAME_CHARACTERS)]
    """The cause as one word, such as `KernelFallback` or `SlowKvTransport`."""
    message: Annotated[str, _shortened_to(MAX_MESSAGE_CHARACTERS)] = ""
    """The cause and the way out, as plain text that the worker wrote."""


class SpeculationView(Document):
    """The counts are of the tokens that the worker has proposed since it started."""

    method: Annotated[str, _shortened_to(MAX_NAME_CHARACTERS)]
    accepted_tokens: int = 0
    rejected_tokens: int = 0


class RejoinView(Document):
    """A worker whose session ended, and that came back without a restart."""

    times: int
    seconds: float
    """How long ago it last came back."""
    reason: Annotated[str, _shortened_to(MAX_MESSAGE_CHARACTERS)]
    """Why it was lost that time."""


class WorkerView(Document):
    """One worker. What depends on its model is None or empty until the worker has loaded it."""

    name: str
    incarnation: str
    role: Literal["prefill", "decode"]
    """The worker's present role, which need not be the one in its name."""
    can_switch: bool = False
    """Whether both the worker and this coordinator can follow an assignment to the other role."""
    assignment: int = 0
    """The number of the last assignment that the worker followed."""
    state: str
    """`Starting`, `Ready`, `Draining` or `Lost`. A later release may add states."""
    revision: str = ""
    transport: str | None = None
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    pid: int = 0
    """The process id of the worker's leader."""
    rank_pids: list[int] = Field(default_factory=list)
    pods: list[PodPlacement] = Field(default_factory=list)
    routes: int = 0
    """The number of this coordinator's requests that the worker has."""
    blocks: BlockCounts = Field(default_factory=BlockCounts)
    host_blocks: BlockCounts = Field(default_factory=BlockCounts)
    fingerprint: str | None = None
    model_revision: str | None = None
    served_names: list[str] = Field(default_factory=list)
    device: str | None = None
    block_size: int | None = None
    waiting: int = 0
    """The number of requests in the worker's own queue."""
    busy_ratio: float = 0
    lost_seconds: float | None = None
    lost_reason: str | None = None
    rejoined: RejoinView | None = None
    stage: Annotated[str, _shortened_to(MAX_NAME_CHARACTERS)] | None = None
    """What a starting worker is doing, as one word such as `Downloading` or `Loading`."""
    progress: float | None = None
    """How much of that stage is done, from 0 to 1, if that is known."""
    engine: Annotated[str, _shortened_to(MAX_NAME_CHARACTERS)] | None = None
    """`Native`, or vLLM and its version."""
    kernels: Annotated[str, _shortened_to(MAX_NAME_CHARACTERS)] | None = None
    """The name of the kernels that run the model. It is None or empty from release 0.1.0."""
    weight_format: Annotated[str, _shortened_to(MAX_MESSAGE_CHARACTERS)] | None = None
    """How the weights are stored, as `pd-engine inspect` names it."""
    speculation: SpeculationView | None = None
    warnings: Annotated[
        list[WorkerWarning], AfterValidator(lambda warnings: warnings[:MAX_WARNINGS])
    ] = Field(default_factory=list)


class RequestCounts(Document):
    queued: int = 0
    active: int = 0


class WaitingCounts(Document):
    """The queued requests, counted by the pool that has no capacity for them."""

    prefill: int = 0
    decode: int = 0


class TenantView(Document):
    """All but `openRequests` count from the coordinator's start."""

    name: str
    open_requests: int = 0
    requests: int = 0
    """Those that have ended, however they did."""
    overloaded: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


class FleetView(Document):
    """`FleetView.model_validate_json` raises a ValueError for an answer that is not one."""

    cluster: str = ""
    pid: int = 0
    """The coordinator's process id."""
    dashboard_port: int | None = None
    """On a local fleet, the port at which `pdcluster status` can ask the operator."""
    uptime_seconds: float = 0
    draining: bool = False
    can_serve: bool = False
    asleep: bool = False
    """Whether the fleet is scaled to zero or waking, so that requests wait for `wakeSeconds`."""
    tenants_problem: Annotated[str, _shortened_to(MAX_MESSAGE_CHARACTERS)] | None = None
    """What is wrong with the tenants file, while the last good one is still in force."""
    tenants: list[TenantView] = Field(default_factory=list)
    """The `MAX_TENANTS` busiest. It is empty without a tenants file."""
    requests: RequestCounts = Field(default_factory=RequestCounts)
    waiting: WaitingCounts = Field(default_factory=WaitingCounts)
    load: LoadView | None = None
    """It is None from release 0.1.0."""
    workers: list[WorkerView]
    """This has no default, so that some other server's JSON is not taken for an empty fleet."""
