"""A worker as one coordinator sees it, for the length of one session."""

from dataclasses import dataclass, field
from enum import StrEnum

from pd_engine.coordinator.request import Attempt, Route
from pd_engine.protocol.messages import Hello, Offer, Status, Totals

FIRST_BACKOFF_SECONDS = 0.25
LONGEST_BACKOFF_SECONDS = 8


class State(StrEnum):
    STARTING = "Starting"
    READY = "Ready"
    DRAINING = "Draining"
    LOST = "Lost"


@dataclass(slots=True)
class Pairing:
    """How transfers from one prefill worker to a decode worker have been going."""

    failures: int = 0
    shunned_until: float = 0
    drains_due: dict[int, float] = field(default_factory=dict)
    """By abandoned attempt: when its `Drained` becomes overdue."""

    def is_usable(self, now: float) -> bool:
        return now >= self.shunned_until and all(now < due for due in self.drains_due.values())

    def back_off(self, now: float) -> None:
        if now >= self.shunned_until:  # one fault fails many transfers, and counts once
            pause = min(
                FIRST_BACKOFF_SECONDS * 2 ** min(self.failures, 16), LONGEST_BACKOFF_SECONDS
            )
            self.failures += 1
            self.shunned_until = now + pause


@dataclass(slots=True, eq=False)
class Worker:
    session: int
    hello: Hello
    state: State = State.STARTING
    offer: Offer | None = None
    status: Status = field(default_factory=Status)
    totals: Totals = field(default_factory=Totals)
    routes: dict[int, Route] = field(default_factory=dict)
    undrained: dict[int, Attempt] = field(default_factory=dict)
    """Reservations whose `Drained` has yet to come."""
    pairings: dict[str, Pairing] = field(default_factory=dict)
    """By the incarnation of each prefill worker that has been introduced to this one."""
    prefixes: set[int] = field(default_factory=set)
    recent: float = 0
    """A fading count of the routes that it was given."""
    dismissed: bool = False
    lost_at: float = 0
    lost_reason: str = ""
    _unseen: set[int] = field(default_factory=set)
    _unseen_blocks: int = 0
    _unseen_tokens: int = 0

    @property
    def name(self) -> str:
        return self.hello.name

    @property
    def serves(self) -> Offer:
        assert self.offer is not None
        return self.offer

    @property
    def capacity(self) -> int:
        """The tokens of the longest sequence that it could hold."""
        offer = self.serves
        return min(offer.context_tokens, offer.source.blocks * offer.block_size)

    @property
    def occupancy(self) -> int:
        """Its sequences, from all coordinators."""
        return self.serves.seats - self.status.seats + len(self._unseen)

    @property
    def backlog(self) -> int:
        return self.status.backlog + self._unseen_tokens

    @property
    def is_contested(self) -> bool:
        """Other coordinators have work there, and nothing of ours is waiting behind it."""
        return self.occupancy > len(self.routes) and not self._unseen

    def has_room(self, blocks: int) -> bool:
        room = self.status.room - self._unseen_blocks
        return blocks <= room and self.occupancy < self.serves.seats

    def can_read_from(self, prefill: "Worker", now: float) -> bool:
        pairing = self.pairings.get(prefill.hello.incarnation)
        return pairing is None or pairing.is_usable(now)

    def add_route(self, route: Route) -> None:
        self.routes[route.attempt.id] = route
        self._unseen.add(route.attempt.id)
        self._unseen_blocks += route.blocks
        self._unseen_tokens += route.tokens

    def seen(self, route: Route) -> None:
        """The worker has spoken of this route, so its status counts it now."""
        if route.attempt.id in self._unseen:
            self._unseen.remove(route.attempt.id)
            self._unseen_blocks -= route.blocks
            self._unseen_tokens -= route.tokens

    def free_route(self, route: Route) -> None:
        self.seen(route)
        del self.routes[route.attempt.id]
