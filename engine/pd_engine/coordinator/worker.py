"""A worker as one coordinator sees it, for the length of one session."""

from dataclasses import dataclass, field
from enum import StrEnum

from pd_engine.protocol.messages import Hello, Offer, Status, Totals

FIRST_BACKOFF_SECONDS = 0.25
LONGEST_BACKOFF_SECONDS = 8


class WorkerState(StrEnum):
    STARTING = "Starting"
    READY = "Ready"
    DRAINING = "Draining"
    LOST = "Lost"


@dataclass(slots=True)
class Route:
    """The room that one attempt takes on a worker."""

    submitted: bool
    """Whether the worker has been sent the attempt. If so, only its reply frees the route."""
    blocks: int
    tokens: int
    """This and `blocks` are added to the worker's load until its own status includes them."""


@dataclass(slots=True)
class PairHealth:
    """How transfers from one prefill worker to a decode worker have been going."""

    failures: int = 0
    avoid_until: float = 0
    transfer_deadlines: dict[int, float] = field(default_factory=dict)
    """For each attempt that ended in mid-transfer, when its `TransferEnded` becomes overdue."""

    def is_usable(self, now: float) -> bool:
        return now >= self.avoid_until and all(
            now < due for due in self.transfer_deadlines.values()
        )

    def back_off(self, now: float) -> None:
        if now >= self.avoid_until:  # One fault fails many transfers, but is counted once.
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
    """By attempt."""
    open_transfers: set[int] = field(default_factory=set)
    """The attempts for which it was sent `Reserve` and has not yet sent `TransferEnded`."""
    pairs: dict[str, PairHealth] = field(default_factory=dict)
    """By the incarnation of each prefill worker that has been introduced to this one."""
    prefixes: set[int] = field(default_factory=set)
    """The short hashes of the blocks in its prefix cache."""
    recent_routes: float = 0
    """A count of the routes that it was given, which its pool halves from time to time."""
    sent_goodbye: bool = False
    lost_at: float = 0
    lost_reason: str = ""
    """It stays after the worker has rejoined."""
    rejoins: int = 0
    joined_at: float = 0
    _unacknowledged: set[int] = field(default_factory=set)
    """The attempts that were routed here but are not yet included in `status`."""
    _unacknowledged_blocks: int = 0
    _unacknowledged_tokens: int = 0

    @property
    def name(self) -> str:
        return self.hello.name

    @property
    def serves(self) -> Offer:
        """The offer of a worker that is known to have loaded."""
        assert self.offer is not None
        return self.offer

    @property
    def capacity(self) -> int:
        """The length, in tokens, of the longest sequence that it could hold."""
        offer = self.serves
        return min(offer.context_tokens, offer.source.blocks * offer.block_size)

    @property
    def occupancy(self) -> int:
        """How many sequences it has, from all coordinators."""
        return self.serves.max_sequences - self.status.spare_sequences + len(self._unacknowledged)

    @property
    def backlog(self) -> int:
        return self.status.backlog + self._unacknowledged_tokens

    @property
    def is_filled_by_others(self) -> bool:
        """Whether other coordinators have sequences there, and none of ours is waiting there yet."""
        return self.occupancy > len(self.routes) and not self._unacknowledged

    def has_room(self, blocks: int) -> bool:
        room = self.status.spare_blocks - self._unacknowledged_blocks
        return blocks <= room and self.occupancy < self.serves.max_sequences

    def can_read_from(self, prefill: "Worker", now: float) -> bool:
        pair = self.pairs.get(prefill.hello.incarnation)
        return pair is None or pair.is_usable(now)

    def add_route(self, attempt: int, route: Route) -> None:
        self.routes[attempt] = route
        self._unacknowledged.add(attempt)
        self._unacknowledged_blocks += route.blocks
        self._unacknowledged_tokens += route.tokens

    def acknowledge(self, attempt: int) -> None:
        """The worker has sent a message about this attempt, so its status now includes the route."""
        if attempt in self._unacknowledged:
            self._unacknowledged.remove(attempt)
            self._unacknowledged_blocks -= self.routes[attempt].blocks
            self._unacknowledged_tokens -= self.routes[attempt].tokens

    def free_route(self, attempt: int) -> None:
        self.acknowledge(attempt)
        del self.routes[attempt]
