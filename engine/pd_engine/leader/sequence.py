"""One attempt, as one worker sees it."""

from dataclasses import dataclass, field
from enum import Enum, auto

from pd_engine.protocol.sampling import Sampling, SequenceData


class SequenceKind(Enum):
    EXPORT = auto()
    """Compute the prompt and token 1, for decode to read."""
    IMPORT = auto()
    """Read the prompt's KV from prefill. A commit makes it `LOCAL`."""
    LOCAL = auto()
    """Compute whatever is missing, and decode to the end."""


class SequenceState(Enum):
    WAITING = auto()
    """For blocks. It holds none."""
    COPYING = auto()
    """Its blocks are being saved to the host, or restored from it."""
    READING = auto()
    TRANSFERRED = auto()
    """Every read has landed. Only prefill's word is missing."""
    RUNNING = auto()
    EXPORTED = auto()
    """Computed, and held for decode's reads."""
    ENDED = auto()
    """It has had its `Reply`."""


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
    """For its first admission. After that, None: a preempted sequence waits as long as it takes."""
    exported_tokens: int = 0
    """Of an export: the tokens that decode has, or that a planned chunk will bring."""
    state: SequenceState = SequenceState.WAITING
    number: int = 0
    block_table: list[int] = field(default_factory=list)
    computed_tokens: int = 0
    scheduled_tokens: int = 0
    published_blocks: int = 0
    sent_blocks: int = 0
    steps_in_flight: int = 0
    hashes: list[bytes] = field(default_factory=list)
    tokens: list[int] = field(init=False)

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
        """All that the sampling rank needs in order to go on from here."""
        prompt = self.data.prompt
        return SequenceData(prompt, self.tokens[len(prompt) :], self.sampling)
