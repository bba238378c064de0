"""Why a worker ended, in plain words, and whether trying again could help."""

import re
import signal

from pd_operator.api.status import Problem
from pd_operator.plan.observed import Exit, Pod

NEEDS_A_NEW_SPEC = frozenset({"InvalidSettings", "InvalidTopology"})
"""A worker that fails for these reasons is not retried, since the same spec would fail again."""
NEEDS_INTERVENTION = NEEDS_A_NEW_SPEC | {
    "ModelLoadFailed",
    "NoGpu",
    "OutOfMemory",
    "TransportUnavailable",
}
"""A retry after these reasons succeeds only once a person has fixed the cause."""

_SECONDARY_REASONS = ("RankLost", "LeaderLost", "Exited")
"""A worker's other pods end with these reasons after one pod has failed, so they are not the cause."""
_MAX_MESSAGE = 1000


def root_cause(pods: list[Pod]) -> Problem | None:
    """Returns why a worker ended, or None while all of its pods are alive."""
    problems = [explain(pod.exit) for pod in sorted(pods, key=lambda pod: pod.index) if pod.exit]
    return min(problems, key=lambda problem: problem.reason in _SECONDARY_REASONS, default=None)


def explain(end: Exit) -> Problem:
    said = end.message.strip()
    if end.reason == "OOMKilled":
        reason, message = "OutOfMemory", "killed at its memory limit; raise the pool's resources"
    elif match := re.search(r"unrecognized arguments: --needs-(\S+)", said):
        reason = "InvalidSettings"
        message = (
            f"the engine's image is too old for spec.{match[1]}; set spec.image to a newer one"
        )
    elif match := re.fullmatch(r"([A-Z][a-z]+(?:[A-Z][a-z]*)+): (.+)", said, re.DOTALL):
        reason, message = match[1], match[2]
    elif end.reason not in ("", "Error", "Completed"):
        reason, message = end.reason, said or f"ended as {end.reason}"
    else:
        reason = "Exited" if end.code == 0 else "Crashed"
        message = _describe(end.code) + (f": {said[-_MAX_MESSAGE // 2 :]}" if said else "")
    return Problem(reason=reason, message=message[:_MAX_MESSAGE], exit_code=end.code)


def _describe(code: int | None) -> str:
    if code is None:
        return "ended without an exit code"
    if code - 128 in list(signal.Signals):
        return f"killed by {signal.Signals(code - 128).name}"
    return f"exited with code {code}"
