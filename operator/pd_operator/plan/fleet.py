"""What coordinators say at /admin/fleet, and the one view that their answers add up to."""

from collections.abc import Iterable

from pydantic import Field

from pd_operator.api.names import Role
from pd_operator.api.schema import Document

_BEST_NEWS_FIRST = ("Draining", "Ready", "Starting", "Lost")
"""Draining leads because a worker never returns from it, so it is always the later news."""


class Blocks(Document):
    total: int = 0
    free: int = 0
    cached: int = 0
    held: int = 0
    quarantined: int = 0


class Placement(Document):
    name: str = ""
    node: str = ""
    gpus: list[str] = []


class Member(Document):
    """A worker, as a coordinator sees it."""

    name: str
    incarnation: str
    role: Role
    state: str
    revision: str = ""
    fingerprint: str | None = None
    model_revision: str | None = None
    served_names: list[str] = []
    transport: str | None = None
    device: str | None = None
    block_size: int | None = None
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    pid: int = 0
    rank_pids: list[int] = []
    pods: list[Placement] = []
    routes: int = 0
    waiting: int = 0
    busy_ratio: float = 0
    blocks: Blocks = Field(default_factory=Blocks)
    host_blocks: Blocks = Field(default_factory=Blocks)
    lost_seconds: float | None = None
    lost_reason: str | None = None


class Requests(Document):
    queued: int = 0
    active: int = 0


class Waiting(Document):
    prefill: int = 0
    decode: int = 0


class Fleet(Document):
    """Parse an answer with `Fleet.model_validate_json`, which raises a ValueError on a bad one."""

    cluster: str = ""
    uptime_seconds: float = 0
    draining: bool = False
    can_serve: bool = False
    requests: Requests = Field(default_factory=Requests)
    waiting: Waiting = Field(default_factory=Waiting)
    workers: list[Member]


def combine(answers: Iterable[Fleet | None]) -> Fleet:
    """Requests and routes add up. A worker is lost only if no coordinator knows better."""
    fleets = [answer for answer in answers if answer is not None]
    sightings: dict[tuple[str, str], list[Member]] = {}
    for fleet in fleets:
        for member in fleet.workers:
            sightings.setdefault((member.name, member.incarnation), []).append(member)
    return Fleet(
        cluster=fleets[0].cluster if fleets else "",
        uptime_seconds=max((fleet.uptime_seconds for fleet in fleets), default=0),
        draining=bool(fleets) and all(fleet.draining for fleet in fleets),
        can_serve=any(fleet.can_serve for fleet in fleets),
        requests=Requests(
            queued=sum(fleet.requests.queued for fleet in fleets),
            active=sum(fleet.requests.active for fleet in fleets),
        ),
        waiting=Waiting(
            prefill=sum(fleet.waiting.prefill for fleet in fleets),
            decode=sum(fleet.waiting.decode for fleet in fleets),
        ),
        workers=[_agree(sightings[key]) for key in sorted(sightings)],
    )


def _agree(sightings: list[Member]) -> Member:
    def staleness(member: Member) -> tuple[int, float]:
        known = member.state in _BEST_NEWS_FIRST
        order = _BEST_NEWS_FIRST.index(member.state) if known else len(_BEST_NEWS_FIRST)
        return order, member.lost_seconds or 0

    routes = sum(member.routes for member in sightings)
    return min(sightings, key=staleness).model_copy(update={"routes": routes})
