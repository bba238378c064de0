"""The requests that a coordinator owes an answer: their queue, their tokens, their one ending."""

from bisect import insort

from pd_engine.coordinator.attempt import Request
from pd_engine.coordinator.cohort import Cohort
from pd_engine.coordinator.effects import Deliver, Effect, End, Event, Note
from pd_engine.coordinator.membership import Membership
from pd_engine.protocol import hashing
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.request import Ending, EngineRequest
from pd_engine.protocol.sampling import FinishReason, Sample
from pd_engine.settings import CoordinatorSettings

ROUTED_BLOCKS = 2048
"""Hashing runs on the loop, so routing looks no further into a prompt than this."""

RETRIABLE = {
    Code.WORKER_LOST,
    Code.KV_TRANSFER_FAILED,
    Code.KV_TRANSFER_TIMEOUT,
    Code.KV_HANDOFF_MISMATCH,
}


class RequestTable:
    def __init__(
        self, effects: list[Effect], membership: Membership, settings: CoordinatorSettings
    ) -> None:
        self.live: dict[tuple[str, int], Request] = {}
        self._effects = effects
        self._membership = membership
        self._settings = settings
        self._arrivals = 0

    @property
    def queued(self) -> int:
        return sum(len(cohort.queue) for cohort in self._membership.cohorts.values())

    def cohort(self, request: Request) -> Cohort:
        return self._membership.cohorts[request.order.fingerprint]

    def accept(self, order: EngineRequest, cohort: Cohort, now: float) -> Request:
        self._arrivals += 1
        request = Request(order, self._arrivals, now, self._prefixes(order, cohort.block_size))
        self.live[order.key] = request
        cohort.queue.append(request)
        self.note(request, Event.QUEUED)
        return request

    def deliver(self, request: Request, sample: Sample, worker: str) -> FinishReason | None:
        if not request.generated:
            self.note(request, Event.FIRST_TOKEN, worker)
        request.generated.append(sample.token)
        self._effects.append(Deliver(request.order, sample, request.cached_tokens))
        return request.order.sampling.finish_reason(sample.token, len(request.generated))

    def requeue(self, request: Request, why: str, now: float) -> None:
        """Nothing failed, so it is no retry. A stream that was under way gets a whole new wait."""
        self.note(request, Event.REQUEUED, detail=why)
        if request.generated:
            request.queued_at = now
        self._enqueue(request)

    def retry_or_fail(self, request: Request, failure: Failure, now: float) -> None:
        if failure.code not in RETRIABLE or request.retries >= self._settings.max_retries:
            self.end(request, failure)
            return
        request.retries += 1
        request.first_failure = request.first_failure or failure
        request.queued_at = now
        self.note(request, Event.RETRIED, detail=f"{failure.code}: {failure.message}")
        self._enqueue(request)

    def end(self, request: Request, ending: Ending) -> None:
        """Its attempt, or its place in the queue, must have been given up already."""
        assert request.attempt is None
        del self.live[request.order.key]
        if isinstance(ending, Failure):
            ending = request.first_failure or ending
            self.note(request, Event.FAILED, detail=f"{ending.code}: {ending.message}")
        elif ending == "superseded":
            self.note(request, Event.REQUEUED, detail="its model was rolled out")
        else:
            self.note(request, Event.FINISHED, detail=ending)
        self._effects.append(End(request.order, ending))

    def drop(self, request: Request) -> None:
        """The client wants no more, so there is nobody to tell."""
        del self.live[request.order.key]
        self.note(request, Event.CANCELLED)

    def note(
        self, request: Request, event: Event, worker: str | None = None, detail: str | None = None
    ) -> None:
        self._effects.append(Note(request.order, event, worker, detail))

    def _prefixes(self, order: EngineRequest, block_size: int) -> list[int]:
        sibling = self.live.get((order.request_id, order.index - 1))
        if sibling and sibling.order.prompt is order.prompt:
            return sibling.prefixes
        routed = order.prompt[: min(len(order.prompt) - 1, ROUTED_BLOCKS * block_size)]
        hashes = hashing.chain(hashing.root(order.cache_salt), routed, block_size)
        return list(map(hashing.short, hashes))

    def _enqueue(self, request: Request) -> None:
        insort(self.cohort(request).queue, request, key=lambda queued: queued.arrival)
