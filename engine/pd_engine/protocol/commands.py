"""The messages between a leader and its ranks: the leader sends commands, and the ranks send reports.

A worker starts with `Joined`, `Load`, `Loaded`, `Allocate` and `Allocated`. After that every rank
gets the same commands, and answers each numbered one with exactly one report of the same number.
Steps run in the order sent, and so do copies, but the two run beside each other: a step waits only for
an earlier copy that uses one of its new blocks. A `Read` starts at once, beside both, and no step waits
for a `Compile`.
"""

import msgspec

from pd_engine.protocol.assets import Assets
from pd_engine.protocol.errors import Cause, Failure, WarningReason
from pd_engine.protocol.messages import Stage
from pd_engine.protocol.sampling import Sample, SequenceData
from pd_engine.protocol.topology import Geometry, Source


class RankMessage(msgspec.Struct, frozen=True, tag=True):
    pass


class Load(RankMessage, frozen=True):
    """Tells the ranks to meet at rank 0's `torch.distributed` store, and to load the weights."""

    store: str


class Allocate(RankMessage, frozen=True):
    blocks: int
    host_blocks: int


class Slice(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One sequence's part of a step, which computes the KV of `tokens` from position `start` on."""

    sequence: int
    """The sequence's number. One that was preempted comes back under a new number."""
    start: int
    tokens: list[int]
    """If empty, the step computes the token that this sequence sampled last, which the leader does
    not know yet because it schedules ahead. That happens only without pipeline parallelism."""
    new_blocks: list[int]
    """Blocks to append to the ranks' copy of the sequence's block table."""
    sample: bool
    digest: list[int] = []
    """Blocks to checksum once the step has run."""
    proposals: list[int] = []
    """Guesses at the tokens after `tokens`, which the step computes too, and verifies."""
    draft: int = 0
    """How many tokens the draft model is to propose, after those that this step samples."""

    @property
    def speculates(self) -> bool:
        """Then the leader sends the sequence's next slice only once this step has ended."""
        return bool(self.proposals or self.draft)


class Step(RankMessage, frozen=True):
    number: int
    slices: list[Slice]
    admitted: dict[int, SequenceData] = {}
    """Sequences that are new to the ranks. No sequence number is admitted twice."""
    retired: list[int] = []
    """Sequences to forget. A step may do only this, and have no slices."""


class Copy(RankMessage, frozen=True):
    """Moves blocks between the device and host slots: first every offload, then every restore."""

    number: int
    offloads: list[tuple[int, int]]
    """Pairs of a device block and the host slot to save it in."""
    restores: list[tuple[int, int]]
    """Pairs of a host slot and the device block to restore it to."""


class Compile(RankMessage, frozen=True):
    """The sampling rank compiles a grammar beside its steps, and keeps it until told to forget it."""

    number: int
    grammar: str
    forgotten: list[str] = []


class Read(RankMessage, frozen=True):
    """Each rank reads its own shard of whole blocks from the source's ranks."""

    number: int
    source: str
    """The incarnation of an earlier `AddSource`."""
    source_blocks: list[int]
    blocks: list[int]
    digests: list[list[bytes]] = []
    """Checksums by block and then by source rank. If given, what was read is checked against them."""


class AddSource(RankMessage, frozen=True):
    source: Source


class ForgetSource(RankMessage, frozen=True):
    """Sent only while no read from that source is in flight."""

    incarnation: str


class Exit(RankMessage, frozen=True):
    """The worker is ending. A rank exits at once, without destroying its transport."""


class Joined(RankMessage, frozen=True):
    incarnation: str
    rank: int
    pid: int
    pod: str
    node: str
    store: str = ""
    """The `host:port` of the `torch.distributed` store. Only rank 0 of several has one."""


class Progressed(RankMessage, frozen=True):
    """How far a rank has come with starting."""

    stage: Stage
    share: float | None = None


class ModelFacts(msgspec.Struct, frozen=True):
    fingerprint: str
    """A hash of the weights, config, tokenizer files and dtype. It does not depend on the sharding."""
    revision: str
    """The Hugging Face commit that was loaded; empty for a folder."""
    geometry: Geometry
    context_tokens: int
    weight_format: str = ""


class Loaded(RankMessage, frozen=True):
    model: ModelFacts
    gpu: str | None
    blocks: int
    """What `kv_cache_tokens` asks for or, if that is unset, what this rank has room for."""
    assets: Assets | None = None
    """Only rank 0 sends these."""


class Allocated(RankMessage, frozen=True):
    transport: str
    endpoint: bytes
    kernels: str = ""
    """The name of the kernels that will serve, such as `triton` or `torch`."""


class StepEnded(RankMessage, frozen=True):
    """The step's KV is in memory, where another worker's read would see it."""

    number: int
    seconds: float = 0
    samples: dict[int, Sample] = {}
    """By sequence, from the sampling rank."""
    failures: dict[int, Failure] = {}
    """Sequences that could not be sampled, such as one with a bad grammar. The rest go on."""
    digests: dict[int, list[bytes]] = {}
    """By sequence, a checksum for each block in its `Slice.digest`."""
    accepted: dict[int, list[Sample]] = {}
    """By sequence, the proposals that the model drew too. They come before the one in `samples`."""
    drafted: dict[int, list[int]] = {}
    draft_seconds: float = 0
    """The part of `seconds` that went into `drafted`."""


class CopyEnded(RankMessage, frozen=True):
    number: int
    ok: bool


class CompileEnded(RankMessage, frozen=True):
    """A bad grammar is compiled too. Each of its sequences fails when it is first sampled."""

    number: int


class ReadEnded(RankMessage, frozen=True):
    """Whether the read failed or not, it can write no more bytes, so its blocks may be reused."""

    number: int
    failure: Failure | None = None


class DrainAsked(RankMessage, frozen=True):
    """This rank's pod got SIGTERM."""


class Warned(RankMessage, frozen=True):
    """Something is wrong, but the rank goes on. It may send this at any time after `Joined`."""

    reason: WarningReason
    message: str


class Failed(RankMessage, frozen=True):
    """Says why a rank is about to exit."""

    cause: Cause
    message: str


Command = Load | Allocate | Step | Copy | Compile | Read | AddSource | ForgetSource | Exit
Report = (
    Joined
    | Progressed
    | Loaded
    | Allocated
    | StepEnded
    | CopyEnded
    | CompileEnded
    | ReadEnded
    | DrainAsked
    | Warned
    | Failed
)
