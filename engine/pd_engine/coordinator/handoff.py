"""Takes an attempt from `Reserve` to its last token, or abandons it.

Abandoning answers the client at once and frees nothing: a route that was submitted is freed only in
`_replied`, on the worker's reply or the end of its session.
"""

from msgspec.structs import replace

from pd_engine.coordinator.attempt import Attempt, AttemptState, Request, Route
from pd_engine.coordinator.effects import Effect, Event, HandoffEnded, HandoffOutcome, Send
from pd_engine.coordinator.membership import Membership
from pd_engine.coordinator.request_table import RETRIABLE, RequestTable
from pd_engine.coordinator.routing import Assignment, Placement
from pd_engine.coordinator.worker import PairHealth, Worker
from pd_engine.protocol import messages
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.messages import Outcome, Reply
from pd_engine.protocol.sampling import Sample

_TRANSFER_FAULTS = RETRIABLE - {Code.WORKER_LOST}


class Handoffs:
    def __init__(
        self,
        effects: list[Effect],
        membership: Membership,
        requests: RequestTable,
        transfer_seconds: float,
    ) -> None:
        self._effects = effects
        self._membership = membership
        self._requests = requests
        self._transfer_seconds = transfer_seconds
        self._attempts = 0

    def begin(self, request: Request, placement: Placement) -> None:
        self._attempts += 1
        decode = placement.decode.worker
        prefill = placement.prefill.worker if placement.prefill else None
        state = AttemptState.RESERVING if prefill else AttemptState.DECODING
        attempt = request.attempt = Attempt(self._attempts, request, state, decode, prefill)
        self._add_route(attempt, placement.decode, submitted=True)
        if not prefill or not placement.prefill:
            self._send(decode, messages.Generate(attempt.id, request.submission()))
            self._requests.note(request, Event.GENERATING, decode.name)
            return
        self._add_route(attempt, placement.prefill, submitted=False)
        source = prefill.serves.source
        if source.incarnation not in decode.pairs:
            decode.pairs[source.incarnation] = PairHealth()
            self._send(decode, messages.Introduce(source))
        decode.open_transfers[attempt.id] = attempt
        self._send(decode, messages.Reserve(attempt.id, request.submission(), source.incarnation))
        self._requests.note(request, Event.RESERVING, decode.name)

    def received(
        self,
        worker: Worker,
        message: messages.Reserved | messages.Started | messages.Chunk | Reply,
        now: float,
    ) -> None:
        route = worker.routes.get(message.attempt)
        if route is None or not route.submitted:
            return  # A late message brings nothing back.
        worker.seen(route)
        attempt = route.attempt
        match message, attempt.state:
            case Reply(), _:
                self._replied(worker, route, message, now)
            case _, AttemptState.ENDED:
                pass
            case messages.Reserved(), AttemptState.RESERVING:
                self._reserved(attempt, message)
            case messages.Started(), AttemptState.PREFILLING | AttemptState.DECODING:
                self._started(worker, attempt.request, message)
            case messages.Chunk(), AttemptState.PREFILLING if worker is attempt.prefill:
                self._chunk(worker, attempt, message, now)
            case _:
                self._out_of_turn(worker, attempt, message, now)

    def tokens(self, worker: Worker, message: messages.Tokens, now: float) -> None:
        for attempt_id, sample in message.samples:
            route = worker.routes.get(attempt_id)
            if route is not None and route.attempt.state is AttemptState.DECODING:
                self._deliver(worker, route.attempt, sample, now)

    def transfer_ended(self, worker: Worker, message: messages.TransferEnded, now: float) -> None:
        attempt = worker.open_transfers.pop(message.attempt, None)
        if attempt is None or attempt.prefill is None:
            return
        if attempt.state is AttemptState.ENDED:
            self._pair(attempt).transfer_deadlines.pop(attempt.id, None)
        elif attempt.state is AttemptState.READING and message.complete:
            attempt.move(AttemptState.RELEASING)
            self._send(attempt.prefill, messages.Release(attempt.id))
            self._requests.note(attempt.request, Event.TRANSFERRED, worker.name)
        else:
            self._out_of_turn(worker, attempt, message, now)

    def reroute(self, worker: Worker, now: float) -> None:
        """Requeues the attempts that had only planned to use a worker that is going."""
        for route in [route for route in worker.routes.values() if not route.submitted]:
            self.end(route.attempt, "aborted", now)
            self._requests.requeue(route.attempt.request, f"{worker.name} is {worker.state}", now)

    def lost(self, worker: Worker, reason: str, now: float) -> None:
        """The end of a session stands as a failed reply to each of its routes."""
        self.reroute(worker, now)
        failure = Failure(Code.WORKER_LOST, f"{worker.name} was lost: {reason}")
        for attempt_id, route in list(worker.routes.items()):
            self._replied(worker, route, Reply(attempt_id, Outcome.FAILED, failure), now)
        worker.open_transfers.clear()

    def end(self, attempt: Attempt, outcome: HandoffOutcome, now: float) -> None:
        if attempt.state is not AttemptState.DECODING:
            self._effects.append(HandoffEnded(outcome))
        attempt.move(AttemptState.ENDED)
        attempt.request.attempt = None
        for worker in (attempt.decode, attempt.prefill):
            if worker and (route := worker.routes.get(attempt.id)):
                if route.submitted:
                    self._send(worker, messages.Abort(attempt.id))
                else:
                    worker.free_route(route)
        if attempt.id in attempt.decode.open_transfers:
            self._pair(attempt).transfer_deadlines[attempt.id] = now + self._transfer_seconds

    def _reserved(self, attempt: Attempt, message: messages.Reserved) -> None:
        request, prefill = attempt.request, attempt.prefill
        assert prefill
        attempt.move(AttemptState.PREFILLING)
        prefill.routes[attempt.id].submitted = True
        self._send(
            prefill, messages.Prefill(attempt.id, request.submission(), message.cached_tokens)
        )
        detail = f"{message.cached_tokens} tokens cached"
        self._requests.note(request, Event.RESERVED, attempt.decode.name, detail)
        self._requests.note(request, Event.PREFILLING, prefill.name)

    def _started(self, worker: Worker, request: Request, message: messages.Started) -> None:
        if not request.generated:
            request.cached_tokens = message.cached_tokens
        detail = f"{message.cached_tokens} tokens cached"
        self._requests.note(request, Event.STARTED, worker.name, detail)

    def _chunk(self, worker: Worker, attempt: Attempt, chunk: messages.Chunk, now: float) -> None:
        if chunk.sample:
            attempt.move(AttemptState.READING)
            attempt.exported_at = now
            self._deliver(worker, attempt, chunk.sample, now)
        if attempt.state is not AttemptState.ENDED:
            attempt.blocks_read += len(chunk.blocks)
            self._send(attempt.decode, replace(chunk, sample=None))

    def _deliver(self, worker: Worker, attempt: Attempt, sample: Sample, now: float) -> None:
        if reason := self._requests.deliver(attempt.request, sample, worker.name):
            self.end(attempt, "aborted", now)
            self._requests.end(attempt.request, reason)

    def _replied(self, worker: Worker, route: Route, reply: Reply, now: float) -> None:
        worker.free_route(route)
        self._membership.say_goodbye_if_idle(worker)
        attempt = route.attempt
        if attempt.state is AttemptState.ENDED:
            return
        held = worker is attempt.prefill and reply.outcome is Outcome.DONE
        if held and attempt.state is AttemptState.RELEASING:
            self._commit(attempt, now)
        elif reply.outcome is Outcome.DRAINING:
            self.end(attempt, "aborted", now)
            self._requests.requeue(attempt.request, f"{worker.name} is draining", now)
        elif reply.failure:
            self._fail(attempt, reply.failure, now)
        else:
            self._out_of_turn(worker, attempt, reply, now)

    def _commit(self, attempt: Attempt, now: float) -> None:
        attempt.move(AttemptState.DECODING)
        self._pair(attempt).failures = 0
        self._send(attempt.decode, messages.Commit(attempt.id, attempt.request.generated[-1]))
        size = attempt.blocks_read * attempt.decode.serves.block_bytes
        self._effects.append(HandoffEnded("committed", size, now - attempt.exported_at))
        self._requests.note(attempt.request, Event.COMMITTED, attempt.decode.name, f"{size} bytes")

    def _fail(self, attempt: Attempt, failure: Failure, now: float) -> None:
        self.end(attempt, "failed", now)
        if failure.code in _TRANSFER_FAULTS:
            pair = self._pair(attempt)
            pair.back_off(now)
            if failure.code is Code.KV_TRANSFER_TIMEOUT and attempt.id in pair.transfer_deadlines:
                pair.transfer_deadlines[attempt.id] = now
        self._requests.retry_or_fail(attempt.request, failure, now)

    def _out_of_turn(self, worker: Worker, attempt: Attempt, message: object, now: float) -> None:
        text = f"{worker.name} sent {type(message).__name__} while {attempt.state.name.lower()}"
        self._fail(attempt, Failure(Code.INTERNAL_ERROR, text), now)

    def _pair(self, attempt: Attempt) -> PairHealth:
        """A throwaway one, if the prefill worker has left and its record with it."""
        source = attempt.prefill.hello.incarnation if attempt.prefill else ""
        return attempt.decode.pairs.get(source) or PairHealth()

    def _add_route(self, attempt: Attempt, claim: Assignment, submitted: bool) -> None:
        worker = claim.worker
        worker.add_route(Route(attempt, submitted, claim.blocks, claim.tokens))
        self._membership.cohort(worker).pool(worker).count_route(worker)

    def _send(self, worker: Worker, message: messages.ToLeader) -> None:
        if worker.session in self._membership.workers:
            self._effects.append(Send(worker.session, message))
