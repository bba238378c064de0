"""A worker: the production leader core, in the simulator's shell."""

import itertools
import zlib

from msgspec.structs import replace

from pd_engine.leader.core import Leader
from pd_engine.leader.shell import AwakeClock
from pd_engine.protocol import commands, messages
from pd_engine.protocol.errors import Cause, FatalError
from tests.sim.audit import SUBMISSIONS, WorkerAudit
from tests.sim.rank import Rank
from tests.sim.world import Process, require

TICK_SECONDS = 0.25


class Worker(Process):
    def __init__(self, fleet, settings):
        super().__init__(fleet.world, f"{settings.name}.{settings.incarnation[:3]}")
        self.fleet = fleet
        self.settings = settings
        self.weights = zlib.crc32(settings.model.encode())
        self.clock = AwakeClock(self.world.now)
        self.skew = 0
        share = fleet.first_release_share
        self.shares_prompts = not share or self.world.random.random() >= share
        self.ends = {}
        self.message_log = []
        self.started_at = self.world.now
        self.exit = None
        self.powered_off = False
        self._silent_ticks, self._wake_at = 0, None
        self.every(TICK_SECONDS, self.tick)
        self._start()

    def _start(self):
        settings = self.settings
        self.core = Leader(settings, pid=0, now=self.now())
        self.audit = WorkerAudit(self)
        self.ranks = [Rank(self, index) for index in range(settings.shape.ranks)]
        for rank in self.ranks:
            rank.report(commands.Joined(settings.incarnation, rank.index, 0, settings.pod_name, ""))

    @property
    def role(self):
        return (self.core.serving or self.settings).role

    def now(self):
        return self.clock.read(self.world.now) + self.skew

    def opened(self, end):
        self.ends[end.id] = end
        self._tell(self.core.opened, end.id)

    def received(self, end, message):
        self.log("<-", message)
        if not self.shares_prompts:
            require(not isinstance(message, messages.Unshare), "{} cannot read that", self.name)
            if isinstance(message, SUBMISSIONS):
                message = replace(message, data=replace(message.data, shared_prompt=0))
        self.message_log.append((end, message))
        self.audit.receiving(end.id, message)
        self._tell(self.core.received, end.id, message, self.now())

    def closed(self, end, reason):
        self.log("session", end.id, "ended:", reason)
        del self.ends[end.id]
        self.audit.closed(end.id)
        self._tell(self.core.closed, end.id)

    def reported(self, rank, report):
        self.log("<- rank", rank, report)
        self.audit.reported(rank, report)
        self._tell(self.core.reported, rank, report, self.now())

    def terminate(self):
        self.log("SIGTERM")
        self._tell(self.core.drain, self.now())

    def die(self, code, message="", power_off=False):
        if not self.alive:
            return
        self.log("exits", code, message)
        self.world.reached[f"exit {message.partition(':')[0] or code}"] += 1
        for process in (self, *self.ranks):
            process.alive = False
        self.powered_off = power_off
        if not power_off:
            self.exit = code, message
            for end in self.ends.values():
                end.disconnect()
            self.fleet.pods_changed()

    def tick(self):
        for end in list(self.ends.values()):
            end.tick()
        self._silent_ticks = (
            0 if all(rank.running for rank in self.ranks) else self._silent_ticks + 1
        )
        if self._silent_ticks * TICK_SECONDS >= self.settings.peer_seconds:
            self.die(1, str(FatalError(Cause.RANK_LOST, "a rank fell silent")))
        network, known = self.fleet.network, [end.peer.owner for end in self.ends.values()]
        for coordinator in self.fleet.coordinators:
            cut = network.is_cut(self, coordinator) or network.is_cut(coordinator, self)
            if self.alive and coordinator.running and coordinator not in known and not cut:
                network.connect(self, coordinator, self.settings.peer_seconds)
        self._advance()

    def _advance(self):
        self._tell(lambda: None, may_wait=False)

    def _tell(self, event, *args, may_wait=True):
        """Like the real shell, it sometimes applies several events before it advances the core."""
        if not self.alive:
            return
        try:
            event(*args)
            if may_wait and self.world.lags():
                self.world.after(self.world.jitter(0.001), self, self._advance)
                return
            effects = self.core.advance(self.now())
        except FatalError as error:
            self.die(1, str(error))
            return
        self.audit.advanced(effects)
        self._carry_out(effects.commands)
        for session, end in self.ends.items():
            if packet := [self._as_sent(sent) for to, sent in effects.messages if to == session]:
                end.send(*packet)
        if effects.wake_at not in (None, self._wake_at):
            self._wake_at = effects.wake_at
            self.world.reached["step planned late"] += 1
            self.world.after(effects.wake_at - self.now(), self, self._advance)
        if effects.drained:
            self.die(0)

    def _carry_out(self, commands):
        for command, rank in itertools.product(commands, self.ranks):
            seconds = self.world.jitter(0.0002)
            self.world.post((rank.name, "commands"), seconds, rank, rank.execute, command)
        for command in commands:
            self.log("ranks:", command)

    def _as_sent(self, message):
        if isinstance(message, messages.Offer):
            return replace(message, shares_prompts=self.shares_prompts)
        return message
