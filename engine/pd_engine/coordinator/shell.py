"""The coordinator's shell: joins the core to the leaders' sessions and to the API."""

import asyncio
import logging
import os
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from pd_admin.assignments import SignedAssignments
from pd_admin.fleet import FleetView, RequestCounts, WaitingCounts
from pd_admin.timeline import TimelineView
from pd_engine.api.interface import ServedModel, TokenSink
from pd_engine.api.origin import Origin
from pd_engine.coordinator import fleet
from pd_engine.coordinator.cohort import Cohort
from pd_engine.coordinator.core import Coordinator
from pd_engine.coordinator.effects import Close, Deliver, Effect, End, Event, Note, Send
from pd_engine.coordinator.metrics import Metrics, gateway_exposition
from pd_engine.coordinator.observer import RequestObserver
from pd_engine.coordinator.readiness import Readiness
from pd_engine.coordinator.reports import Reports
from pd_engine.coordinator.timelines import Timelines
from pd_engine.coordinator.usage import TenantMetrics
from pd_engine.link.interface import Peer
from pd_engine.protocol.errors import Code, RequestError
from pd_engine.protocol.messages import Assign, Hello, Offer, ToCoordinator
from pd_engine.protocol.request import EngineRequest
from pd_engine.protocol.tenant import Tenant
from pd_engine.settings import CoordinatorSettings

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1


@contextmanager
def _fatal_on_error() -> Iterator[None]:
    """Ends the process if the core raises while the API is calling it.

    Otherwise the API would fail only that one request, and go on serving from a broken core.
    """
    try:
        yield
    except Exception as error:
        context = {"message": "the coordinator's core failed", "exception": error}
        asyncio.get_running_loop().call_exception_handler(context)


def _served(cohort: Cohort) -> ServedModel:
    assert cohort.assets is not None
    return ServedModel(cohort.fingerprint, cohort.assets, cohort.context_tokens)


class CoordinatorShell:
    def __init__(self, settings: CoordinatorSettings, stop: asyncio.Event) -> None:
        self._settings = settings
        self._stop = stop
        self._core = Coordinator(settings)
        self._tenants = TenantMetrics(self._core.admission.open_requests)
        self._metrics = Metrics(settings.cluster, self._core.membership, self._tenants)
        self.reports = Reports(settings, self._metrics.unreported.inc)
        self._timelines = Timelines(self.reports.exports_traces)
        self._peers: dict[int, Peer] = {}
        self._clients: dict[tuple[str, int], tuple[TokenSink, RequestObserver]] = {}
        self._started = time.monotonic()
        self._flush_is_due = False
        self.readiness = Readiness()

    async def tick_forever(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._core.tick(time.monotonic())
            self._flush()

    # The link layer calls these, for the sessions with leaders.

    def opened(self, peer: Peer) -> None:
        self._peers[peer.id] = peer

    def received(self, peer: Peer, message: ToCoordinator) -> None:
        if peer.id not in self._peers:
            return
        self._core.received(peer.id, message, time.monotonic())
        if isinstance(message, Offer) and (worker := self._core.membership.workers.get(peer.id)):
            log.info("%s %s", worker.name, "rejoined" if worker.rejoins else "joined")
        elif isinstance(message, Hello) and message.assignment:
            log.info("%s has the role %s", message.name, message.role)
        self._flush()

    def malformed(self, peer: Peer, payload: bytes, error: str) -> None:
        # If the message was a reply, its route can now be freed only by ending the session.
        self._core.close_session(
            peer.id, f"it sent an unreadable message: {error}", time.monotonic()
        )
        self._flush()

    def closed(self, peer: Peer, reason: str) -> None:
        self._peers.pop(peer.id, None)
        worker = self._core.membership.workers.get(peer.id)
        if worker and worker.sent_goodbye:
            log.info("%s drained and left", worker.name)
        elif worker and not self._stop.is_set():
            log.warning("%s was lost: %s", worker.name, reason)
        self._core.closed(peer.id, reason, time.monotonic())
        self._flush()

    # The API calls these. `CoordinatorInterface` describes them.

    def model_names(self) -> list[str]:
        return self._core.model_names()

    def arrived(self, request_id: str, origin: Origin) -> None:
        self._timelines.begin(request_id, origin, time.monotonic())

    def prepared(self, model: str, answer_id: str, choices: Sequence[EngineRequest]) -> None:
        self._timelines.running[choices[0].request_id].prepared(model, answer_id, choices)

    def admit(self, request_id: str, tenant: Tenant) -> None:
        if refusal := self._core.admission.open(request_id, tenant):
            raise RequestError(refusal.code, refusal.message)
        self.require_room(tenant, tenant.priority)

    def require_room(self, tenant: Tenant, priority: int | None) -> None:
        if not self._core.admission.has_room(tenant, priority):
            self._refuse()

    async def model(self, name: str | None) -> ServedModel:
        await self._await_tokenizer(name)
        return _served(self._core.choose_cohort(name))

    def served_models(self) -> list[ServedModel]:
        return [_served(cohort) for cohort in self._core.open_cohorts()]

    def submit(self, request: EngineRequest, sink: TokenSink) -> None:
        now = time.monotonic()
        timeline = self._timelines.running[request.request_id]
        usage = self._tenants.of(request.caller.tenant.name)
        self._clients[request.key] = sink, RequestObserver(self._metrics, usage, timeline, now)
        with _fatal_on_error():
            self._core.submit(request, now)
        self._flush_soon()

    def cancel(self, request: EngineRequest) -> None:
        with _fatal_on_error():
            self._core.cancel(request, time.monotonic())
            self._flush()

    def answered(self, request_id: str, code: str) -> None:
        if tenant := self._core.admission.close(request_id):
            self._tenants.of(tenant).requests[code] += 1
        self._metrics.requests[code].inc()
        self.reports.add(self._timelines.end(request_id, code, time.monotonic()))

    def tenants_changed(self, names: Collection[str], problem: str | None) -> None:
        self._tenants.changed(names, problem)

    def gateway_metrics(self) -> bytes:
        requests = self._core.requests
        running = len(requests.live) - requests.queued
        return gateway_exposition(self._core.membership, self._queued(), running)

    def assign(self, signed: SignedAssignments) -> None:
        if not signed.is_signed_with(self._settings.secret):
            message = "the assignments are not signed with this fleet's secret"
            raise RequestError(Code.INVALID_API_KEY, message)
        with _fatal_on_error():
            for each in signed.assignments:
                self._core.assign(each.incarnation, Assign(each.number, each.role, each.revision))
            self._flush()

    def can_serve(self) -> bool:
        """A sleeping fleet can, because a load balancer must send it the request that wakes it."""
        return self._core.can_serve(time.monotonic()) or self._core.is_asleep()

    def is_ready(self) -> bool:
        return self.readiness.check(self._core.can_serve(time.monotonic()))

    def fleet(self) -> FleetView:
        now, membership, requests = time.monotonic(), self._core.membership, self._core.requests
        return FleetView(
            cluster=self._settings.cluster,
            pid=os.getpid(),
            dashboard_port=self._settings.dashboard_port,
            uptime_seconds=round(now - self._started, 3),
            draining=self._stop.is_set(),
            can_serve=self._core.can_serve(now),
            asleep=self._core.is_asleep(),
            tenants_problem=self._tenants.problem,
            tenants=self._tenants.views(),
            requests=RequestCounts(
                queued=self._queued(), active=len(requests.live) - requests.queued
            ),
            waiting=WaitingCounts.model_validate(fleet.waiting(membership)),
            load=self._core.load.view(membership.workers.values(), now),
            workers=[fleet.worker_view(worker, now) for worker in fleet.listed(membership)],
        )

    def timeline(self, request_id: str) -> TimelineView | None:
        timeline = self._timelines.find(request_id)
        return timeline.view(time.monotonic()) if timeline else None

    def slowest(self, count: int) -> list[TimelineView]:
        now = time.monotonic()
        return [timeline.view(now) for timeline in self._timelines.slowest(count, now)]

    def failed(self, count: int) -> list[TimelineView]:
        return [timeline.view(time.monotonic()) for timeline in self._timelines.failed(count)]

    def metrics(self) -> bytes:
        return self._metrics.exposition()

    def _queued(self) -> int:
        return self._core.requests.queued + self._core.membership.awaiting_model

    def _refuse(self) -> NoReturn:
        self._core.load.refused(time.monotonic())
        raise RequestError(Code.OVERLOADED, self._core.admission.overload().message)

    async def _await_tokenizer(self, name: str | None) -> None:
        """Waits for a worker to send its tokenizer, since no request can be tokenized before that."""
        if not self._core.awaits_tokenizer(name):
            return
        membership, seconds = self._core.membership, self._core.wait_limit()
        # Tenants' shares can come to as much again as the queue, and `/tokenize` waits here too.
        if membership.awaiting_model >= 2 * max(1, self._settings.max_queued_requests):
            self._refuse()
        deadline = time.monotonic() + seconds
        membership.awaiting_model += 1
        try:
            while self._core.awaits_tokenizer(name):
                if time.monotonic() >= deadline:
                    self._core.load.refused(time.monotonic())
                    raise RequestError(
                        Code.NO_CAPACITY, f"no worker was ready within {seconds:g} s"
                    )
                await asyncio.sleep(TICK_SECONDS)
        finally:
            membership.awaiting_model -= 1

    def _flush_soon(self) -> None:
        if not self._flush_is_due:
            self._flush_is_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        now = time.monotonic()
        for effect in self._core.advance(now):
            self._perform(effect, now)

    def _perform(self, effect: Effect, now: float) -> None:
        if isinstance(effect, Deliver):
            sink, observer = self._clients[effect.request.key]
            observer.delivered(effect.request.cached_tokens, now)
            sink.token(effect.sample, effect.request.cached_tokens)
        elif isinstance(effect, Send):
            self._peers[effect.session].send(effect.message)
        elif isinstance(effect, Note):
            self._note(effect, now)
        elif isinstance(effect, End):
            self._clients.pop(effect.request.key)[0].end(effect.ending)
        elif isinstance(effect, Close):
            log.warning("ending a session: %s", effect.reason)
            if peer := self._peers.pop(effect.session, None):
                peer.close(effect.reason)
        else:
            self._metrics.handoffs[effect.outcome].inc()
            if effect.outcome == "committed":
                self._metrics.handoff_bytes.inc(effect.bytes)
                self._metrics.handoff.observe(effect.seconds)

    def _note(self, note: Note, now: float) -> None:
        observer = self._clients[note.request.key][1]
        observer.noted(note, now)
        if note.event is Event.CANCELLED:
            del self._clients[note.request.key]
        elif note.event in (Event.FAILED, Event.RETRIED):
            if str(note.detail).startswith(Code.OVERLOADED):
                return  # Logging each refusal would flood the log under overload.
            if observer.is_first(note.event):
                facts = {"request_id": note.request.request_id}
                log.warning("a request %s: %s", note.event, note.detail, extra=facts)
