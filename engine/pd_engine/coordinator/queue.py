"""The order in which a cohort's waiting requests start.

1. The lowest priority number goes first.
2. Within a priority, the tenant that has been served the fewest tokens for its weight goes first.
   Prompt tokens count when a choice starts, and generated ones as they arrive. A tenant that had
   nothing waiting is brought level with the others, so that idle time earns it no credit.
3. Within a tenant, requests go in order of arrival. One with many choices goes to the back after
   each turn, and never runs so many at once that no other request could start.
"""

import math
from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field

from pd_engine.protocol.request import EngineRequest

CHOICES_A_TURN = 16

# Estimates of what a waiting request keeps in memory.
_BYTES_FOR_A_BODY_BYTE = 4
_BYTES_FOR_A_TOKEN = 40
_BYTES_FOR_A_CHOICE = 2048


@dataclass(slots=True, eq=False)
class Flow:
    """One tenant's requests of one priority. It lasts while any of them is waiting or running."""

    tenant: str
    priority: int
    weight: float = 1
    service: float = 0
    """The tokens that it has been served, divided by its weight."""
    waiting: list["Entry"] = field(default_factory=list)
    """In order of `place`."""
    waiting_bytes: int = 0
    entries: int = 0


@dataclass(slots=True, eq=False)
class Entry:
    """One client's request."""

    flow: Flow
    arrival: int
    place: int
    bytes: int
    waiting: list[EngineRequest] = field(default_factory=list)
    running: int = 0
    started: int = 0
    """How many times one of its choices has started."""
    ran_at: float = -math.inf
    """When it was last seen to have a choice running."""


class FairQueue:
    """It also keeps track of the choices that have started, until `remove` is called for them."""

    def __init__(self) -> None:
        self.most_running = 1
        """How many choices of one request may run at a time."""
        self.requests = 0
        """How many requests have a choice waiting. `len` counts the choices."""
        self.bytes = 0
        self._choices = 0
        self._entries: dict[str, Entry] = {}
        self._flows: dict[tuple[str, int], Flow] = {}
        self._backlogged: dict[Flow, None] = {}
        self._clocks: dict[int, float] = {}
        """For each priority, the `service` that the last flow to start a choice had by then."""
        self._places = 0

    def __len__(self) -> int:
        return self._choices

    def flow(self, tenant: str, priority: int) -> Flow | None:
        return self._flows.get((tenant, priority))

    def entries(self) -> list[Entry]:
        return [entry for flow in self._backlogged for entry in flow.waiting]

    def newest(self) -> Iterator[Entry]:
        """Each flow's last request among those of which nothing has started."""
        for flow in self._backlogged:
            if entry := next((e for e in reversed(flow.waiting) if not e.started), None):
                yield entry

    def add(self, request: EngineRequest) -> None:
        entry = self._entries.get(request.request_id) or self._new_entry(request)
        if entry.waiting:
            self._unlist(entry)
        if not entry.waiting or entry.waiting[-1].prompt is not request.prompt:
            entry.bytes += _BYTES_FOR_A_TOKEN * len(request.prompt)
        entry.bytes += _BYTES_FOR_A_CHOICE
        entry.waiting.append(request)
        self._choices += 1
        self._list(entry)

    def first(self) -> EngineRequest | None:
        """The choice that should start next."""
        best, best_rank = None, None
        for flow in self._backlogged:
            if entry := next((e for e in flow.waiting if e.running < self.most_running), None):
                rank = flow.priority, flow.service, entry.place
                if best_rank is None or rank < best_rank:
                    best, best_rank = entry, rank
        return best.waiting[0] if best else None

    def siblings(self, request: EngineRequest) -> list[EngineRequest]:
        """The other waiting choices of its request that may start together with it."""
        entry = self._entries[request.request_id]
        room = self.most_running - entry.running - (request in entry.waiting)
        return [other for other in entry.waiting if other is not request][: max(0, room)]

    def start(self, request: EngineRequest) -> None:
        entry = self._entries[request.request_id]
        flow = entry.flow
        self._clocks[flow.priority] = max(self._clocks[flow.priority], flow.service)
        if request.sampling.choice == 0 and not request.generated:
            flow.service += len(request.prompt) / flow.weight
        entry.running += 1
        entry.started += 1
        self._stop_waiting(entry, request)
        if entry.waiting and entry.started % CHOICES_A_TURN == 0:
            self._places += 1
            entry.place = self._places
            flow.waiting.remove(entry)
            flow.waiting.append(entry)

    def charge_token(self, request: EngineRequest) -> None:
        flow = self._entries[request.request_id].flow
        flow.service += 1 / flow.weight

    def put_back(self, request: EngineRequest) -> None:
        """A choice that must start again gets the place that its request had when it arrived."""
        entry = self._entries[request.request_id]
        if entry.waiting:
            self._unlist(entry)
        entry.running -= 1
        entry.waiting.insert(0, request)
        entry.place = entry.arrival
        self._choices += 1
        self._list(entry)

    def remove(self, request: EngineRequest) -> None:
        """Forgets a choice, whether it was waiting or running."""
        entry = self._entries[request.request_id]
        if request in entry.waiting:
            self._stop_waiting(entry, request)
        else:
            entry.running -= 1
        if entry.waiting or entry.running:
            return
        del self._entries[request.request_id]
        flow = entry.flow
        flow.entries -= 1
        if not flow.entries:
            del self._flows[flow.tenant, flow.priority]
            if all(other.priority != flow.priority for other in self._flows.values()):
                del self._clocks[flow.priority]

    def _new_entry(self, request: EngineRequest) -> Entry:
        caller = request.caller
        key = caller.tenant.name, caller.priority
        flow = self._flows.get(key) or self._flows.setdefault(key, Flow(*key))
        flow.weight = caller.tenant.weight
        flow.entries += 1
        if not flow.waiting:
            flow.service = max(flow.service, self._clocks.setdefault(flow.priority, 0))
        self._places += 1
        size = _BYTES_FOR_A_BODY_BYTE * caller.body_bytes
        entry = self._entries[request.request_id] = Entry(flow, self._places, self._places, size)
        return entry

    def _stop_waiting(self, entry: Entry, request: EngineRequest) -> None:
        entry.waiting.remove(request)
        self._choices -= 1
        if not entry.waiting:
            self._unlist(entry)

    def _list(self, entry: Entry) -> None:
        flow = entry.flow
        insort(flow.waiting, entry, key=lambda other: other.place)
        self._backlogged[flow] = None
        self.requests += 1
        self.bytes += entry.bytes
        flow.waiting_bytes += entry.bytes

    def _unlist(self, entry: Entry) -> None:
        flow = entry.flow
        flow.waiting.remove(entry)
        if not flow.waiting:
            del self._backlogged[flow]
        self.requests -= 1
        self.bytes -= entry.bytes
        flow.waiting_bytes -= entry.bytes
