"""Counts the ranks' reports: a command has ended only when it has ended on all of them."""

from pd_engine.protocol.commands import Command, Copy, CopyEnded, Read, ReadEnded, Step, StepEnded

CommandEnded = StepEnded | CopyEnded | ReadEnded


class PendingCommands:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._reports: dict[int, dict[int, CommandEnded]] = {}
        self._in_order: dict[int, None] = {}
        """Steps and copies that are out. Reads depend on a peer, and have timers of their own."""
        self._progress = 0.0

    def sent(self, command: Command, now: float) -> None:
        if isinstance(command, Step | Copy | Read):
            self._reports[command.number] = {}
        if isinstance(command, Step | Copy):
            if not self._in_order:
                self._progress = now
            self._in_order[command.number] = None

    def count(self, rank: int, report: CommandEnded, now: float) -> list[CommandEnded] | None:
        """Returns every rank's report, in rank order, if this one was the last."""
        reports = self._reports[report.number]
        assert rank not in reports
        reports[rank] = report
        if len(reports) < self._ranks:
            return None
        del self._reports[report.number]
        if report.number in self._in_order:
            del self._in_order[report.number]
            self._progress = now
        return [reports[rank] for rank in range(self._ranks)]

    def stalled_ranks(self, since: float) -> list[int]:
        """Those that owe the oldest step, if no step has ended after `since`."""
        if not self._in_order or self._progress > since:
            return []
        reports = self._reports[next(iter(self._in_order))]
        return [rank for rank in range(self._ranks) if rank not in reports]
