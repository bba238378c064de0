"""Brings the warnings of workers that serve slowly, such as `KernelFallback`, into the status.

A warning makes the cluster `Degraded` and nothing more. The worker stays ready and is not replaced,
because its replacement would run on the same software and hardware and warn in the same way.
"""

import re
from collections.abc import Iterable

from pd_admin.fleet import MAX_WARNINGS, FleetView, WorkerView, WorkerWarning
from pd_operator.api.status import Problem, Worker

WORKERS_WITH_MESSAGES = 10
"""Further workers of a pool keep only their reasons, or a large fleet's status could outgrow etcd."""

TENANTS_INVALID = "InvalidTenants"

_ONE_WORD = re.compile("[A-Z][A-Za-z0-9]*")


def accumulate(worker: Worker, view: WorkerView | None) -> list[WorkerWarning]:
    """Adds what the coordinators now report to the worker's recorded warnings, one for each reason.

    None is ever removed, so a coordinator that is silent or behind cannot cause a second Event.
    """
    by_reason = {warning.reason: warning for warning in worker.warnings}
    for warning in view.warnings if view else ():
        reason = warning.reason if _ONE_WORD.fullmatch(warning.reason) else "WorkerWarning"
        by_reason[reason] = WorkerWarning(reason=reason, message=warning.message)
    return list(by_reason.values())[:MAX_WARNINGS]


def summarize(workers: Iterable[Worker | WorkerView]) -> Problem | None:
    """Describes the first warning of these workers, and says how many others share its reason."""
    warned = [worker for worker in workers if worker.warnings]
    if not warned:
        return None
    first = warned[0].warnings[0]
    others = sum(any(w.reason == first.reason for w in worker.warnings) for worker in warned[1:])
    who = f"{warned[0].name} and {others} more" if others else warned[0].name
    return Problem(reason=first.reason, message=f"{who}: {first.message}")


def of_tenants(fleet: FleetView) -> Problem | None:
    """A broken tenants file is only a warning too, because the last good one stays in force."""
    if fleet.tenants_problem is None:
        return None
    message = f"The tenants file is broken, so the last good one is used: {fleet.tenants_problem}"
    return Problem(reason=TENANTS_INVALID, message=message)


def drop_surplus_messages(workers: list[Worker]) -> list[Worker]:
    warned = [worker.incarnation for worker in workers if worker.warnings]
    surplus = set(warned[WORKERS_WITH_MESSAGES:])
    return [_reasons_only(w) if w.incarnation in surplus else w for w in workers]


def _reasons_only(worker: Worker) -> Worker:
    reasons = [WorkerWarning(reason=warning.reason) for warning in worker.warnings]
    return worker.model_copy(update={"warnings": reasons})
