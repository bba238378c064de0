"""What the coordinator's core asks its shell, or the simulator, to do."""

from enum import StrEnum
from typing import Literal, NamedTuple

from msgspec import Struct

from pd_engine.protocol.messages import ToLeader
from pd_engine.protocol.request import Ending, EngineRequest
from pd_engine.protocol.sampling import Sample


class Send(NamedTuple):
    session: int
    message: ToLeader


class Close(NamedTuple):
    """Close this connection. The core has already treated its worker as lost."""

    session: int
    reason: str


class Deliver(Struct, gc=False):
    """There is one for every token, and a `Struct` is the cheapest kind of record to make."""

    request: EngineRequest
    sample: Sample


class End(NamedTuple):
    request: EngineRequest
    ending: Ending


class Event(StrEnum):
    """What can happen to a request. Users see these values in its timeline."""

    QUEUED = "queued"
    RESERVING = "reserving"
    RESERVED = "reserved"
    PREFILLING = "prefilling"
    GENERATING = "generating"
    STARTED = "started"
    PREFILLED = "prefilled"
    """Only where prefill hands over without a first token."""
    FIRST_TOKEN = "first_token"
    RESUMED = "resumed"
    """The first token of an attempt that continues an answer."""
    TRANSFERRED = "drained"
    COMMITTED = "committed"
    REQUEUED = "requeued"
    RETRIED = "retried"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Note(NamedTuple):
    """One entry for the request's timeline."""

    request: EngineRequest
    event: Event
    worker: str | None = None
    detail: str | None = None


HandoffOutcome = Literal["committed", "aborted", "failed"]


class HandoffEnded(NamedTuple):
    """For the metrics. The size and duration are given only for a committed handoff."""

    outcome: HandoffOutcome
    bytes: int = 0
    seconds: float = 0


Effect = Send | Close | Deliver | End | Note | HandoffEnded
