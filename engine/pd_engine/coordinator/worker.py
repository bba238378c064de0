"""A worker as one coordinator sees it, for the length of one session."""

from dataclasses import dataclass, field
from enum import StrEnum

from pd_engine.coordinator.attempt import Attempt, Route
from pd_engine.protocol.messages import Hello, Offer, Status, Totals

FIRST_BACKOFF_SECONDS = 0.25
LONGEST_BACKOFF_SECONDS = 8


class WorkerState(StrEnum):
    STARTING = "Starting"
    READY = "Ready"
    DRAINING = "Draining"
    LOST = "Lost"


@dataclass(slots=True)
class PairHealth:
    """How transfers from one prefill worker to a decode worker have been going."""

    failures: int = 0
    avoid_until: float = 0
    transfer_deadlines: dict[int, float] = field(default_factory=dict)
    """By abandoned attempt: when its `TransferEnded` becomes overdue."""

    def is_usable(self, now: float) -> bool:
        return now >= self.avoid_until and all(
            now < due for due in self.transfer_deadlines.values()
        )

    def back_off(self, now: float) -> None:
        if now >= self.avoid_until:  # one fault fails many transfers, and counts once
            pause = min(
                FIRST_BACKOFF_SECONDS * 2 ** min(self.failures, 16), LONGEST_BACKOFF_SECONDS
            )
            self.failures += 1
            self.avoid_until = now + pause


@dataclass(slots=True, eq=False)
class Worker:
    session: int
    hello: Hello
    state: WorkerState = WorkerState.STARTING
    offer: Offer | None = None
    status: Status = field(default_factory=Status)
    totals: Totals = field(default_factory=Totals)
    routes: dict[int, Route] = field(default_factory=dict)
    open_transfers: dict[int, Attempt] = field(default_factory=dict)
    """Reservations whose `TransferEnded` has yet to come."""
    pairs: dict[str, PairHealth] = field(default_factory=dict)
    """By the incarnation of each prefill worker that has been introduced to this one."""
    prefixes: set[int] = field(default_factory=set)
    recent: float = 0
    """A fading count of the routes that it was given."""
    sent_goodbye: bool = False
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
        return self.serves.max_sequences - self.status.spare_sequences + len(self._unseen)

    @property
    def backlog(self) -> int:
        return self.status.backlog + self._unseen_tokens

    @property
    def is_contested(self) -> bool:
        """Other coordinators have work there, and nothing of ours is waiting behind it."""
        return self.occupancy > len(self.routes) and not self._unseen

    def has_room(self, blocks: int) -> bool:
        room = self.status.spare_blocks - self._unseen_blocks
        return blocks <= room and self.occupancy < self.serves.max_sequences

    def can_read_from(self, prefill: "Worker", now: float) -> bool:
        pair = self.pairs.get(prefill.hello.incarnation)
        return pair is None or pair.is_usable(now)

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
