"""One attempt, as one worker sees it."""

from dataclasses import dataclass, field
from enum import Enum, auto

from pd_engine.protocol.sampling import Sampling, Submission


class Kind(Enum):
    EXPORT = auto()
    """Compute the prompt and token 1, for decode to read."""
    IMPORT = auto()
    """Read the prompt's KV from prefill. A commit makes it `LOCAL`."""
    LOCAL = auto()
    """Compute whatever is missing, and decode to the end."""


class Stage(Enum):
    WAITING = auto()
    """For blocks. It holds none."""
    COPYING = auto()
    """Its blocks are being saved to the host, or restored from it."""
    READING = auto()
    DRAINED = auto()
    """Every read has landed. Only prefill's word is missing."""
    RUNNING = auto()
    EXPORTED = auto()
    """Computed, and held for decode's reads."""
    ENDED = auto()
    """It has had its `Reply`."""


TRANSITIONS = {
    Stage.WAITING: {Stage.COPYING, Stage.READING, Stage.RUNNING, Stage.ENDED},
    Stage.COPYING: {Stage.READING, Stage.RUNNING, Stage.ENDED},
    Stage.READING: {Stage.DRAINED, Stage.ENDED},
    Stage.DRAINED: {Stage.RUNNING, Stage.ENDED},
    Stage.RUNNING: {Stage.EXPORTED, Stage.WAITING, Stage.ENDED},
    Stage.EXPORTED: {Stage.ENDED},
    Stage.ENDED: set(),
}


@dataclass(slots=True)
class Tenancy:
    """A sequence's stay in device memory. Preemption ends one, and readmission begins another."""

    number: int
    """Its name in the ledger and on the ranks."""
    blocks: list[int]
    computed: int
    """Tokens whose KV is in `blocks` and can be trusted."""
    planned: int = 0
    """Tokens whose KV will be there once the steps that are out have run."""
    published: int = 0
    """Leading blocks that have been offered to the cache."""
    told: int = 0
    """Leading blocks that the ranks know of."""
    steps_out: int = 0


@dataclass(slots=True, eq=False)
class Sequence:
    session: int
    attempt: int
    kind: Kind
    submission: Submission
    deadline: float | None
    """For its first admission. After that, None: a preempted sequence waits as long as it takes."""
    exported: int = 0
    """Of an export: the tokens that decode has, or that a planned chunk will bring."""
    stage: Stage = Stage.WAITING
    tenancy: Tenancy | None = None
    hashes: list[bytes] = field(default_factory=list)
    tokens: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.tokens = self.submission.prompt + self.submission.generated

    @property
    def sampling(self) -> Sampling:
        return self.submission.sampling

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.submission.prompt)

    @property
    def longest(self) -> int:
        """The most tokens that it can come to have on this worker."""
        if self.kind is Kind.EXPORT:
            return len(self.tokens)
        return len(self.submission.prompt) + self.sampling.max_tokens

    @property
    def held(self) -> Tenancy:
        assert self.tenancy is not None
        return self.tenancy

    def move(self, stage: Stage) -> None:
        assert stage in TRANSITIONS[self.stage], (self.stage, stage)
        self.stage = stage

    def resubmission(self) -> Submission:
        """All that the sampling rank needs in order to go on from here."""
        prompt = self.submission.prompt
        return Submission(prompt, self.tokens[len(prompt) :], self.sampling)
