"""The leader's pure core for our own engine, which takes its ranks from loading to their exit."""

from pd_engine.leader.pending import CommandEnded, PendingCommands
from pd_engine.leader.serving import Serving
from pd_engine.leader.sessions import BaseLeader, Effects
from pd_engine.leader.startup import WorkerStartup
from pd_engine.protocol import commands
from pd_engine.protocol.commands import Report
from pd_engine.protocol.errors import Cause, FatalError, WarningReason
from pd_engine.protocol.messages import Status
from pd_engine.settings import WorkerSettings

SLOW_LINK_SECONDS = 300
"""How long the warning of a slow KV link stays after its last slow read."""


class Leader(BaseLeader[Serving]):
    def __init__(self, settings: WorkerSettings, pid: int, now: float) -> None:
        super().__init__(settings, pid, now)
        self._startup = WorkerStartup(self._outbox, settings)
        self._pending = PendingCommands(settings.shape.ranks)

    def reported(self, rank: int, report: Report, now: float) -> None:
        match report:
            case _ if isinstance(report, CommandEnded):
                assert self.serving
                if isinstance(report, commands.ReadEnded) and report.failure:
                    self.serving.imports.read_failed(report.number, report.failure)
                if reports := self._pending.record(rank, report, now):
                    self.serving.ended(reports, now)
            case commands.DrainAsked():
                self.drain(now)
            case commands.Warned():
                self._warnings.add(report.reason, report.message)
            case commands.Failed():
                raise FatalError(report.cause, report.message)
            case _:
                if loaded := self._startup.reported(rank, report):
                    self._begin_serving(Serving(self._outbox, self._settings, loaded, now))

    def advance(self, now: float) -> Effects:
        effects = super().advance(now)
        for command in effects.commands:
            self._pending.sent(command, now)
        return effects._replace(wake_at=self.serving.scheduler.wake_at) if self.serving else effects

    def _starting_status(self) -> Status:
        return self._startup.status()

    def _advance_serving(self, serving: Serving, now: float) -> None:
        serving.advance(now)
        self._warnings.expire(now)
        if slow_link := serving.imports.take_slow_link():
            remedy = "run `pd-engine doctor` on both nodes to see which path the KV takes"
            message = f"{slow_link} (transport {serving.offer.transport}); {remedy}"
            self._warnings.add(WarningReason.SLOW_KV_TRANSPORT, message, now + SLOW_LINK_SECONDS)

    def _check_timeouts(self, now: float) -> None:
        settings = self._settings
        if self.serving is None:
            if now >= self._startup_deadline:
                raise self._startup.overdue()
            return
        if ranks := self._pending.stalled_ranks(since=now - settings.stall_seconds):
            message = f"ranks {ranks} finished no step in {settings.stall_seconds:g} s"
            raise FatalError(Cause.STEP_STALLED, message)
        quarantine, limit = self.serving.imports.oldest_quarantine(), 2 * settings.replace_seconds
        if quarantine is not None and now - quarantine >= limit and self.drain_deadline is None:
            message = f"an abandoned KV read was still out after {limit:g} s"
            self._exit_error = FatalError(Cause.QUARANTINE_EXPIRED, message)
            self.drain(now)
