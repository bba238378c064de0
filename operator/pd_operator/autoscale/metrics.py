"""The autoscaler's latest decisions, as metrics of the operator."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from pd_operator.api.names import ROLES
from pd_operator.api.spec import Autoscaling
from pd_operator.api.status import AutoscalingStatus


class AutoscalerMetrics(Collector):
    def __init__(self) -> None:
        self.clusters: dict[tuple[str, str], tuple[Autoscaling, AutoscalingStatus]] = {}
        """By namespace and name."""

    def collect(self) -> Iterator[Metric]:
        attainment = _gauge("attainment_ratio", "Recent requests that met both latency targets.")
        target = _gauge("target_attainment_ratio", "Requests that should meet both targets.")
        chosen = _gauge("chosen_workers", "The size that it chose, and why.", "role", "cause")
        busy = _gauge("busy_workers", "Workers that the offered load would keep busy.", "role")
        startup = _gauge("startup_seconds", "How long workers have taken to start.", "role")
        for cluster, (targets, status) in self.clusters.items():
            target.add_metric(cluster, targets.attainment)
            if status.attainment is not None:
                attainment.add_metric(cluster, status.attainment)
            for role in ROLES:
                pool = status.pool(role)
                chosen.add_metric([*cluster, role, pool.cause], pool.desired_replicas)
                if pool.busy_workers is not None:
                    busy.add_metric([*cluster, role], pool.busy_workers)
                if pool.startup_seconds is not None:
                    startup.add_metric([*cluster, role], pool.startup_seconds)
        yield from (attainment, target, chosen, busy, startup)


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    name = f"pdcluster_operator_autoscaler_{name}"
    return GaugeMetricFamily(name, text, labels=("namespace", "pdcluster", *labels))
