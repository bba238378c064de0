"""The coordinator's pure core, which decides which workers get a request and what the client is told.

The shell calls a method for each event, and then `advance` to collect the effects to carry out. It
also calls `tick` a few times a second, for the timeouts.
"""

import math

from pd_engine.coordinator import routing
from pd_engine.coordinator.admission import Admission
from pd_engine.coordinator.cohort import Cohort
from pd_engine.coordinator.effects import Close, Effect, End, Send
from pd_engine.coordinator.handoff import Handoffs
from pd_engine.coordinator.load import LoadMeter
from pd_engine.coordinator.membership import Membership
from pd_engine.coordinator.queue import Entry
from pd_engine.coordinator.request_table import RequestTable
from pd_engine.coordinator.worker import Worker, WorkerState
from pd_engine.protocol import messages
from pd_engine.protocol.errors import Code, Failure, RequestError
from pd_engine.protocol.request import Ending, EngineRequest
from pd_engine.settings import CoordinatorSettings

_MAY_MAKE_ROOM = (
    messages.Hello,
    messages.Offer,
    messages.Reserved,
    messages.Started,
    messages.TransferEnded,
    messages.Reply,
)


def _take_turns(cohorts: list[Cohort]) -> Cohort:
    """Smooth weighted round-robin among the cohorts with the shortest queue."""
    least = min(cohort.load() for cohort in cohorts)
    shares = {cohort: max(1, cohort.sequences) for cohort in cohorts if cohort.load() == least}
    for cohort, share in shares.items():
        cohort.credit += share
    chosen = max(shares, key=lambda cohort: cohort.credit)
    chosen.credit -= sum(shares.values())
    return chosen


class Coordinator:
    def __init__(self, settings: CoordinatorSettings) -> None:
        self._effects: list[Effect] = []
        self.membership = Membership(self._effects)
        self.requests = RequestTable(self._effects, self.membership, settings)
        self.handoffs = Handoffs(
            self._effects, self.membership, self.requests, settings.transfer_seconds
        )
        self.admission = Admission(self.membership, settings.max_queued_requests)
        self.load = LoadMeter()
        self._settings = settings
        self._adaptive = settings.disaggregation == "Adaptive"
        self._room_changed = False
        self._has_arrivals = False
        self._names_while_asleep = list(filter(None, settings.served_names.split(",")))
        self._at_zero_until = -math.inf

    def can_serve(self, now: float) -> bool:
        return any(c.can_serve(self._adaptive, now) for c in self.membership.cohorts.values())

    def is_at_zero(self) -> bool:
        """Whether the fleet may sleep and lacks the workers to serve, so that a request wakes it."""
        complete = (c.is_complete(self._adaptive) for c in self.membership.cohorts.values())
        return self._settings.wake_seconds is not None and not any(complete)

    def is_asleep(self) -> bool:
        """Whether it is at zero, and not because workers that were serving have been lost."""
        return self.is_at_zero() and not any(w.offer for w in self.membership.lost.values())

    def wait_limit(self) -> float:
        """How long a request may wait for workers, as things stand."""
        settings = self._settings
        return (self.is_at_zero() and settings.wake_seconds) or settings.queue_seconds

    def awaits_tokenizer(self, model: str | None) -> bool:
        """Whether a request must wait for a worker, because none has sent this model's tokenizer.

        A name that a sleeping fleet does not serve is refused at once instead, and wakes nothing.
        """
        cohorts = self.open_cohorts()
        if model is None or not self._names_while_asleep or not self.is_at_zero():
            return not cohorts
        return model in self._names_while_asleep and not any(model in c.names for c in cohorts)

    def open_cohorts(self) -> list[Cohort]:
        """The cohorts that take new requests.

        These are the ones with all the workers that a request needs. If there is none, requests may
        queue for any cohort whose tokenizer is known, in the hope that its workers come back.
        """
        known = [c for c in self.membership.cohorts.values() if c.assets is not None]
        return [cohort for cohort in known if cohort.is_complete(self._adaptive)] or known

    def model_names(self) -> list[str]:
        if self._names_while_asleep and self.is_at_zero():
            return self._names_while_asleep
        return list(dict.fromkeys(name for cohort in self.open_cohorts() for name in cohort.names))

    def choose_cohort(self, model: str | None) -> Cohort:
        """An open cohort that serves `model`, or any model if that is None.

        There is a choice only during a rollout. Cohorts then take turns in proportion to their
        decode capacity, except that one is passed over while its queue is longer than another's.
        """
        cohorts = [c for c in reversed(self.open_cohorts()) if model is None or model in c.names]
        if cohorts:
            return cohorts[0] if len(cohorts) == 1 else _take_turns(cohorts)
        if any(model in cohort.names for cohort in self.membership.cohorts.values()):
            raise RequestError(Code.NO_CAPACITY, f"the model {model!r} has no ready workers")
        known = ", ".join(self.model_names())
        message = f"the model {model!r} is not served here; use one of: {known}"
        raise RequestError(Code.MODEL_NOT_FOUND, message, "model")

    def submit(self, request: EngineRequest, now: float) -> None:
        """Only queues it, so that `advance` finds all the choices of a request together."""
        cohort = self.membership.cohorts.get(request.fingerprint)
        if cohort is None:
            self._effects.append(End(request, "superseded"))
            return
        self.requests.accept(request, cohort, now)
        self._room_changed = self._has_arrivals = True
        if refusal := routing.never_fits(cohort, request, self._adaptive):
            self.requests.end(request, refusal)

    def cancel(self, request: EngineRequest, now: float) -> None:
        if self.requests.live.get(request.key) is not request:
            return
        if request.attempt is not None:
            self.handoffs.end(self.handoffs.attempts[request.attempt], "aborted", now)
        self.requests.drop(request)
        self._room_changed = True

    def received(self, session: int, message: messages.ToCoordinator, now: float) -> None:
        worker = self.membership.workers.get(session)
        if worker is None:
            if isinstance(message, messages.Hello):
                self._join(session, message, now)
            return
        if isinstance(message, messages.Tokens):
            self.handoffs.tokens(worker, message, now)
            return
        self._room_changed |= isinstance(message, _MAY_MAKE_ROOM)
        match message:
            case messages.Status():
                self._status(worker, message, now)
            case messages.Totals():
                worker.totals = message
            case messages.CacheUpdate():
                self.membership.cache_updated(worker, message)
            case messages.TransferEnded():
                self.handoffs.transfer_ended(worker, message, now)
            case messages.Offer() if worker.offer is None:
                self.membership.offered(worker, message)
            case messages.AssetsGiven():
                self.membership.assets_given(worker, message)
            case messages.Hello() if message.assignment > worker.hello.assignment:
                self.membership.switched(worker, message)
                self.handoffs.reroute(worker, now)
            case messages.Hello() | messages.Offer():
                self.close_session(session, "it introduced itself twice", now)
            case _:
                self.handoffs.received(worker, message, now)

    def assign(self, incarnation: str, assign: messages.Assign) -> None:
        """Passes on the operator's word. The role changes here only once the worker confirms it."""
        worker = self.membership.find(incarnation)
        if worker and worker.hello.can_switch and assign.number > worker.hello.assignment:
            self._effects.append(Send(worker.session, assign))

    def closed(self, session: int, reason: str, now: float) -> None:
        if worker := self.membership.workers.get(session):
            self.membership.leave(worker, reason, now)
            self.handoffs.lost(worker, reason, now)
            self._room_changed = True

    def close_session(self, session: int, reason: str, now: float) -> None:
        self._effects.append(Close(session, reason))
        self.closed(session, reason, now)

    def tick(self, now: float) -> None:
        self.membership.expire(now)
        another_can_serve, at_zero, limit = (
            self.can_serve(now),
            self.is_at_zero(),
            self.wait_limit(),
        )
        if at_zero:
            self._at_zero_until = now
        for cohort in list(self.membership.cohorts.values()):
            self._dispatch(cohort, now)
            superseded = another_can_serve and not cohort.is_complete(self._adaptive)
            for entry in cohort.queue.entries():
                if superseded:
                    for request in [r for r in entry.waiting if not r.generated and not r.retries]:
                        self.requests.end(request, "superseded")
                if entry.running:
                    entry.ran_at = (
                        now  # Choices that wait behind their own request do not time out.
                    )
                elif entry.waiting:
                    # Once the fleet has woken, those that waited for it get `queueSeconds` from then.
                    woke_at = -math.inf if at_zero else self._at_zero_until
                    if now - max(entry.waiting[0].queued_at, entry.ran_at, woke_at) >= limit:
                        self._end_waiting(entry, self._no_capacity(cohort))

    def advance(self, now: float) -> list[Effect]:
        if self._room_changed or self.requests.shared.has_released:
            self._room_changed = self.requests.shared.has_released = False
            for cohort in self.membership.cohorts.values():
                self._dispatch(cohort, now)
        while self._has_arrivals and (entry := self.admission.surplus()):
            self._end_waiting(entry, self.admission.overload())
        self._has_arrivals = False
        effects = self._effects.copy()
        self._effects.clear()
        self.load.record(effects, now)
        return effects

    def _join(self, session: int, hello: messages.Hello, now: float) -> None:
        if earlier := self.membership.find(hello.incarnation):
            self.close_session(earlier.session, "it opened a new session", now)
        self.membership.join(session, hello, now)

    def _status(self, worker: Worker, status: messages.Status, now: float) -> None:
        self._room_changed |= (
            status.spare_blocks > worker.status.spare_blocks
            or status.spare_sequences > worker.status.spare_sequences
        )
        worker.status = status
        if status.draining and worker.state is not WorkerState.DRAINING:
            self.membership.withdraw(worker, WorkerState.DRAINING)
            self.handoffs.reroute(worker, now)
            self.membership.say_goodbye_if_idle(worker)
            self._room_changed = True

    def _dispatch(self, cohort: Cohort, now: float) -> None:
        """Nothing passes the request whose turn it is, so short prompts never starve a long one."""
        while request := cohort.queue.first():
            self.requests.hash_prompt(request)
            shared = self.requests.shared.of.get(request)
            placement = routing.place(cohort, request, shared, self._adaptive, now)
            if isinstance(placement, routing.Placement):
                cohort.queue.start(request)
                self.handoffs.begin(request, placement, now)
            elif placement == "carrier":
                cohort.queue.start(request)
                self.requests.shared.wait(request)
            elif refusal := routing.never_fits(cohort, request, self._adaptive):
                self.requests.end(request, refusal)
            else:
                cohort.bottleneck = placement
                return

    def _end_waiting(self, entry: Entry, ending: Ending) -> None:
        for request in list(entry.waiting):
            self.requests.end(request, ending)

    def _no_capacity(self, cohort: Cohort) -> Failure:
        pool = cohort.prefill if cohort.bottleneck == "prefill" else cohort.decode
        lack = "could take the request" if pool.workers else "was ready"
        message = f"no {cohort.bottleneck} worker {lack} within {self.wait_limit():g} s"
        return Failure(Code.NO_CAPACITY, message)
