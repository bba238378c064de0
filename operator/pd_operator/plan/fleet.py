"""Combines the /admin/fleet answers of several coordinators into one view."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from pd_admin.fleet import FleetView, RequestCounts, TenantView, WaitingCounts, WorkerView
from pd_admin.load import add_up

_STATE_PRECEDENCE = ("Draining", "Ready", "Starting", "Lost")
"""When coordinators disagree on a worker's state, the earliest in this list wins. Draining is first
because a worker never returns from it, so it is always the newest information."""


def combine(answers: Iterable[FleetView | None]) -> FleetView:
    """Adds up requests, routes and load. A worker is lost only if all that list it agree."""
    fleets = [answer for answer in answers if answer is not None]
    views: dict[tuple[str, str], list[WorkerView]] = {}
    for fleet in fleets:
        for view in fleet.workers:
            views.setdefault((view.name, view.incarnation), []).append(view)
    return FleetView(
        cluster=fleets[0].cluster if fleets else "",
        dashboard_port=fleets[0].dashboard_port if fleets else None,
        uptime_seconds=max((fleet.uptime_seconds for fleet in fleets), default=0),
        draining=bool(fleets) and all(fleet.draining for fleet in fleets),
        can_serve=any(fleet.can_serve for fleet in fleets),
        asleep=bool(fleets) and all(fleet.asleep for fleet in fleets),
        tenants_problem=min(filter(None, (f.tenants_problem for f in fleets)), default=None),
        tenants=_tenants(fleets),
        requests=RequestCounts(
            queued=sum(fleet.requests.queued for fleet in fleets),
            active=sum(fleet.requests.active for fleet in fleets),
        ),
        waiting=WaitingCounts(
            prefill=sum(fleet.waiting.prefill for fleet in fleets),
            decode=sum(fleet.waiting.decode for fleet in fleets),
        ),
        load=add_up([fleet.load for fleet in fleets if fleet.load]),
        workers=[_merge(views[key]) for key in sorted(views)],
    )


def _tenants(fleets: list[FleetView]) -> list[TenantView]:
    sums: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for tenant in (tenant for fleet in fleets for tenant in fleet.tenants):
        sums[tenant.name].update(tenant.model_dump(exclude={"name"}))
    return [TenantView(name=name, **sums[name]) for name in sorted(sums)]


def _merge(views: list[WorkerView]) -> WorkerView:
    def precedence(view: WorkerView) -> tuple[int, int, float]:
        known = view.state in _STATE_PRECEDENCE
        order = _STATE_PRECEDENCE.index(view.state) if known else len(_STATE_PRECEDENCE)
        return order, -view.assignment, view.lost_seconds or 0

    routes = sum(view.routes for view in views)
    shared = {"routes": routes, "can_switch": all(view.can_switch for view in views)}
    rejoins = filter(None, (view.rejoined for view in views))
    rejoined = min(rejoins, key=lambda rejoin: rejoin.seconds, default=None)
    return min(views, key=precedence).model_copy(update={**shared, "rejoined": rejoined})
