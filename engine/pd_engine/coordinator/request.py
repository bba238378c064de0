"""A request, its attempts, and their routes.

A request here is one `Order`. It has at most one attempt at a time. An attempt that its request has
left lives on, `ABANDONED`, until each worker that was sent a submission has replied.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

from pd_engine.protocol.errors import Failure
from pd_engine.protocol.orders import Order
from pd_engine.protocol.sampling import Submission

if TYPE_CHECKING:
    from pd_engine.coordinator.worker import Worker


class Stage(Enum):
    RESERVING = auto()
    PREFILLING = auto()
    READING = auto()
    """Prefill has sent its last chunk."""
    RELEASING = auto()
    """Decode has read everything."""
    DECODING = auto()
    """After a commit, or from the start where one worker does it all."""
    ABANDONED = auto()


TRANSITIONS = {
    Stage.RESERVING: {Stage.PREFILLING, Stage.ABANDONED},
    Stage.PREFILLING: {Stage.READING, Stage.ABANDONED},
    Stage.READING: {Stage.RELEASING, Stage.ABANDONED},
    Stage.RELEASING: {Stage.DECODING, Stage.ABANDONED},
    Stage.DECODING: {Stage.ABANDONED},
    Stage.ABANDONED: set(),
}


@dataclass(slots=True, eq=False)
class Request:
    order: Order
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
    def longest(self) -> int:
        return len(self.order.prompt) + self.order.sampling.max_tokens

    def submission(self) -> Submission:
        order = self.order
        return Submission(order.prompt, list(self.generated), order.sampling, order.cache_salt)


@dataclass(slots=True, eq=False)
class Attempt:
    id: int
    request: Request
    stage: Stage
    decode: Worker
    """The worker that generates, whichever pool it is in."""
    prefill: Worker | None
    """None if there is no handoff."""
    blocks_read: int = 0
    exported_at: float = 0

    def move(self, stage: Stage) -> None:
        assert stage in TRANSITIONS[self.stage], (self.stage, stage)
        self.stage = stage


@dataclass(slots=True)
class Route:
    """An attempt's claim on a worker. Once `submitted`, only that worker's reply frees it."""

    attempt: Attempt
    submitted: bool
    blocks: int
    tokens: int
    """With `blocks`: what it will add to the worker's load, until the worker's own status shows it."""
