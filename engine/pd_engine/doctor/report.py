"""The doctor's report, as JSON and as text."""

import textwrap
from collections import Counter
from pathlib import Path

import msgspec

from pd_engine.doctor.check import Check, Outcome


class StageReport(msgspec.Struct):
    name: str
    outcome: Outcome
    seconds: float
    checks: list[Check]


class Report(msgspec.Struct):
    full: bool
    pending: list[str]
    """The stages that have not ended."""
    outcome: Outcome = Outcome.FAILED
    """The worst of all checks. It is `failed` for as long as a stage is pending."""
    seconds: float = 0
    stages: list[StageReport] = []

    def json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self).decode())

    def save(self, path: Path) -> None:
        """A reader sees the old report or the new one, and never a part of either."""
        draft = path.with_name(f".{path.name}.part")
        draft.write_text(self.json() + "\n")
        draft.replace(path)

    def summary(self) -> str:
        checks = [(stage.name, check) for stage in self.stages for check in stage.checks]
        counts = Counter(check.outcome for _, check in checks)
        lines = [
            f"{counts[Outcome.OK]} ok, {counts[Outcome.WARNING]} with a warning and "
            f"{counts[Outcome.FAILED]} failed, in {self.seconds:.0f} s."
        ]
        lines += [
            f"  {stage}, {check.name}: {check.found}"
            for stage, check in checks
            if check.outcome is Outcome.FAILED
        ]
        if self.pending:
            lines.append(
                f"These stages did not run, or not to their end: {', '.join(self.pending)}."
            )
        return "\n".join(lines)


def describe(check: Check) -> str:
    label = "FAILED" if check.outcome is Outcome.FAILED else check.outcome
    notes = [check.remedy and f"What to do: {check.remedy}", check.detail]
    indented = [textwrap.indent(note, " " * 11) for note in notes if note]
    return "\n".join([f"  {label:<9}{check.name}: {check.found}", *indented])
