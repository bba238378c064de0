"""What a dialect provides: a way from its body to a request, and one from events to its answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar, runtime_checkable

from pd_engine.api.dialects.body import QueuedBody
from pd_engine.api.errors import ErrorEncoder
from pd_engine.api.events import Event, UsageEvent
from pd_engine.api.request import GenerationRequest
from pd_engine.api.text.tokenizer import Tokenizer
from pd_engine.protocol.errors import Failure

BodyT = TypeVar("BodyT", bound=QueuedBody)


class Encoder(Protocol):
    """Writes one answer, either as server-sent events or whole."""

    def chunk(self, choice: int, events: list[Event]) -> bytes:
        """Encodes what one token added to a stream. It runs on the event loop, so it must be quick."""

    def end_stream(self, usage: UsageEvent) -> bytes:
        """Encodes what follows the last chunk."""

    def fail_stream(self, failure: Failure) -> bytes:
        """Encodes the end of a stream that failed after its headers were sent."""

    def whole(self, choices: list[list[Event]], usage: UsageEvent) -> bytes:
        """Encodes an answer that is not streamed, from all the events of each choice."""


@runtime_checkable
class Fingerprinted(Protocol):
    """An encoder whose API has a field that says what replied."""

    def set_fingerprint(self, system_fingerprint: str) -> None:
        """Is called before anything is encoded."""


@dataclass(frozen=True, kw_only=True)
class Dialect(Generic[BodyT]):
    """`to_request`, `encoder` and `Encoder.whole` are called in a thread, and may be slow."""

    body_type: type[BodyT]
    to_request: Callable[[BodyT], GenerationRequest]
    """Raises `RequestError` if the body's fields contradict each other."""
    encoder: Callable[[BodyT, str, str, Tokenizer], Encoder]
    """Takes the body, the answer's id, the model's name and its tokenizer."""
    encode_error: ErrorEncoder
    id_prefix: str
    """An answer's id is this followed by the request's id."""
    answer_type: type
    """The msgspec type of a whole answer, for the OpenAPI document."""
    error_type: type
    """The same for an error."""
