"""What the dashboard knows about each cluster. The reconcilers write to it on the event loop."""

import time
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import PDClusterStatus
from pd_operator.dashboard.history import History
from pd_operator.metrics import Metrics
from pd_operator.presentation.health import Evidence, reconciled

_MAX_EVENTS = 50


@dataclass(frozen=True, slots=True)
class RecentEvent:
    at: float
    reason: str
    message: str
    warning: bool
    count: int = 1


@dataclass(eq=False)
class ClusterRecord:
    namespace: str
    name: str
    spec: PDClusterSpec | None = None
    status: PDClusterStatus = field(default_factory=PDClusterStatus)
    coordinators: Mapping[str, str] = field(default_factory=dict)
    """The admin URL of each coordinator, by name."""
    passing: Collection[str] = ()
    """Those of them that are starting or ending."""
    in_reach: bool = True
    """An operator outside its Kubernetes cluster cannot reach the coordinators."""
    events: deque[RecentEvent] = field(default_factory=lambda: deque(maxlen=_MAX_EVENTS))
    """The recent events, with the newest first."""
    history: History = field(default_factory=History)
    gathered: Evidence = field(default_factory=Evidence)
    """The coordinators' latest answers, with the status as it was when they were asked."""
    gathered_at: float = 0.0
    heard_at: float | None = None
    """When any coordinator last answered."""
    asked_at: float = 0.0
    scraped_at: float = 0.0
    """When they were last asked for their metrics too."""
    viewed_at: float = 0.0

    def evidence(self, now: float) -> Evidence:
        answers = self.gathered.answers if self.in_reach else None
        passing = {*self.gathered.passing, *self.passing}
        current = Evidence(self.status, answers, now - self.gathered_at, passing)
        return reconciled(replace(current, status=self.gathered.status or self.status), current)


class ClusterRegistry:
    def __init__(self) -> None:
        self.metrics = Metrics()
        self.clusters: dict[tuple[str, str], ClusterRecord] = {}
        self.listed_at = 0.0
        """When someone last viewed the list of clusters."""

    def publish(
        self,
        namespace: str,
        name: str,
        *,
        spec: PDClusterSpec | None,
        status: PDClusterStatus,
        coordinators: Mapping[str, str],
        passing: Collection[str] = (),
        in_reach: bool = True,
    ) -> None:
        """Records a cluster's latest state.

        A local fleet's namespace is empty. `spec` is None when it could not be read.
        """
        cluster = self._cluster(namespace, name)
        cluster.spec, cluster.status, cluster.coordinators = spec, status, coordinators
        cluster.passing, cluster.in_reach = passing, in_reach
        self.metrics.count_workers(namespace, name, status)
        self.metrics.show_autoscaling(namespace, name, spec, status)

    def event(
        self, namespace: str, name: str, reason: str, message: str, *, warning: bool = False
    ) -> None:
        events = self._cluster(namespace, name).events
        count = 1
        if events and (events[0].reason, events[0].message) == (reason, message):
            count += events.popleft().count
        events.appendleft(RecentEvent(time.time(), reason, message, warning, count))

    def forget(self, namespace: str, name: str) -> None:
        if self.clusters.pop((namespace, name), None):
            self.metrics.forget(namespace, name)

    def _cluster(self, namespace: str, name: str) -> ClusterRecord:
        if (namespace, name) not in self.clusters:
            self.clusters[namespace, name] = ClusterRecord(namespace, name)
        return self.clusters[namespace, name]
