"""What the HTTP layer needs from the coordinator behind it. Call it on the event loop only."""

from dataclasses import dataclass
from typing import Protocol

from pd_admin.fleet import FleetView
from pd_admin.timeline import TimelineView
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.request import Ending, EngineRequest
from pd_engine.protocol.sampling import Sample


@dataclass(frozen=True, slots=True)
class ServedModel:
    """The revision of a model that a new request should use."""

    fingerprint: str
    assets: Assets
    context_tokens: int
    """The most that prompt and answer may add up to: the model's limit, or a worker's pool."""


class TokenSink(Protocol):
    """Takes one order's tokens, then exactly one ending. It must not block, nor call back."""

    def token(self, sample: Sample, cached_tokens: int) -> None:
        """A stop token is delivered too. `cached_tokens` is how much of the prompt a cache had."""

    def end(self, ending: Ending) -> None:
        """A finish reason comes in the same turn of the loop as the last token."""


class CoordinatorInterface(Protocol):
    def model_names(self) -> list[str]: ...

    def require_room(self) -> None:
        """Raises `overloaded` if the queue is full. Asked first, so that a refusal costs little."""

    async def model(self, name: str | None) -> ServedModel:
        """Raises `RequestError`: `model_not_found`, or `no_capacity` after waiting in vain."""

    def submit(self, order: EngineRequest, sink: TokenSink) -> None:
        """Never raises. A refusal goes to the sink, perhaps before this returns."""

    def cancel(self, order: EngineRequest) -> None:
        """The sink hears nothing more. Harmless if the order has ended."""

    def answered(self, request_id: str, code: str) -> None:
        """Once for each completion request, refused ones too: `ok`, `cancelled` or an error code."""

    def can_serve(self) -> bool:
        """For `/health` on the API port."""

    def is_ready(self) -> bool:
        """For `/ready` on the admin port, which is the pod's readiness probe."""

    def fleet(self) -> FleetView:
        """For `/admin/fleet`."""

    def timeline(self, request_id: str) -> TimelineView | None:
        """For `/admin/requests/{id}`."""

    def slowest(self, count: int) -> list[TimelineView]:
        """For `/admin/requests?slowest=N`."""

    def metrics(self) -> bytes:
        """For `/metrics`, in Prometheus's text format."""
