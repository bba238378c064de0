"""The coordinator's metrics: its own counts of requests, and the workers' figures as last heard."""

from collections.abc import Iterator
from itertools import accumulate
from statistics import fmean
from typing import get_args

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from pd_engine.coordinator import fleet
from pd_engine.coordinator.effects import HandoffOutcome
from pd_engine.coordinator.histogram import COARSE_BOUNDS, LatencyHistogram
from pd_engine.coordinator.membership import Membership
from pd_engine.coordinator.usage import TenantMetrics
from pd_engine.coordinator.worker import Worker, WorkerState
from pd_engine.protocol.errors import Code
from pd_engine.protocol.messages import STEP_BUCKETS
from pd_engine.protocol.topology import Role

_BLOCK_STATES = ("free", "cached", "held", "quarantined")


class Metrics(Collector):
    def __init__(self, cluster: str, membership: Membership, tenants: TenantMetrics) -> None:
        prometheus_client.disable_created_metrics()
        self._cluster = cluster
        self._membership = membership
        self._tenants = tenants
        self._own = CollectorRegistry()
        self._prefill_workers: set[str] = set()

        codes = ("ok", "cancelled", *Code)
        self.requests = self._counters("requests", "Requests answered.", "code", codes)
        self.tokens = self._counters("tokens", "Tokens served.", "kind", ("prompt", "completion"))
        outcomes = get_args(HandoffOutcome)
        self.handoffs = self._counters("handoffs", "Handoffs ended.", "outcome", outcomes)
        self.retries = self._counter("retries", "Attempts that followed a failed one.")
        self.handoff_bytes = self._counter("handoff_bytes", "KV read in committed handoffs.")
        self.cache_hits = self._counter("prefix_cache_hit_tokens", "Prompt tokens not computed.")
        self.unreported = self._counter("unreported_requests", "Left out of the log or the traces.")
        self.first_token = self._fine_histogram("time_to_first_token", "From arrival to token 1.")
        self.queue = self._histogram("queue", "From arrival until prefill starts.")
        self.inter_token = self._fine_histogram("inter_token", "Between two tokens of an answer.")
        self.handoff = self._fine_histogram("handoff", "From the last chunk to the commit.")
        self._prefill = self._histogram(
            "prefill", "From the start of prefill to token 1.", "worker"
        )

    def observe_prefill(self, worker: str, seconds: float) -> None:
        self._prefill_workers.add(worker)
        self._prefill.labels(worker).observe(seconds)

    def exposition(self) -> bytes:
        return prometheus_client.generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        workers = fleet.listed(self._membership)
        for name in self._prefill_workers - {worker.name for worker in workers}:
            self._prefill_workers.remove(name)
            self._prefill.remove(name)
        loaded = {w.name: w for w in workers if w.offer and w.state is not WorkerState.LOST}
        families = (
            *self._own.collect(),
            *self._of_pools(workers),
            *_of_workers(loaded),
            *_about_workers(loaded),
        )
        for family in (*families, *self._tenants.collect()):
            for sample in family.samples:
                sample.labels["pdcluster"] = self._cluster
            yield family

    def _of_pools(self, workers: list[Worker]) -> Iterator[Metric]:
        states = _gauge("workers", "Workers by state.", "role", "state")
        waiting = _gauge("requests_waiting", "Queued, by the pool that lacks room.", "role")
        used = _gauge("pool_utilization_ratio", "How much of the ready workers is in use.", "role")
        for role, queued in fleet.waiting(self._membership).items():
            pool = [worker for worker in workers if worker.hello.role == role]
            for state in WorkerState:
                states.add_metric([role, state], sum(worker.state is state for worker in pool))
            waiting.add_metric([role], queued)
            used.add_metric([role], pool_utilization(pool, role))
        yield from (states, waiting, used)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"pdcluster_{name}", text, labels, registry=self._own)

    def _counters(
        self, name: str, text: str, label: str, values: tuple[str, ...]
    ) -> dict[str, Counter]:
        """Creates every label value at 0, so that Prometheus's `rate` sees its first increase."""
        family = self._counter(name, text, label)
        return {value: family.labels(value) for value in values}

    def _histogram(self, name: str, text: str, *labels: str) -> Histogram:
        name = f"pdcluster_{name}_seconds"
        return Histogram(name, text, labels, registry=self._own, buckets=COARSE_BOUNDS)

    def _fine_histogram(self, name: str, text: str) -> LatencyHistogram:
        histogram = LatencyHistogram(f"pdcluster_{name}_seconds", text)
        self._own.register(histogram)
        return histogram


def gateway_exposition(membership: Membership, waiting: int, running: int) -> bytes:
    """The three gauges that the Gateway API's endpoint picker reads, under the names that it expects.

    It takes one series of each, so they have no labels.
    """
    cohorts = membership.cohorts.values()
    blocks = [worker.status.blocks for cohort in cohorts for worker in cohort.decode.workers]
    total = sum(each.total for each in blocks)
    used = sum(each.held + each.quarantined for each in blocks) / total if total else 1
    registry = CollectorRegistry()
    for name, text, value in (
        ("num_requests_waiting", "Sequences in this coordinator's queue.", waiting),
        ("num_requests_running", "This coordinator's sequences on workers.", running),
        ("kv_cache_usage_perc", "The decode pool's KV cache in use, from 0 to 1.", used),
    ):
        Gauge(f"vllm:{name}", text, registry=registry).set(value)
    return prometheus_client.generate_latest(registry)


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"pdcluster_{name}", text, labels=labels)


def pool_utilization(workers: list[Worker], role: Role) -> float:
    ready = [w for w in workers if w.hello.role == role and w.state is WorkerState.READY]
    return fmean(map(_utilization, ready)) if ready else 0


def _utilization(worker: Worker) -> float:
    """For prefill, the share of time spent in steps. For decode, the share of blocks or batch in use.

    Time would say little about a decode worker, because a single stream keeps it always stepping.
    """
    if worker.hello.role == "prefill":
        return worker.totals.busy_ratio
    blocks = worker.status.blocks
    memory = (blocks.held + blocks.quarantined) / max(1, blocks.total)
    return min(1, max(memory, worker.occupancy / worker.serves.max_sequences))


def _of_workers(workers: dict[str, Worker]) -> Iterator[Metric]:
    device = _gauge("kv_blocks", "Device KV blocks.", "worker", "state")
    host = _gauge("host_kv_blocks", "Host KV slots.", "worker", "state")
    preemptions = CounterMetricFamily(
        "pdcluster_preemptions", "Sequences that gave up their blocks.", labels=["worker"]
    )
    computed = CounterMetricFamily(
        "pdcluster_computed_prompt_tokens", "Prompt tokens that it computed.", labels=["worker"]
    )
    proposed = CounterMetricFamily(
        "pdcluster_proposed_tokens",
        "Tokens that speculation proposed.",
        labels=["worker", "outcome"],
    )
    steps = HistogramMetricFamily("pdcluster_step_seconds", "One step.", labels=["worker"])
    bounds = [*map(str, map(float, STEP_BUCKETS)), "+Inf"]
    for name, worker in workers.items():
        for state in _BLOCK_STATES:
            device.add_metric([name, state], getattr(worker.status.blocks, state))
            host.add_metric([name, state], getattr(worker.status.host_blocks, state))
        totals = worker.totals
        preemptions.add_metric([name], totals.preemptions)
        computed.add_metric([name], totals.prompt_tokens)
        if worker.serves.speculation:
            proposed.add_metric([name, "accepted"], totals.accepted_tokens)
            proposed.add_metric([name, "rejected"], totals.rejected_tokens)
        if len(totals.step_counts) == len(bounds):
            buckets = list(zip(bounds, accumulate(totals.step_counts), strict=True))
            steps.add_metric([name], buckets, totals.step_seconds)
    yield from (device, host, preemptions, computed, proposed, steps)


def _about_workers(workers: dict[str, Worker]) -> Iterator[Metric]:
    parts = "role", "engine", "kernels", "weight_format", "speculation"
    info = _gauge("worker_info", "1, labelled with what serves the model.", "worker", *parts)
    warned = _gauge("worker_warnings", "Reasons why it is slower than it should be.", "worker")
    switches = CounterMetricFamily(
        "pdcluster_role_switches", "Moves between the pools.", labels=["worker"]
    )
    rejoins = CounterMetricFamily(
        "pdcluster_worker_rejoins", "Returns after it was lost.", labels=["worker"]
    )
    for name, worker in workers.items():
        offer = worker.serves
        labels = offer.engine, offer.kernels, offer.weight_format, offer.speculation
        info.add_metric([name, worker.hello.role, *labels], 1)
        warned.add_metric([name], len(worker.status.warnings))
        switches.add_metric([name], worker.hello.assignment)
        rejoins.add_metric([name], worker.rejoins)
    yield from (info, warned, switches, rejoins)
