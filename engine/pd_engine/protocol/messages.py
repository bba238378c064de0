"""The messages between a coordinator and a leader. docs/architecture.md draws the handoff.

`Reserve`, `Prefill` and `Generate` are called submissions, because each starts a sequence on a
worker. Unless the session ends first, every submission gets exactly one `Reply`, and every `Reserve`
also gets exactly one `TransferEnded`.

Different releases talk to each other during an upgrade. So tags and field names on the wire never
change, even where the Python name has, and a new field needs a default.
"""

from enum import StrEnum

import msgspec
from msgspec import field

from pd_engine.protocol.assets import Assets
from pd_engine.protocol.errors import Failure
from pd_engine.protocol.sampling import Sample, SequenceData
from pd_engine.protocol.topology import Role, Shape, Source

VERSION = 1
"""Part of the fingerprint. Raise it when two workers could no longer hand KV to each other."""

STEP_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class SessionMessage(msgspec.Struct, frozen=True, tag=True):
    pass


class Hello(SessionMessage, frozen=True, kw_only=True):
    """A leader's first words, even while its ranks are still loading.

    It is sent again after each switch of role. A coordinator that knows nothing of switches then ends
    the session, and learns the new role from the next one.
    """

    name: str
    incarnation: str
    role: Role
    shape: Shape
    revision: str = ""
    pid: int = 0
    can_switch: bool = False
    """Whether it understands `Assign`."""
    assignment: int = 0
    """The number of the last `Assign` that it followed."""


class PodInfo(msgspec.Struct, frozen=True):
    name: str
    node: str
    gpus: list[str]


class Offer(SessionMessage, frozen=True, kw_only=True):
    """Says what the worker serves, once all of its ranks have loaded."""

    source: Source
    names: list[str]
    context_tokens: int
    block_size: int
    block_bytes: int
    batch_tokens: int
    max_sequences: int = field(name="seats")
    """The most sequences that it holds at once."""
    prefix_caching: bool
    model_revision: str = ""
    transport: str = ""
    engine: str = "Native"
    """Only for people to read. What a worker can do, it says by its other fields and its type."""
    kernels: str = ""
    weight_format: str = ""
    speculation: str = ""
    """The method, if there is one."""
    rank_pids: list[int] = []
    pods: list[PodInfo] = []
    shares_prompts: bool = False
    """Whether it understands `SequenceData.shared_prompt` and `Unshare`."""


class TicketOffer(Offer, frozen=True, kw_only=True):
    """The offer of a worker whose handoffs go by `Ticket`.

    It has a tag of its own, so that a coordinator that would drop tickets cannot accept it.
    """


class BlockCounts(msgspec.Struct, frozen=True):
    total: int = 0
    free: int = 0
    cached: int = 0
    held: int = 0
    quarantined: int = 0


class WorkerWarning(msgspec.Struct, frozen=True):
    reason: str
    """A `WarningReason`, typed as a string so that a newer worker may send a newer one."""
    message: str


class Stage(StrEnum):
    """What a starting worker does, in order."""

    GATHERING = "Gathering"
    """Its ranks are starting, and connecting to the leader."""
    PREPARING = "Preparing"
    DOWNLOADING = "Downloading"
    CHECKING = "Checking"
    LOADING = "Loading"
    WARMING = "Warming"
    LAUNCHING = "Launching"
    """Another program computes, and tells nothing of how far it has come."""


class Status(SessionMessage, frozen=True, kw_only=True):
    """Sent whenever it changes, ahead of the replies that go with the change."""

    blocks: BlockCounts = BlockCounts()
    host_blocks: BlockCounts = BlockCounts()
    spare_blocks: int = field(name="room", default=0)
    """The blocks that would be left for new sequences if all the waiting ones were admitted."""
    spare_sequences: int = field(name="seats", default=0)
    """How many more sequences it could take."""
    waiting: int = 0
    backlog: int = 0
    """Prompt tokens that it has yet to compute."""
    draining: bool = False
    warnings: tuple[WorkerWarning, ...] = ()
    stage: str = ""
    """A `Stage`, until the worker's `Offer`. A newer worker may send a newer one."""
    progress: float | None = None
    """How much of the stage is done, from 0 to 1."""


class StepMeans(msgspec.Struct, frozen=True, array_like=True):
    """The recent steps of one `step_class`. `pd_admin.load.StepTime` describes the fields."""

    prompts: bool
    steps: int
    tokens: float
    attended: float
    seconds: float


def step_class(prompts: bool, tokens: float, attended: float) -> tuple[bool, int, int]:
    """Steps of one class differ by less than twofold in their tokens and in their mean context."""
    return prompts, int(tokens).bit_length(), int(attended / max(tokens, 1)).bit_length()


class Totals(SessionMessage, frozen=True, kw_only=True):
    """Counts since the worker started, so that every coordinator's metrics show the same values."""

    preemptions: int = 0
    prompt_tokens: int = 0
    """The prompt tokens that this worker computed itself."""
    step_counts: list[int] = []
    """A histogram of step times: one count for each of `STEP_BUCKETS`, and one for longer steps."""
    step_seconds: float = 0
    busy_ratio: float = 0
    """The share of the last few seconds in which a step was running."""
    steps: tuple[StepMeans, ...] = ()
    accepted_tokens: int = 0
    rejected_tokens: int = 0
    """Of those that speculation proposed."""
    prompt_rate: float = 0
    """The prompt tokens a second in its recent full steps, or 0 if it has had none."""


class CacheUpdate(SessionMessage, frozen=True, tag="CacheNews"):
    """The blocks that entered and left the prefix cache, by `hashing.short`. It only guides routing."""

    gained: list[int]
    lost: list[int]


class AssetsWanted(SessionMessage, frozen=True):
    pass


class AssetsGiven(SessionMessage, frozen=True):
    assets: Assets


class Introduce(SessionMessage, frozen=True):
    """Tells decode how to reach a prefill worker, before the first `Reserve` that names it."""

    source: Source


class Forget(SessionMessage, frozen=True):
    """No `Reserve` on this session will name that source again, unless it is introduced anew."""

    incarnation: str


class Goodbye(SessionMessage, frozen=True):
    """Tells a draining leader that all its replies have arrived, and that no submission will follow."""


class Assign(SessionMessage, frozen=True):
    """Take new work in this role from now on, unless you have followed a higher number already."""

    number: int
    role: Role
    revision: str


class Reserve(SessionMessage, frozen=True):
    """Asks decode to reserve blocks for the KV that the prefill incarnation `source` will compute."""

    attempt: int
    data: SequenceData = field(name="submission")
    source: str


class Reserved(SessionMessage, frozen=True):
    """Decode holds the blocks, and already has the KV of the first `cached_tokens`."""

    attempt: int
    cached_tokens: int


class Prefill(SessionMessage, frozen=True):
    """Asks prefill to compute the sequence's KV, and to export it from token `export_from` on."""

    attempt: int
    data: SequenceData = field(name="submission")
    export_from: int


class Generate(SessionMessage, frozen=True):
    """Asks for the whole answer with no handoff. Prefill accepts this only for a single token."""

    attempt: int
    data: SequenceData = field(name="submission")


class Started(SessionMessage, frozen=True):
    """A `Prefill` or a `Generate` has its blocks, and will compute all but `cached_tokens`."""

    attempt: int
    cached_tokens: int


class ExportSummary(msgspec.Struct, frozen=True):
    """What prefill says that it computed, for decode to check against what it reserved."""

    fingerprint: str
    token_hash: bytes


class Ticket(msgspec.Struct, frozen=True):
    """Lets another worker's engine fetch a whole export by itself, and generate the first token too."""

    content: bytes
    """Only the engine knows its format."""
    seconds: float
    """How long decode may take over it. The export is not held for ever."""
    lease_seconds: float = 0
    """The whole of the export's lease. During a rollout, decode's own setting may differ."""


class Chunk(SessionMessage, frozen=True):
    """Tokens `start` to `end` lie in these blocks, and every rank has finished writing them."""

    attempt: int
    start: int
    end: int
    blocks: list[int]
    digests: list[list[bytes]] = []
    summary: ExportSummary | None = field(name="seal", default=None)
    """Only the last chunk has this and `sample`, which is the first generated token."""
    sample: Sample | None = None
    ticket: Ticket | None = None
    """In place of `blocks` and `sample`. Decode gets it even after an abort, to free the export."""


class TransferEnded(SessionMessage, frozen=True, tag="Drained"):
    """No read for this attempt is in flight on any rank. `complete` says that all the KV arrived.

    The tag on the wire is fixed for compatibility, and has nothing to do with draining a worker.
    """

    attempt: int
    complete: bool


class Release(SessionMessage, frozen=True):
    """Tells prefill that decode has read everything. Prefill releases the blocks, and replies."""

    attempt: int


class Commit(SessionMessage, frozen=True):
    """Tells decode that prefill held its blocks throughout, so it may decode from `token` on."""

    attempt: int
    token: int
    """After a `Ticket` it is -1, since decode has sampled the first token itself."""


class Tokens(SessionMessage, frozen=True):
    samples: list[tuple[int, Sample]]
    """What one step sampled, each with its attempt. With speculation an attempt may have several."""


class Abort(SessionMessage, frozen=True):
    attempt: int


class Unshare(SessionMessage, frozen=True):
    """Every choice with this `SequenceData.shared_prompt` has ended."""

    shared_prompt: int


class ReplyOutcome(StrEnum):
    DONE = "done"
    """The answer is complete or, for a `Prefill`, the blocks were held until `Release`."""
    ABORTED = "aborted"
    DRAINING = "draining"
    """Take it elsewhere: the worker is draining or has switched roles. This is no retry."""
    FAILED = "failed"


class Reply(SessionMessage, frozen=True):
    attempt: int
    outcome: ReplyOutcome
    failure: Failure | None = None


ToLeader = (
    AssetsWanted
    | Introduce
    | Forget
    | Goodbye
    | Assign
    | Reserve
    | Prefill
    | Generate
    | Chunk
    | Release
    | Commit
    | Abort
    | Unshare
)
ToCoordinator = (
    Hello
    | Offer
    | TicketOffer
    | Status
    | Totals
    | CacheUpdate
    | AssetsGiven
    | Reserved
    | Started
    | Chunk
    | TransferEnded
    | Tokens
    | Reply
)
