"""What coordinators say at /admin/fleet, and the one view that their answers add up to."""

from collections.abc import Iterable

from pd_admin.fleet import FleetView, RequestCounts, WaitingCounts, WorkerView

_BEST_NEWS_FIRST = ("Draining", "Ready", "Starting", "Lost")
"""Draining leads because a worker never returns from it, so it is always the later news."""


def combine(answers: Iterable[FleetView | None]) -> FleetView:
    """Requests and routes add up. A worker is lost only if no coordinator knows better."""
    fleets = [answer for answer in answers if answer is not None]
    sightings: dict[tuple[str, str], list[WorkerView]] = {}
    for fleet in fleets:
        for member in fleet.workers:
            sightings.setdefault((member.name, member.incarnation), []).append(member)
    return FleetView(
        cluster=fleets[0].cluster if fleets else "",
        uptime_seconds=max((fleet.uptime_seconds for fleet in fleets), default=0),
        draining=bool(fleets) and all(fleet.draining for fleet in fleets),
        can_serve=any(fleet.can_serve for fleet in fleets),
        requests=RequestCounts(
            queued=sum(fleet.requests.queued for fleet in fleets),
            active=sum(fleet.requests.active for fleet in fleets),
        ),
        waiting=WaitingCounts(
            prefill=sum(fleet.waiting.prefill for fleet in fleets),
            decode=sum(fleet.waiting.decode for fleet in fleets),
        ),
        workers=[_agree(sightings[key]) for key in sorted(sightings)],
    )


def _agree(sightings: list[WorkerView]) -> WorkerView:
    def staleness(member: WorkerView) -> tuple[int, float]:
        known = member.state in _BEST_NEWS_FIRST
        order = _BEST_NEWS_FIRST.index(member.state) if known else len(_BEST_NEWS_FIRST)
        return order, member.lost_seconds or 0

    routes = sum(member.routes for member in sightings)
    return min(sightings, key=staleness).model_copy(update={"routes": routes})
