"""The production adapter core, over a simulated vLLM that has the real one's dangers.

An export is freed when its lease ends. A later read of it succeeds and gets other KV, which enters the
prefix cache like any other.
"""

import json
import math

import msgspec

from pd_engine.protocol import messages
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.errors import Cause, Code, Failure, FatalError
from pd_engine.protocol.sampling import Sample, Sampling
from pd_engine.vllm.core import Adapter, Started
from pd_engine.vllm.files import ServedFiles
from pd_engine.vllm.jobs import HangUp, Post
from tests.sim import model
from tests.sim.audit import SUBMISSIONS
from tests.sim.worker import Worker
from tests.sim.world import Process, require

LEASE_SECONDS, STEP_SECONDS, POLL_SECONDS = 6, 0.008, 0.2


class Vllm(Process):
    def __init__(self, worker):
        super().__init__(worker.world, f"{worker.name}/vllm")
        self.worker = worker
        self.sequences, self.exports, self.cache = {}, {}, {}
        self.read_seconds = 0.005
        self.stalled = self.was_ignored = False

    def call(self, call):
        if isinstance(call, HangUp):
            self.sequences.pop(call.number, None)
            return
        body = json.loads(msgspec.json.encode(call.body))
        if isinstance(call, Post):
            self.sequences[call.number] = body
            ticket = body.get("kv_transfer_params", {})
            action = self._read if "name" in ticket else self._compute
            self._later(
                self.read_seconds if "name" in ticket else STEP_SECONDS, action, call.number
            )
        else:
            ticket = body["kv_transfer_params"]
            self.world.reached["export released unread"] += 1
            self._source(ticket).exports.pop(ticket["name"], None)

    def _later(self, seconds, action, number, *args):
        def run():
            if number in self.sequences and self.stalled:
                self.was_ignored = True
            elif number in self.sequences:
                action(number, *args)

        self.world.after(self.world.jitter(seconds) if seconds < 1 else seconds, self, run)

    def _source(self, ticket):
        return self.worker.fleet.all_workers[ticket["worker"]].ranks[0]

    def _read(self, number):
        body = self.sequences[number]
        ticket = body["kv_transfer_params"]
        source = self._source(ticket)
        if not source.alive:
            del self.sequences[number]
            self._answer("ended", number, None, Failure(Code.INTERNAL_ERROR, "the read failed"))
        elif not source.running:
            self._later(POLL_SECONDS, self._read, number)
        else:
            tag, expires = source.exports.pop(ticket["name"], (None, -math.inf))
            self.world.reached["late read"] += self.world.now >= expires
            self.cache.setdefault(_key(body), tag if self.world.now < expires else model.GARBAGE)
            self._later(STEP_SECONDS, self._compute, number)

    def _compute(self, number):
        body = self.sequences[number]
        right = model.extend([], self.worker.weights, body["token_ids"])[-1]
        tag = self.cache.setdefault(_key(body), right)
        if body.get("stream"):
            self._generate(number, tag, body["sampling_params"]["max_tokens"])
            return
        del self.sequences[number]
        self.exports[number] = tag, self.world.now + LEASE_SECONDS
        ticket = {"worker": self.worker.settings.incarnation, "name": number}
        self._answer("ended", number, json.dumps(ticket).encode(), None)

    def _generate(self, number, tag, left):
        token = model.next_token(tag, Sampling(max_tokens=1))
        self._answer("produced", number, [Sample(token)])
        if left > 1 and token not in self.sequences[number]["sampling_params"]["stop_token_ids"]:
            self._later(STEP_SECONDS, self._generate, number, hash((tag, token)), left - 1)
        else:
            del self.sequences[number]
            self._answer("ended", number, None, None)

    def _answer(self, event, *args):
        worker = self.worker
        self.world.post(
            (self.name, "answers"), self.world.jitter(0.0005), worker, worker.heard, event, args
        )


def _key(body):
    return body["cache_salt"], tuple(body["token_ids"])


class _Audit:
    """Every submission gets one reply, and every `Reserve` one `TransferEnded`."""

    def __init__(self, worker):
        self._worker, self._owed = worker, set()

    def receiving(self, session, message):
        if isinstance(message, SUBMISSIONS):
            self._owed.add((session, message.attempt, messages.Reply))
        if isinstance(message, messages.Reserve):
            self._owed.add((session, message.attempt, messages.TransferEnded))

    def closed(self, session):
        self._owed = {entry for entry in self._owed if entry[0] != session}

    def advanced(self, effects):
        for session, message in effects.messages:
            if isinstance(message, messages.Reply | messages.TransferEnded):
                entry = session, message.attempt, type(message)
                require(entry in self._owed, "{} was sent twice", entry)
                self._owed.remove(entry)

    def at_rest(self):
        require(not self._owed, "{} were never sent", self._owed)
        require(not self._worker.core.serving.jobs, "jobs are left on {}", self._worker.name)


class VllmWorker(Worker):
    def _start(self):
        settings = self.settings = msgspec.structs.replace(
            self.settings, vllm_lease_seconds=LEASE_SECONDS
        )
        self.core, self.audit, self.ranks = (
            Adapter(settings, 0, self.now()),
            _Audit(self),
            [Vllm(self)],
        )
        blocks = settings.kv_cache_tokens // settings.block_size
        files = ServedFiles(Assets(model.VOCABULARY, {}), "", settings.model)
        started = Started("0", files, 4096, settings.block_size, blocks, [])
        self.world.after(0.2, self, lambda: self._tell(self.core.started, started, self.now()))

    def now(self):
        return self.world.now

    def heard(self, event, args):
        self.log("<- vLLM", event, *args)
        self._tell(getattr(self.core.serving, event), *args, self.now())

    def tick(self):
        [vllm] = self.ranks
        if not vllm.alive:
            self.die(1, str(FatalError(Cause.RANK_LOST, "vLLM has ended")))
        elif vllm.running and self.core.serving:
            # The answer to a probe comes behind all that vLLM has said before it.
            probed = setattr, self.core.serving, "alive_at", self.now()
            self.world.post((vllm.name, "answers"), 0, self, *probed)
        super().tick()

    def _carry_out(self, commands):
        [vllm] = self.ranks
        for call in self.core.take_calls():
            self.log("vLLM:", call)
            self.world.post((vllm.name, "calls"), self.world.jitter(0.0005), vllm, vllm.call, call)

    def _as_sent(self, message):
        return message
