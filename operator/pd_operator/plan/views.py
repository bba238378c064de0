"""What the coordinators' answers show about each worker.

A coordinator that does not answer is left out, so its silence never makes a worker count as lost.
"""

from pd_admin.fleet import FleetView, WorkerView
from pd_operator.api.names import Role
from pd_operator.api.status import Worker
from pd_operator.plan.fleet import combine
from pd_operator.plan.observed import Coordinators

DISCOVERY_SECONDS = 10
"""A coordinator that is younger than this may not have been discovered by every worker yet."""


class CoordinatorViews:
    def __init__(self, coordinators: Coordinators) -> None:
        answers = [fleet for fleet in coordinators.answers if fleet and not fleet.draining]
        self.answered = bool(answers)
        self.fleet: FleetView = combine(coordinators.answers)
        self._combined = {view.incarnation: view for view in self.fleet.workers}
        self._answers = [
            (fleet.uptime_seconds, {view.incarnation: view for view in fleet.workers})
            for fleet in answers
        ]

    def of(self, worker: Worker) -> WorkerView | None:
        return self._combined.get(worker.incarnation)

    def state(self, worker: Worker) -> str | None:
        view = self.of(worker)
        return view.state if view else None

    def ready_everywhere(self, worker: Worker, role: Role) -> bool:
        seen = [by_incarnation.get(worker.incarnation) for _, by_incarnation in self._answers]
        return self.answered and all(v and v.state == "Ready" and v.role == role for v in seen)

    def lost_seconds(self, worker: Worker) -> float | None:
        """Returns how long the worker has been lost to every coordinator that answers.

        It returns None if any of them may still be in touch with it.
        """
        if self.state(worker) not in (None, "Lost"):
            return None
        spans = []
        for uptime, by_incarnation in self._answers:
            if view := by_incarnation.get(worker.incarnation):
                spans.append(view.lost_seconds or 0)
            elif uptime >= DISCOVERY_SECONDS:
                spans.append(uptime)
        return min(spans, default=None)

    def load(self, worker: Worker) -> tuple[int, int]:
        view = self.of(worker)
        return (view.routes, view.blocks.held) if view else (0, 0)
