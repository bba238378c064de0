"""Takes each attempt through the handoff to its last token. docs/architecture.md draws the steps.

The client is answered as soon as an attempt ends, but its workers may still hold blocks for it. So
a route that was submitted is freed only in `_replied`, when the worker replies or its session ends.
"""

from msgspec.structs import replace

from pd_engine.coordinator.attempt import Attempt, AttemptState
from pd_engine.coordinator.effects import Effect, Event, HandoffEnded, HandoffOutcome, Send
from pd_engine.coordinator.membership import Membership
from pd_engine.coordinator.request_table import RETRIABLE, RequestTable
from pd_engine.coordinator.routing import Assignment, Placement
from pd_engine.coordinator.worker import PairHealth, Route, Worker, WorkerState
from pd_engine.protocol import messages
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.messages import Reply, ReplyOutcome
from pd_engine.protocol.request import EngineRequest
from pd_engine.protocol.sampling import Sample

_TRANSFER_FAULTS = RETRIABLE - {Code.WORKER_LOST}


def _why_left(worker: Worker) -> str:
    if worker.state is WorkerState.READY and worker.hello.assignment:
        return f"{worker.name} switched to {worker.hello.role}"
    return f"{worker.name} is {'lost' if worker.state is WorkerState.LOST else 'draining'}"


class Handoffs:
    def __init__(
        self,
        effects: list[Effect],
        membership: Membership,
        requests: RequestTable,
        transfer_seconds: float,
    ) -> None:
        self.attempts: dict[int, Attempt] = {}
        """By id. One that has ended stays here until its workers owe it no more messages."""
        self._effects = effects
        self._membership = membership
        self._requests = requests
        self._shared = requests.shared
        self._transfer_seconds = transfer_seconds
        self._last_id = 0

    def begin(self, request: EngineRequest, placement: Placement, now: float) -> None:
        self._last_id += 1
        decode = placement.decode.worker
        prefill = placement.prefill.worker if placement.prefill else None
        state = AttemptState.RESERVING if prefill else AttemptState.DECODING
        attempt = Attempt(self._last_id, request, state, decode, prefill)
        self.attempts[attempt.id] = attempt
        request.attempt, request.revision = attempt.id, decode.hello.revision
        self._add_route(attempt, placement.decode, submitted=True)
        data = self._shared.data_for(request, decode)
        self._shared.began(request, decode, now)
        if not prefill or not placement.prefill:
            self._send(decode, messages.Generate(attempt.id, data))
            self._requests.note(request, Event.GENERATING, decode.name)
            return
        self._add_route(attempt, placement.prefill, submitted=False)
        source = prefill.serves.source
        if source.incarnation not in decode.pairs:
            decode.pairs[source.incarnation] = PairHealth()
            self._send(decode, messages.Introduce(source))
        decode.open_transfers.add(attempt.id)
        self._send(decode, messages.Reserve(attempt.id, data, source.incarnation))
        self._requests.note(request, Event.RESERVING, decode.name)

    def received(
        self,
        worker: Worker,
        message: messages.Reserved | messages.Started | messages.Chunk | Reply,
        now: float,
    ) -> None:
        route = worker.routes.get(message.attempt)
        if route is None or not route.submitted:
            return  # The worker has already replied or was never asked, so the message is stale.
        worker.acknowledge(message.attempt)
        attempt = self.attempts[message.attempt]
        match message, attempt.state:
            case Reply(), _:
                self._replied(worker, message, now)
            case messages.Chunk(ticket=messages.Ticket()), AttemptState.ENDED:
                self._send(attempt.decode, message)
            case _, AttemptState.ENDED:
                pass
            case messages.Reserved(), AttemptState.RESERVING:
                self._reserved(attempt, message)
            case messages.Started(), AttemptState.PREFILLING | AttemptState.DECODING:
                self._started(worker, attempt.request, message)
            case messages.Chunk(), AttemptState.PREFILLING if worker is attempt.prefill:
                self._chunk(worker, attempt, message, now)
            case _:
                self._unexpected(worker, attempt, message, now)

    def tokens(self, worker: Worker, message: messages.Tokens, now: float) -> None:
        for attempt_id, sample in message.samples:
            if attempt_id in worker.routes:
                attempt = self.attempts[attempt_id]
                if attempt.state is AttemptState.DECODING:
                    if self._shared.of:
                        self._shared.arrived(attempt.request, worker, now)
                    self._deliver(worker, attempt, sample, now)

    def transfer_ended(self, worker: Worker, message: messages.TransferEnded, now: float) -> None:
        if message.attempt not in worker.open_transfers:
            return
        worker.open_transfers.remove(message.attempt)
        attempt = self.attempts[message.attempt]
        assert attempt.prefill
        if attempt.state is AttemptState.ENDED:
            self._pair(attempt).transfer_deadlines.pop(attempt.id, None)
            self._forget_if_settled(attempt)
        elif attempt.state is AttemptState.READING and message.complete:
            attempt.move(AttemptState.RELEASING)
            self._send(attempt.prefill, messages.Release(attempt.id))
            self._requests.note(attempt.request, Event.TRANSFERRED, worker.name)
        else:
            self._unexpected(worker, attempt, message, now)

    def reroute(self, worker: Worker, now: float) -> None:
        """Requeues the attempts that chose a worker which has left its pool, and sent it nothing."""
        for attempt in [
            self.attempts[i] for i, route in worker.routes.items() if not route.submitted
        ]:
            self.end(attempt, "aborted", now)
            self._requests.requeue(attempt.request, _why_left(worker), now)

    def lost(self, worker: Worker, reason: str, now: float) -> None:
        """Treats the end of a worker's session as a failed reply to each of its routes."""
        self.reroute(worker, now)
        failure = Failure(Code.WORKER_LOST, f"{worker.name} was lost: {reason}")
        for attempt_id in list(worker.routes):
            self._replied(worker, Reply(attempt_id, ReplyOutcome.FAILED, failure), now)
        while worker.open_transfers:
            self._forget_if_settled(self.attempts[worker.open_transfers.pop()])

    def end(self, attempt: Attempt, outcome: HandoffOutcome, now: float) -> None:
        """Detaches the attempt from its request, and aborts it on the workers that have not replied.

        `outcome` is for the metrics, and is used only if a handoff was still under way.
        """
        if attempt.state is not AttemptState.DECODING:
            self._effects.append(HandoffEnded(outcome))
        attempt.move(AttemptState.ENDED)
        attempt.request.attempt = None
        self._shared.ended(attempt.request, attempt.decode, now)
        for worker in attempt.workers:
            if route := worker.routes.get(attempt.id):
                if route.submitted:
                    self._send(worker, messages.Abort(attempt.id))
                else:
                    worker.free_route(attempt.id)
        if attempt.id in attempt.decode.open_transfers:
            self._pair(attempt).transfer_deadlines[attempt.id] = now + self._transfer_seconds
        self._forget_if_settled(attempt)

    def _reserved(self, attempt: Attempt, message: messages.Reserved) -> None:
        request, prefill = attempt.request, attempt.prefill
        assert prefill
        attempt.move(AttemptState.PREFILLING)
        prefill.routes[attempt.id].submitted = True
        data = self._shared.data_for(request, prefill)
        self._send(prefill, messages.Prefill(attempt.id, data, message.cached_tokens))
        detail = f"{message.cached_tokens} tokens cached"
        self._requests.note(request, Event.RESERVED, attempt.decode.name, detail)
        self._requests.note(request, Event.PREFILLING, prefill.name)

    def _started(self, worker: Worker, request: EngineRequest, message: messages.Started) -> None:
        if not request.generated:
            request.cached_tokens = message.cached_tokens
        detail = f"{message.cached_tokens} tokens cached"
        self._requests.note(request, Event.STARTED, worker.name, detail)

    def _chunk(self, worker: Worker, attempt: Attempt, chunk: messages.Chunk, now: float) -> None:
        if chunk.sample or chunk.ticket:
            attempt.move(AttemptState.READING)
            attempt.exported_at = now
            self._shared.computed(attempt.request, worker, now)
        if chunk.sample:
            attempt.first_token = chunk.sample.token
            self._deliver(worker, attempt, chunk.sample, now)
        elif chunk.ticket:
            self._requests.note(attempt.request, Event.PREFILLED, worker.name)
        if attempt.state is not AttemptState.ENDED:  # The first token may have been a stop token.
            attempt.blocks_read += len(chunk.blocks)
            self._send(attempt.decode, replace(chunk, sample=None))

    def _deliver(self, worker: Worker, attempt: Attempt, sample: Sample, now: float) -> None:
        if not attempt.has_delivered:
            attempt.has_delivered = True
            if attempt.request.generated:
                self._requests.note(attempt.request, Event.RESUMED, worker.name)
        if reason := self._requests.deliver(attempt.request, sample, worker.name):
            # That was the last token. Only a handoff that it cuts short is counted as aborted.
            self.end(attempt, "aborted", now)
            self._requests.end(attempt.request, reason)

    def _replied(self, worker: Worker, reply: Reply, now: float) -> None:
        worker.free_route(reply.attempt)
        self._membership.say_goodbye_if_idle(worker)
        attempt = self.attempts[reply.attempt]
        prefill_held_blocks = worker is attempt.prefill and reply.outcome is ReplyOutcome.DONE
        if attempt.state is AttemptState.ENDED:
            self._forget_if_settled(attempt)
        elif attempt.state is AttemptState.RELEASING and prefill_held_blocks:
            self._commit(attempt, now)
        elif reply.outcome is ReplyOutcome.DRAINING:
            self.end(attempt, "aborted", now)
            self._requests.requeue(attempt.request, _why_left(worker), now)
        elif reply.failure:
            self._fail(attempt, reply.failure, now)
        else:
            self._unexpected(worker, attempt, reply, now)

    def _commit(self, attempt: Attempt, now: float) -> None:
        attempt.move(AttemptState.DECODING)
        self._pair(attempt).failures = 0
        self._send(attempt.decode, messages.Commit(attempt.id, attempt.first_token))
        self._shared.arrived(attempt.request, attempt.decode, now)
        size = attempt.blocks_read * attempt.decode.serves.block_bytes
        self._effects.append(HandoffEnded("committed", size, now - attempt.exported_at))
        self._requests.note(attempt.request, Event.COMMITTED, attempt.decode.name, f"{size} bytes")

    def _fail(self, attempt: Attempt, failure: Failure, now: float) -> None:
        self.end(attempt, "failed", now)
        if failure.code in _TRANSFER_FAULTS:
            pair = self._pair(attempt)
            pair.back_off(now)
            if failure.code is Code.KV_TRANSFER_TIMEOUT and attempt.id in pair.transfer_deadlines:
                pair.transfer_deadlines[attempt.id] = now  # Its reads are overdue already.
        self._requests.retry_or_fail(attempt.request, failure, now)

    def _unexpected(self, worker: Worker, attempt: Attempt, message: object, now: float) -> None:
        text = f"{worker.name} sent {type(message).__name__} while {attempt.state.name.lower()}"
        self._fail(attempt, Failure(Code.INTERNAL_ERROR, text), now)

    def _forget_if_settled(self, attempt: Attempt) -> None:
        awaits_reply = any(attempt.id in worker.routes for worker in attempt.workers)
        if not awaits_reply and attempt.id not in attempt.decode.open_transfers:
            del self.attempts[attempt.id]

    def _pair(self, attempt: Attempt) -> PairHealth:
        """If the prefill worker has left, its record is gone and this returns one that nobody reads."""
        source = attempt.prefill.hello.incarnation if attempt.prefill else ""
        return attempt.decode.pairs.get(source) or PairHealth()

    def _add_route(self, attempt: Attempt, assignment: Assignment, submitted: bool) -> None:
        worker = assignment.worker
        worker.add_route(attempt.id, Route(submitted, assignment.blocks, assignment.tokens))
        self._membership.cohort(worker).pool(worker).count_route(worker)

    def _send(self, worker: Worker, message: messages.ToLeader) -> None:
        if worker.session in self._membership.workers:
            self._effects.append(Send(worker.session, message))
