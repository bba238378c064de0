"""What the autoscaler is compared with: a plan that knows the future, and the HPA example."""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import fmean

from benchmarks.autoscaling import h100
from benchmarks.autoscaling.days import Half
from benchmarks.autoscaling.engine import Engine
from benchmarks.autoscaling.fleet import MAX_REPLICAS, Sizes
from pd_engine.coordinator.metrics import pool_utilization
from pd_operator.api.names import ROLES, Role

PERIOD_SECONDS = 20
_POLL_SECONDS = 5
_HPA_SYNC_SECONDS = 15
_HPA_TOLERANCE = 0.1


def true_load(half: Half) -> dict[Role, list[float]]:
    """For each period, how many workers its requests keep busy, by the true step times."""
    periods = math.ceil(half.seconds / PERIOD_SECONDS)
    prefill, tokens, context = ([0.0] * periods for _ in range(3))
    for arrival in half.arrivals:
        period, decoded = int(arrival.at / PERIOD_SECONDS), arrival.answer - 1
        prefill[period] += h100.prompt_seconds(0, arrival.prompt) / PERIOD_SECONDS
        tokens[period] += decoded / PERIOD_SECONDS
        context[period] += decoded * (arrival.prompt + decoded / 2) / PERIOD_SECONDS
    decode = []
    for rate, total in zip(tokens, context, strict=True):
        length = total / rate if rate else 1
        batch = min(h100.MAX_SEQUENCES, h100.KV_CACHE_TOKENS / length)
        decode.append(rate * h100.step_seconds(0, batch, batch * length) / batch)
    return {"prefill": prefill, "decode": decode}


@dataclass(frozen=True)
class Foresight:
    """Has each period's workers ready as it begins, and drains them as it ends."""

    load: dict[Role, list[float]]
    headroom: float

    def at(self, now: float) -> Sizes:
        first = int(max(now, 0) / PERIOD_SECONDS)
        last = int(max(now + h100.STARTUP_SECONDS + _POLL_SECONDS - 0.001, 0) / PERIOD_SECONDS)
        return {
            role: max(math.ceil(self.headroom * max(load[first : last + 1], default=0)), 1)
            for role, load in self.load.items()
        }

    def sizes(self, engine: Engine, present: Sizes) -> Sizes:
        return self.at(engine.now)


@dataclass
class Hpa:
    """examples/autoscaling/hpa.yaml, by the algorithm that Kubernetes documents.

    Its metric is a minute's average, and reaches it with none of Prometheus's delay.
    """

    targets: dict[Role, float]
    stabilization_seconds: float
    seconds_per_removal: float
    _readings: deque[dict[Role, float]] = field(default_factory=lambda: deque(maxlen=4))
    _proposals: list[tuple[float, Role, int]] = field(default_factory=list)
    _removed_at: dict[Role, float] = field(default_factory=dict)
    _next_sync: float = _HPA_SYNC_SECONDS

    def sizes(self, engine: Engine, present: Sizes) -> Sizes:
        if engine.now < self._next_sync:
            return present
        self._next_sync += _HPA_SYNC_SECONDS
        workers = list(engine.coordinator.membership.workers.values())
        self._readings.append({role: pool_utilization(workers, role) for role in ROLES})
        ready = [worker.hello.role for worker in workers if worker.state == "Ready"]
        return {r: self._size(r, present[r], ready.count(r), engine.now) for r in ROLES}

    def _size(self, role: Role, size: int, ready: int, now: float) -> int:
        ratio = fmean(reading[role] for reading in self._readings) / self.targets[role]
        proposal = size if abs(ratio - 1) <= _HPA_TOLERANCE else math.ceil(ratio * ready)
        self._proposals.append((now, role, proposal))
        if proposal >= size:
            return min(proposal, max(2 * size, size + 4), MAX_REPLICAS)
        since = now - self.stabilization_seconds
        stable = max(p for at, of, p in self._proposals if of == role and at >= since)
        if stable >= size or now - self._removed_at.get(role, -math.inf) < self.seconds_per_removal:
            return size
        self._removed_at[role] = now
        return max(size - 1, 1)
