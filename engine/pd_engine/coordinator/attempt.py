"""A request, its attempts, and their routes.

An engine request has at most one attempt at a time. An attempt that has `ENDED` is remembered until
each worker that was sent a submission has replied.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

from pd_engine.protocol.errors import Failure
from pd_engine.protocol.request import EngineRequest
from pd_engine.protocol.sampling import SequenceData

if TYPE_CHECKING:
    from pd_engine.coordinator.worker import Worker


class AttemptState(Enum):
    RESERVING = auto()
    PREFILLING = auto()
    READING = auto()
    """Prefill has sent its last chunk."""
    RELEASING = auto()
    """Decode has read everything."""
    DECODING = auto()
    """After a commit, or from the start where one worker does it all."""
    ENDED = auto()


TRANSITIONS = {
    AttemptState.RESERVING: {AttemptState.PREFILLING, AttemptState.ENDED},
    AttemptState.PREFILLING: {AttemptState.READING, AttemptState.ENDED},
    AttemptState.READING: {AttemptState.RELEASING, AttemptState.ENDED},
    AttemptState.RELEASING: {AttemptState.DECODING, AttemptState.ENDED},
    AttemptState.DECODING: {AttemptState.ENDED},
    AttemptState.ENDED: set(),
}


@dataclass(slots=True, eq=False)
class Request:
    order: EngineRequest
    arrival: int
    """Its place in the queue, which it keeps when it comes back there."""
    queued_at: float
    """When its wait of `queueSeconds` began."""
    prefixes: list[int]
    """The short hashes of the prompt's blocks."""
    generated: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    retries: int = 0
    first_failure: Failure | None = None
    attempt: Attempt | None = None

    @property
    def length(self) -> int:
        return len(self.order.prompt) + len(self.generated)

    @property
    def max_length(self) -> int:
        return len(self.order.prompt) + self.order.sampling.max_tokens

    def submission(self) -> SequenceData:
        order = self.order
        return SequenceData(order.prompt, list(self.generated), order.sampling, order.cache_salt)


@dataclass(slots=True, eq=False)
class Attempt:
    id: int
    request: Request
    state: AttemptState
    decode: Worker
    """The worker that generates, whichever pool it is in."""
    prefill: Worker | None
    """None if there is no handoff."""
    blocks_read: int = 0
    exported_at: float = 0

    def move(self, state: AttemptState) -> None:
        assert state in TRANSITIONS[self.state], (self.state, state)
        self.state = state


@dataclass(slots=True)
class Route:
    """An attempt's claim on a worker. Once `submitted`, only that worker's reply frees it."""

    attempt: Attempt
    submitted: bool
    blocks: int
    tokens: int
    """With `blocks`: what it will add to the worker's load, until the worker's own status shows it."""
