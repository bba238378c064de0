"""The production coordinator core in a simulated shell, and the clients that it serves."""

from pd_admin.fleet import FleetView
from pd_engine.coordinator import effects, fleet
from pd_engine.coordinator.core import Coordinator as Core
from pd_engine.protocol import messages
from pd_engine.protocol.errors import Failure
from pd_engine.protocol.request import EngineRequest
from pd_engine.protocol.tenant import Caller
from tests.sim import model
from tests.sim.audit import CoordinatorAudit, QueueAudit
from tests.sim.worker import TICK_SECONDS
from tests.sim.world import Process, require

_NOT_LOGGED = (messages.Status, messages.Totals, messages.CacheUpdate)


class Client:
    def __init__(self, name, prompt, sampling, on_end=None, caller=None, key=None):
        """Clients whose `key`s start with the same request id are the choices of one request."""
        self.name = name
        self.key = key or (name, 0)
        self.caller = caller or Caller()
        self.prompt = prompt
        self.sampling = sampling
        self.on_end = on_end
        self.coordinator = self.request = self.expected = self.ending = None
        self.tokens = []
        self.cached_tokens = 0

    def take(self, token):
        require(self.ending is None, "{} got a token after its ending", self.name)
        self.tokens.append(token)
        right = self.tokens == self.expected[: len(self.tokens)]
        require(right, "{} got {}, not {}", self.name, self.tokens, self.expected)

    def end(self, ending):
        require(self.ending is None, "{} got a second ending: {}", self.name, ending)
        self.ending = ending
        if ending in ("stop", "length"):
            require(self.tokens == self.expected, "{} was cut short", self.name)
        if self.on_end:
            self.on_end(self)


class Coordinator(Process):
    def __init__(self, fleet, settings):
        super().__init__(fleet.world, f"coordinator.{next(fleet.world.ids)}")
        self.fleet = fleet
        self.core = Core(settings)
        self.audit = CoordinatorAudit(self.core)
        self.queue_audit = QueueAudit(self.core)
        self.ends = {}
        self.clients = {}
        self._started = self.world.now
        self.every(TICK_SECONDS, self.tick)

    def submit(self, *clients):
        """Stands in for the API, which waits for a cohort and then submits the request to it."""
        for client in clients:
            client.coordinator = self
            self.clients[client.key] = client
        self.run(self._submit, *clients)

    def cancel(self, client):
        if client.ending is None:
            self.log(client.name, "leaves")
            client.end("cancelled")
            if client.request:
                self.core.cancel(client.request, self.world.now)
                self._advance()

    def assign(self, assignments):
        for each in assignments:
            self.core.assign(
                each.incarnation, messages.Assign(each.number, each.role, each.revision)
            )
        self._advance()

    def opened(self, end):
        self.ends[end.id] = end

    def received(self, end, message):
        if not isinstance(message, _NOT_LOGGED):
            self.log("<-", end.peer.owner.name, message)
        self.audit.receiving(end.id, message)
        self.core.received(end.id, message, self.world.now)
        self._advance()

    def closed(self, end, reason):
        self.log("session", end.id, "with", end.peer.owner.name, "ended:", reason)
        del self.ends[end.id]
        self.audit.closed(end.id)
        self.core.closed(end.id, reason, self.world.now)
        self._advance()

    def die(self):
        self.log("exits")
        self.alive = False
        for end in self.ends.values():
            end.disconnect()
        for client in self.clients.values():
            if client.ending is None:
                client.end("connection reset")

    def tick(self):
        for end in list(self.ends.values()):
            end.tick()
        self.core.tick(self.world.now)
        self._advance()

    def admin_fleet(self):
        now = self.world.now
        workers = [fleet.worker_view(worker, now) for worker in fleet.listed(self.core.membership)]
        return FleetView(
            uptime_seconds=now - self._started, can_serve=self.core.can_serve(now), workers=workers
        )

    def _submit(self, *clients):
        if not (clients := [client for client in clients if client.ending is None]):
            return
        if not self.core.open_cohorts():
            self.world.after(0.1, self, self._submit, *clients)
            return
        fingerprint = self.core.choose_cohort(None).fingerprint
        for client in clients:
            client.request = EngineRequest(
                *client.key, fingerprint, client.prompt, client.sampling, caller=client.caller
            )
            client.expected = model.answer(
                self.fleet.weights(fingerprint), client.prompt, client.sampling
            )
            self.log(client.name, "asks:", client.prompt, client.sampling.max_tokens)
            self.core.submit(client.request, self.world.now)
        self._advance()

    def _advance(self):
        packets, expelled = {}, []
        advanced = self.core.advance(self.world.now)
        self.queue_audit.advanced(advanced)
        for effect in advanced:
            match effect:
                case effects.Send(session, message):
                    if isinstance(message, messages.Generate) and message.data.shared_prompt:
                        self.world.reached["choice without a handoff"] += 1
                    self.audit.sending(session, message)
                    packets.setdefault(session, []).append(message)
                case effects.Close(session):
                    self.audit.closed(session)
                    expelled.append(effect)
                case effects.Deliver(request, sample):
                    self.clients[request.key].take(sample.token)
                    self.clients[request.key].cached_tokens = request.cached_tokens
                case effects.End(request, ending):
                    self._end(self.clients[request.key], ending)
                case effects.Note(_, event, _, detail):
                    self.world.reached["handed back by a switch"] += "switched" in (detail or "")
                    self.world.reached[f"event {event}"] += 1
        self.audit.advanced()
        for session, packet in packets.items():
            self.ends[session].send(*packet)
        for session, reason in expelled:
            self.ends[session].close(reason)

    def _end(self, client, ending):
        self.log(client.name, "is told:", ending)
        self.world.reached[f"ending {ending.code if isinstance(ending, Failure) else ending}"] += 1
        if ending == "superseded":
            require(not client.tokens, "{} crossed revisions", client.name)
            client.request = None
            self.world.after(0.001, self, self._submit, client)
        else:
            client.end(ending)
