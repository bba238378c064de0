"""What the API needs from the coordinator behind it. Call it on the event loop only."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from pd_admin.assignments import SignedAssignments
from pd_admin.fleet import FleetView
from pd_admin.timeline import TimelineView
from pd_engine.api.origin import Origin
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.request import Ending, EngineRequest
from pd_engine.protocol.sampling import Sample
from pd_engine.protocol.tenant import Tenant


@dataclass(frozen=True, slots=True)
class ServedModel:
    """The revision of a model that a new request should use."""

    fingerprint: str
    assets: Assets
    context_tokens: int
    """The most tokens that prompt and answer may add up to, given the model and the KV caches."""


class TokenSink(Protocol):
    """Takes one choice's tokens, then exactly one ending. It must not block or call the coordinator."""

    def token(self, sample: Sample, cached_tokens: int) -> None:
        """A stop token is delivered too. `cached_tokens` is how much of the prompt a cache had."""

    def end(self, ending: Ending) -> None:
        """A finish reason comes in the same turn of the loop as the last token."""


class CoordinatorInterface(Protocol):
    def model_names(self) -> list[str]: ...

    def arrived(self, request_id: str, origin: Origin) -> None:
        """Begins the timeline of a generation request. `answered` ends it."""

    def prepared(self, model: str, answer_id: str, choices: Sequence[EngineRequest]) -> None:
        """Records what the request has turned out to ask for, before its choices are submitted."""

    def admit(self, request_id: str, tenant: Tenant) -> None:
        """Raises `overloaded` if the tenant is at its limit, or if the queue has no place for it.

        It comes before the body is read, so that a refusal costs little.
        """

    def require_room(self, tenant: Tenant, priority: int) -> None:
        """Checks the queue again, once the request's priority is known."""

    async def model(self, name: str | None) -> ServedModel:
        """Raises `model_not_found`, or `no_capacity` if no worker became ready in time."""

    def served_models(self) -> list[ServedModel]:
        """The ones that take new requests now."""

    def submit(self, request: EngineRequest, sink: TokenSink) -> None:
        """Never raises: a refusal goes to the sink. Submit a request's choices in one go."""

    def cancel(self, request: EngineRequest) -> None:
        """The sink is not called again. It is harmless if the request has already ended."""

    def answered(self, request_id: str, code: str) -> None:
        """Records how a generation request ended: `ok`, `cancelled` or an error code.

        It is called exactly once for each such request, including one that was refused.
        """

    def tenants_changed(self, names: Collection[str], problem: str | None) -> None:
        """Records the tenants in force, and what is wrong with their file, if anything."""

    def gateway_metrics(self) -> bytes:
        """For `/metrics` on the API port."""

    def assign(self, signed: SignedAssignments) -> None:
        """For `/admin/assignments`. Raises `invalid_api_key` if the signature is wrong."""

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

    def failed(self, count: int) -> list[TimelineView]:
        """For `/admin/requests?failed=N`."""

    def metrics(self) -> bytes:
        """For `/metrics`, in Prometheus's text format."""
