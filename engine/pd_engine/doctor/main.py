"""Runs the doctor's stages one after another, within one time limit for them all."""

import signal
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import TextIO

from msgspec.structs import replace

from pd_engine.doctor.check import Outcome, worst
from pd_engine.doctor.report import Report, StageReport, describe
from pd_engine.doctor.stage_process import Device, Task, run_stage
from pd_engine.doctor.stages import STAGES, Stage, time_limit


def run(
    *, full: bool, only: list[str], device: Device, seconds: float, path: Path | None, as_json: bool
) -> int:
    """Returns the exit status: 1 if a check failed, and 0 if there were at most warnings."""
    stages = [s for s in STAGES if (s.name in only if only else full or not s.full_only)]
    report = Report(full, pending=[stage.name for stage in stages])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if path:
            report.save(path)
        with tempfile.TemporaryDirectory(prefix="pd-doctor-") as folder:
            progress = sys.stderr if as_json else sys.stdout
            _run_stages(stages, report, device, seconds, folder, path, progress)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    except OSError as error:
        hint = "--report and TMPDIR must name places that can be written to, and have room"
        print(f"pd-engine doctor: {error}; {hint}", file=sys.stderr)
        return 1
    print(report.json() if as_json else f"\n{report.summary()}")
    if path and not as_json:
        print(f"The report is in {path}.")
    return int(report.outcome is Outcome.FAILED)


def _run_stages(
    stages: list[Stage],
    report: Report,
    device: Device,
    seconds: float,
    folder: str,
    path: Path | None,
    progress: TextIO,
) -> None:
    started = time.monotonic()
    for index, stage in enumerate(stages):
        print(stage.title, file=progress, flush=True)
        began, checks = time.monotonic(), []
        deadline = began + time_limit(stage, stages[index + 1 :], started + seconds - began)
        with closing(run_stage(Task(stage.name, device, report.full, folder, deadline))) as results:
            for check in results:
                if stage.advisory and check.outcome is Outcome.FAILED:
                    check = replace(check, outcome=Outcome.WARNING)
                checks.append(check)
                print(describe(check), file=progress, flush=True)
        now = time.monotonic()
        report.stages.append(StageReport(stage.name, worst(checks), round(now - began, 1), checks))
        report.pending.remove(stage.name)
        if not report.pending:
            report.outcome = worst(check for ended in report.stages for check in ended.checks)
        report.seconds = round(now - started, 1)
        if path:
            report.save(path)
        if device == "cuda" and any(
            c.name == "driver" and c.outcome is Outcome.FAILED for c in checks
        ):
            break  # Every later check would fail too, and bury the cause.
