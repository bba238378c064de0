"""What a stage of the doctor is given, and what it gives back.

A stage is a module with a function `checks(context: Context) -> Iterator[Check]`. It runs in a
process of its own, and each check is recorded as soon as it is yielded.
"""

import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Literal

import msgspec

from pd_engine.protocol.errors import FatalError

REPORT_A_BUG = "this is a fault in pdcluster or a library; report it, with the doctor's JSON report"
_TRACEBACK_FRAMES = 12


class Outcome(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"


class Check(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    outcome: Outcome
    found: str
    """One line that says what was seen."""
    remedy: str = ""
    """What to do about a warning or a failure."""
    figures: dict[str, float] = {}
    """Measurements for programs to read. A key is in camelCase and ends in its unit."""
    detail: str = ""
    """A traceback or the end of a log."""


def ok(name: str, found: str, **figures: float) -> Check:
    return Check(name, Outcome.OK, found, figures=_plain(figures))


def warning(name: str, found: str, remedy: str, **figures: float) -> Check:
    return Check(name, Outcome.WARNING, found, remedy, _plain(figures))


def failed(name: str, found: str, remedy: str, **figures: float) -> Check:
    return Check(name, Outcome.FAILED, found, remedy, _plain(figures))


def _plain(figures: dict[str, float]) -> dict[str, float]:
    """numpy's and torch's scalars cannot be encoded, and JSON has no NaN or infinity."""
    return {key: float(value) for key, value in figures.items() if abs(value) < float("inf")}


class CheckError(Exception):
    """Fails a check for a known cause, from however deep inside it."""

    def __init__(self, found: str, remedy: str, detail: str = "") -> None:
        super().__init__(found)
        self.remedy, self.detail = remedy, detail


def worst(checks: Iterable[Check]) -> Outcome:
    return max((check.outcome for check in checks), key=list(Outcome).index, default=Outcome.OK)


def guarded(name: str, run: Callable[[], Check | Iterable[Check]]) -> Iterator[Check]:
    """Yields the checks of `run`. An exception becomes a failed check, so that the stage goes on."""
    try:
        result = run()
        yield from [result] if isinstance(result, Check) else result
    except CheckError as error:
        yield Check(name, Outcome.FAILED, str(error), error.remedy, detail=error.detail)
    except ModuleNotFoundError as error:
        yield failed(name, f"{error.name} is not installed", "install pdcluster[doctor]")
    except FatalError as error:
        cause, _, remedy = str(error).partition("; ")
        yield failed(name, cause, remedy or REPORT_A_BUG)
    except Exception as error:
        found = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        detail = traceback.format_exc(limit=-_TRACEBACK_FRAMES)
        yield Check(name, Outcome.FAILED, found, REPORT_A_BUG, detail=detail)


@dataclass(frozen=True)
class Context:
    device: Literal["cpu", "cuda"]
    full: bool
    folder: Path
    """Scratch space that the stages share. It is removed when the doctor ends."""
    deadline: float
    """The `time.monotonic()` at which the stage is killed."""
    device_was_named: bool = False

    @property
    def cuda(self) -> bool:
        return self.device == "cuda"

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()
