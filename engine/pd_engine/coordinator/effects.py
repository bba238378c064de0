"""What the coordinator's core wants done. The shell, or the simulator, does it."""

from enum import StrEnum
from typing import Literal, NamedTuple

from pd_engine.protocol.messages import ToLeader
from pd_engine.protocol.request import Ending, EngineRequest
from pd_engine.protocol.sampling import Sample


class Send(NamedTuple):
    session: int
    message: ToLeader


class Close(NamedTuple):
    """The core has already dropped the session."""

    session: int
    reason: str


class Deliver(NamedTuple):
    order: EngineRequest
    sample: Sample
    cached_tokens: int


class End(NamedTuple):
    order: EngineRequest
    ending: Ending


class Event(StrEnum):
    QUEUED = "queued"
    RESERVING = "reserving"
    RESERVED = "reserved"
    PREFILLING = "prefilling"
    GENERATING = "generating"
    STARTED = "started"
    FIRST_TOKEN = "first_token"
    TRANSFERRED = "drained"
    COMMITTED = "committed"
    REQUEUED = "requeued"
    RETRIED = "retried"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Note(NamedTuple):
    """A line for the request's timeline."""

    order: EngineRequest
    event: Event
    worker: str | None = None
    detail: str | None = None


HandoffOutcome = Literal["committed", "aborted", "failed"]


class HandoffEnded(NamedTuple):
    outcome: HandoffOutcome
    bytes: int = 0
    seconds: float = 0


Effect = Send | Close | Deliver | End | Note | HandoffEnded
