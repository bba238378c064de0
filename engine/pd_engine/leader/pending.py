"""Collects the ranks' reports. A command has ended only when every rank has reported on it."""

from pd_engine.protocol.commands import (
    Command,
    Compile,
    CompileEnded,
    Copy,
    CopyEnded,
    Read,
    ReadEnded,
    Step,
    StepEnded,
)

CommandEnded = StepEnded | CopyEnded | CompileEnded | ReadEnded


class PendingCommands:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._reports: dict[int, dict[int, CommandEnded]] = {}
        self._in_order: dict[int, None] = {}
        """All in flight but the reads, which wait on another worker, so `imports.py` times them."""
        self._progressed_at = 0.0

    def sent(self, command: Command, now: float) -> None:
        if isinstance(command, Step | Copy | Compile | Read):
            self._reports[command.number] = {}
        if isinstance(command, Step | Copy | Compile):
            if not self._in_order:
                self._progressed_at = now
            self._in_order[command.number] = None

    def record(self, rank: int, report: CommandEnded, now: float) -> list[CommandEnded] | None:
        """Returns every rank's report, in rank order, if this one was the last."""
        reports = self._reports[report.number]
        assert rank not in reports
        reports[rank] = report
        if len(reports) < self._ranks:
            return None
        del self._reports[report.number]
        if report.number == next(iter(self._in_order), None):
            self._progressed_at = now
        self._in_order.pop(report.number, None)
        return [reports[rank] for rank in range(self._ranks)]

    def stalled_ranks(self, since: float) -> list[int]:
        """The ranks yet to report the oldest of those, if it has been the oldest ever `since`."""
        if not self._in_order or self._progressed_at > since:
            return []
        reports = self._reports[next(iter(self._in_order))]
        return [rank for rank in range(self._ranks) if rank not in reports]
