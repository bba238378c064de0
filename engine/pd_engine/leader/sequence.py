"""A sequence is one attempt at a request, as the worker that runs it sees it."""

from dataclasses import dataclass, field
from enum import Enum, auto

from pd_engine.leader.proposers import Proposer
from pd_engine.protocol.sampling import Sampling, SequenceData


@dataclass(slots=True, eq=False)
class SharedBlocks:
    """The whole blocks of a prompt that several choices of one request have."""

    data: SequenceData
    """That of the first choice to come."""
    hashes: list[bytes]


class SequenceKind(Enum):
    EXPORT = auto()
    """Computes the prompt and the first token, and holds the KV for a decode worker to read."""
    IMPORT = auto()
    """Reads the prompt's KV from a prefill worker. It becomes `LOCAL` when it is committed."""
    LOCAL = auto()
    """Computes whatever KV it lacks, and decodes to the end."""


class SequenceState(Enum):
    WAITING = auto()
    """It has no blocks, because it is new or was preempted."""
    COPYING = auto()
    """Its blocks are being saved to the host, or restored from it."""
    READING = auto()
    """Its blocks are reserved, and each chunk is read into them as prefill finishes it."""
    TRANSFERRED = auto()
    """Every read has succeeded, and it is waiting for `Commit`."""
    RUNNING = auto()
    EXPORTED = auto()
    """Its KV is computed, and is held until decode has read it."""
    ENDED = auto()
    """Its `Reply` has been sent. It keeps its blocks until its last step in flight has ended."""


TRANSITIONS = {
    SequenceState.WAITING: {
        SequenceState.COPYING,
        SequenceState.READING,
        SequenceState.RUNNING,
        SequenceState.ENDED,
    },
    SequenceState.COPYING: {SequenceState.READING, SequenceState.RUNNING, SequenceState.ENDED},
    SequenceState.READING: {SequenceState.TRANSFERRED, SequenceState.ENDED},
    SequenceState.TRANSFERRED: {SequenceState.RUNNING, SequenceState.ENDED},
    SequenceState.RUNNING: {SequenceState.EXPORTED, SequenceState.WAITING, SequenceState.ENDED},
    SequenceState.EXPORTED: {SequenceState.ENDED},
    SequenceState.ENDED: set(),
}


@dataclass(slots=True, eq=False)
class Sequence:
    session: int
    attempt: int
    kind: SequenceKind
    data: SequenceData
    deadline: float | None
    """When it fails if it has not started. None once it has, so a preempted one waits without limit."""
    exported_tokens: int = 0
    """For an export, the tokens that decode has cached or that a scheduled chunk covers."""
    state: SequenceState = SequenceState.WAITING
    tokens: list[int] = field(init=False)
    """The prompt, and then what has been generated."""
    hashes: list[bytes] = field(default_factory=list)
    """The hashes of its whole blocks, as far as they have been needed."""
    shared: SharedBlocks | None = None
    proposer: Proposer | None = None

    number: int = 0
    """Identifies it to the ledger and the ranks. It gets a new one each time it is admitted."""
    block_table: list[int] = field(default_factory=list)
    """Empty while it is not admitted."""
    computed_tokens: int = 0
    """The leading tokens whose KV is in its blocks and can be trusted."""
    scheduled_tokens: int = 0
    """The leading tokens whose KV will be there once the steps in flight have run."""
    published_blocks: int = 0
    """The leading blocks that have been offered to the prefix cache."""
    sent_blocks: int = 0
    """The leading blocks that the ranks have been told about."""
    steps_in_flight: int = 0

    def __post_init__(self) -> None:
        self.tokens = self.data.prompt + self.data.generated

    @property
    def sampling(self) -> Sampling:
        return self.data.sampling

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.data.prompt)

    @property
    def max_length(self) -> int:
        """The most tokens that it can come to have on this worker."""
        if self.kind is SequenceKind.EXPORT:
            return len(self.tokens)
        return len(self.data.prompt) + self.sampling.max_tokens

    def assign_blocks(self, number: int, blocks: list[int], computed: int) -> None:
        self.number, self.block_table, self.computed_tokens = number, blocks, computed

    def clear_blocks(self) -> None:
        self.block_table = []
        self.computed_tokens = self.scheduled_tokens = 0
        self.published_blocks = self.sent_blocks = 0

    def move(self, state: SequenceState) -> None:
        assert state in TRANSITIONS[self.state], (self.state, state)
        self.state = state

    def current_data(self) -> SequenceData:
        """Everything that the ranks need to continue the sequence from here."""
        prompt = self.data.prompt
        return SequenceData(prompt, self.tokens[len(prompt) :], self.sampling)
