"""What the coordinators' answers prove about a worker. Silence proves nothing."""

from pd_admin.fleet import FleetView, WorkerView
from pd_operator.api.status import Worker
from pd_operator.plan.fleet import combine
from pd_operator.plan.observed import Coordinators

DISCOVERY_SECONDS = 10
"""A coordinator this young may simply not have been found by a worker yet."""


class Evidence:
    def __init__(self, coordinators: Coordinators) -> None:
        answers = [fleet for fleet in coordinators.answers if fleet and not fleet.draining]
        self.answered = bool(answers)
        self.fleet: FleetView = combine(coordinators.answers)
        self._members = {member.incarnation: member for member in self.fleet.workers}
        self._views = [
            (fleet.uptime_seconds, {member.incarnation: member for member in fleet.workers})
            for fleet in answers
        ]

    def member(self, worker: Worker) -> WorkerView | None:
        return self._members.get(worker.incarnation)

    def state(self, worker: Worker) -> str | None:
        member = self.member(worker)
        return member.state if member else None

    def ready_everywhere(self, worker: Worker) -> bool:
        seen = [members.get(worker.incarnation) for _, members in self._views]
        return self.answered and all(member and member.state == "Ready" for member in seen)

    def lost_seconds(self, worker: Worker) -> float | None:
        """How long every coordinator that answers has been without it. None if one may have it."""
        if self.state(worker) not in (None, "Lost"):
            return None
        spans = []
        for uptime, members in self._views:
            if member := members.get(worker.incarnation):
                spans.append(member.lost_seconds or 0)
            elif uptime >= DISCOVERY_SECONDS:
                spans.append(uptime)
        return min(spans, default=None)

    def load(self, worker: Worker) -> tuple[int, int]:
        member = self.member(worker)
        return (member.routes, member.blocks.held) if member else (0, 0)
