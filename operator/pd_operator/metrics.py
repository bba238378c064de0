"""The operator's own metrics. Every label has a bounded set of values."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from pd_operator.api.names import ROLES
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import PDClusterStatus
from pd_operator.autoscale.metrics import AutoscalerMetrics

_POOL = ("namespace", "pdcluster", "role")
_MAX_REASONS = 32


class Metrics:
    """The `namespace` label is the PDCluster's, so Prometheus must be set to honour labels."""

    def __init__(self) -> None:
        disable_created_metrics()
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._seconds = Histogram(
            "pdcluster_operator_reconcile_seconds",
            "Time to reconcile one cluster.",
            buckets=(0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30),
            registry=registry,
        )
        self._errors = Counter(
            "pdcluster_operator_reconcile_errors_total",
            "Reconciliations that ended in an error.",
            registry=registry,
        )
        self._replacements = Counter(
            "pdcluster_operator_replacements_total",
            "Workers replaced because of a fault.",
            (*_POOL, "reason"),
            registry=registry,
        )
        self._desired = Gauge(
            "pdcluster_operator_desired_workers",
            "Workers that a pool should have.",
            _POOL,
            registry=registry,
        )
        self._ready = Gauge(
            "pdcluster_operator_ready_workers",
            "Workers of a pool that are ready.",
            _POOL,
            registry=registry,
        )
        self._autoscaler = AutoscalerMetrics()
        registry.register(self._autoscaler)
        self._reasons: set[str] = set()

    @contextmanager
    def reconciling(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        except Exception:
            self._errors.inc()
            raise
        finally:
            self._seconds.observe(time.perf_counter() - started)

    def replaced(self, namespace: str, name: str, role: str, reason: str) -> None:
        # A reason may be arbitrary text from a container's termination message, so the set is
        # bounded.
        if reason.isascii() and reason.isalnum() and len(self._reasons) < _MAX_REASONS:
            self._reasons.add(reason)
        known = reason if reason in self._reasons else "Other"
        self._replacements.labels(namespace, name, role, known).inc()

    def count_workers(self, namespace: str, name: str, status: PDClusterStatus) -> None:
        for role in ROLES:
            self._desired.labels(namespace, name, role).set(status.pool(role).desired_replicas)
            self._ready.labels(namespace, name, role).set(status.pool(role).ready_replicas)

    def show_autoscaling(
        self, namespace: str, name: str, spec: PDClusterSpec | None, status: PDClusterStatus
    ) -> None:
        if spec and spec.autoscaling and status.autoscaling:
            self._autoscaler.clusters[namespace, name] = spec.autoscaling, status.autoscaling
        else:
            self._autoscaler.clusters.pop((namespace, name), None)

    def forget(self, namespace: str, name: str) -> None:
        self._autoscaler.clusters.pop((namespace, name), None)
        for role in ROLES:
            self._desired.remove(namespace, name, role)
            self._ready.remove(namespace, name, role)
            for reason in (*self._reasons, "Other"):
                self._replacements.remove(namespace, name, role, reason)

    def render(self) -> bytes:
        return generate_latest(self._registry)
