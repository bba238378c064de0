"""The requests that a coordinator has yet to answer. It queues them, and ends each exactly once."""

from pd_engine.coordinator.cohort import Cohort
from pd_engine.coordinator.effects import Deliver, Effect, End, Event, Note
from pd_engine.coordinator.membership import Membership
from pd_engine.coordinator.shared_prompts import SharedPrompts
from pd_engine.protocol import hashing
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.request import Ending, EngineRequest
from pd_engine.protocol.sampling import FinishReason, Sample
from pd_engine.settings import CoordinatorSettings

ROUTED_BLOCKS = 2048
"""Routing looks at this many blocks of a prompt at most, because hashing holds up the event loop."""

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
        self.live: dict[tuple[str, int], EngineRequest] = {}
        self.shared = SharedPrompts(effects, self._enqueue)
        self._effects = effects
        self._membership = membership
        self._settings = settings
        self._arrivals = 0

    @property
    def queued(self) -> int:
        return sum(len(cohort.queue) for cohort in self._membership.cohorts.values())

    def cohort(self, request: EngineRequest) -> Cohort:
        return self._membership.cohorts[request.fingerprint]

    def accept(self, request: EngineRequest, cohort: Cohort, now: float) -> None:
        self._arrivals += 1
        request.arrival, request.queued_at = self._arrivals, now
        sibling = self.live.get((request.request_id, request.index - 1))
        if sibling and sibling.prompt is request.prompt and self.cohort(sibling) is cohort:
            self.shared.join(request, sibling)
        self.live[request.key] = request
        cohort.queue.add(request)
        self.note(request, Event.QUEUED)

    def hash_prompt(self, request: EngineRequest) -> None:
        """This waits for the request's turn, so that a batch of long prompts is not hashed at once."""
        if request.prefixes:
            return
        shared, size = self.shared.of.get(request), self.cohort(request).block_size
        if shared and shared.prefixes:
            request.prefixes = shared.prefixes
            return
        routed = request.prompt[: min(len(request.prompt) - 1, ROUTED_BLOCKS * size)]
        hashes = hashing.chain(hashing.root(request.cache_salt), routed, size)
        request.prefixes = list(map(hashing.short, hashes))
        if shared:
            shared.prefixes = request.prefixes

    def deliver(self, request: EngineRequest, sample: Sample, worker: str) -> FinishReason | None:
        if not request.generated:
            self.note(request, Event.FIRST_TOKEN, worker)
            sample = self.shared.with_logprobs(request, sample)
        request.generated.append(sample.token)
        self.cohort(request).queue.charge_token(request)
        self._effects.append(Deliver(request, sample))
        return request.sampling.finish_reason(sample.token, len(request.generated))

    def requeue(self, request: EngineRequest, why: str, now: float) -> None:
        """Queues a request again without counting a retry, because nothing failed.

        One that has already streamed tokens may wait for the whole of `queueSeconds` again.
        """
        self.note(request, Event.REQUEUED, detail=why)
        if request.generated:
            request.queued_at = now
        self._enqueue(request)

    def retry_or_fail(self, request: EngineRequest, failure: Failure, now: float) -> None:
        if failure.code not in RETRIABLE or request.retries >= self._settings.max_retries:
            self.end(request, failure)
            return
        request.retries += 1
        request.first_failure = request.first_failure or failure
        request.queued_at = now
        self.note(request, Event.RETRIED, detail=f"{failure.code}: {failure.message}")
        self._enqueue(request)

    def end(self, request: EngineRequest, ending: Ending) -> None:
        """The caller must first end the request's attempt, if it has one."""
        assert request.attempt is None
        self._forget(request)
        if isinstance(ending, Failure):
            ending = request.first_failure or ending
            may_quote = ending.code is Code.INVALID_REQUEST  # Only its client may read that.
            message = "the client was told why" if may_quote else ending.message
            self.note(request, Event.FAILED, detail=f"{ending.code}: {message}")
        elif ending == "superseded":
            self.note(request, Event.REQUEUED, detail="its model was rolled out")
        else:
            self.note(request, Event.FINISHED, detail=ending)
        self._effects.append(End(request, ending))

    def drop(self, request: EngineRequest) -> None:
        """Forgets a cancelled request. It gets no ending, because nobody is waiting for one."""
        self._forget(request)
        self.note(request, Event.CANCELLED)

    def note(
        self,
        request: EngineRequest,
        event: Event,
        worker: str | None = None,
        detail: str | None = None,
    ) -> None:
        self._effects.append(Note(request, event, worker, detail))

    def _enqueue(self, request: EngineRequest) -> None:
        self.cohort(request).queue.put_back(request)

    def _forget(self, request: EngineRequest) -> None:
        del self.live[request.key]
        self.shared.leave(request)
        self.cohort(request).queue.remove(request)
