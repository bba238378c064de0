"""One try at running a request on particular workers.

A request has one attempt at a time, and gets another when it is retried or handed back.
"""

from dataclasses import dataclass
from enum import Enum, auto

from pd_engine.coordinator.worker import Worker
from pd_engine.protocol.request import EngineRequest


class AttemptState(Enum):
    RESERVING = auto()
    """The decode worker has been asked to reserve blocks."""
    PREFILLING = auto()
    """The prefill worker is computing the prompt, and decode reads each chunk that it finishes."""
    READING = auto()
    """Prefill has sent its last chunk, and decode is still reading."""
    RELEASING = auto()
    """Decode has read everything, and prefill has been asked to confirm and release its blocks."""
    DECODING = auto()
    """The handoff is committed. An attempt without a handoff starts in this state."""
    ENDED = auto()
    """The request has finished, failed, been cancelled or gone back to the queue."""


TRANSITIONS = {
    AttemptState.RESERVING: {AttemptState.PREFILLING, AttemptState.ENDED},
    AttemptState.PREFILLING: {AttemptState.READING, AttemptState.ENDED},
    AttemptState.READING: {AttemptState.RELEASING, AttemptState.ENDED},
    AttemptState.RELEASING: {AttemptState.DECODING, AttemptState.ENDED},
    AttemptState.DECODING: {AttemptState.ENDED},
    AttemptState.ENDED: set(),
}


@dataclass(slots=True, eq=False)
class Attempt:
    id: int
    request: EngineRequest
    state: AttemptState
    decode: Worker
    """The worker that generates. For a request of one token it may be in the prefill pool."""
    prefill: Worker | None
    """None if there is no handoff."""
    first_token: int = -1
    """The one that prefill sampled, if it did."""
    has_delivered: bool = False
    blocks_read: int = 0
    exported_at: float = 0
    """When prefill's last chunk arrived."""

    @property
    def workers(self) -> tuple[Worker, ...]:
        return (self.decode, self.prefill) if self.prefill else (self.decode,)

    def move(self, state: AttemptState) -> None:
        assert state in TRANSITIONS[self.state], (self.state, state)
        self.state = state
