"""Which requests a coordinator takes, and which it sheds when too many are waiting.

The request to shed has the highest priority number. Among those, it is the newest one of the tenant
that fills most of the queue for its weight. A request of which anything has started is never shed.
"""

from collections import Counter

from pd_engine.api.http.limits import WAITING_BYTES
from pd_engine.coordinator.membership import Membership
from pd_engine.coordinator.queue import Entry, FairQueue
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.tenant import Tenant


class Admission:
    def __init__(self, membership: Membership, max_queued_requests: int) -> None:
        self.open_requests: Counter[str] = Counter()
        """By tenant: the requests that have been let in and not yet answered."""
        self._tenants: dict[str, str] = {}
        """By request id."""
        self._membership = membership
        self._limit = max_queued_requests

    def open(self, request_id: str, tenant: Tenant) -> Failure | None:
        """Call `close` for it even if it is refused."""
        self._tenants[request_id] = tenant.name
        self.open_requests[tenant.name] += 1
        most = tenant.max_concurrent_requests
        if most is None or self.open_requests[tenant.name] <= most:
            return None
        message = f"the tenant {tenant.name} has reached its maxConcurrentRequests of {most}"
        return Failure(Code.OVERLOADED, f"{message}; try again when one has ended")

    def close(self, request_id: str) -> str | None:
        """Returns the name of its tenant, if it had one."""
        if (name := self._tenants.pop(request_id, None)) is not None:
            self.open_requests[name] -= 1
            if not self.open_requests[name]:
                del self.open_requests[name]
        return name

    def has_room(self, tenant: Tenant, priority: int | None) -> bool:
        """Whether a new request could wait, if need be in another's place.

        A `priority` of None stands for one that is not known yet and could be the lowest of all.
        """
        queues, places = self._queues(), max(1, self._limit)
        waiting = self._membership.awaiting_model + sum(queue.requests for queue in queues)
        if waiting < places and sum(queue.bytes for queue in queues) < WAITING_BYTES:
            return True
        victim = self._next_to_shed()
        if victim is None:
            # Nothing can make way, as while the fleet wakes. Each tenant still gets its share.
            return tenant.share < 1 and self.open_requests[tenant.name] <= places * tenant.share
        if priority is None:
            return True
        own = (priority, self._usage(tenant.name, priority, tenant.weight, more=1))
        return own < self._rank(victim)[:2]

    def surplus(self) -> Entry | None:
        """The request to shed, if more are waiting than may."""
        queues = self._queues()
        requests = sum(queue.requests for queue in queues)
        too_large = requests > 1 and sum(queue.bytes for queue in queues) > WAITING_BYTES
        return self._next_to_shed() if requests > self._limit or too_large else None

    def overload(self) -> Failure:
        large = sum(queue.bytes for queue in self._queues()) >= WAITING_BYTES
        limit = f"{WAITING_BYTES >> 20} MiB of requests" if large else f"{self._limit} requests"
        return Failure(Code.OVERLOADED, f"the queue is full ({limit}); try again later")

    def _queues(self) -> list[FairQueue]:
        return [cohort.queue for cohort in self._membership.cohorts.values()]

    def _next_to_shed(self) -> Entry | None:
        entries = (entry for queue in self._queues() for entry in queue.newest())
        return max(entries, key=self._rank, default=None)

    def _rank(self, entry: Entry) -> tuple[int, float, int]:
        flow = entry.flow
        usage = self._usage(flow.tenant, flow.priority, flow.weight)
        return flow.priority, usage, entry.waiting[0].arrival

    def _usage(self, tenant: str, priority: int, weight: float, more: int = 0) -> float:
        """The part of the queue's places or of its memory that a flow fills, for its weight."""
        flows = [flow for queue in self._queues() if (flow := queue.flow(tenant, priority))]
        places = (more + sum(len(flow.waiting) for flow in flows)) / max(1, self._limit)
        return max(places, sum(flow.waiting_bytes for flow in flows) / WAITING_BYTES) / weight
