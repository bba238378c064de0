"""A fleet at its peak, and then offered ten times as much."""

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from itertools import takewhile

from benchmarks import fleet
from benchmarks.figure import Figure
from benchmarks.rounds import WARM_UP, alternate, require_complete, with_client
from benchmarks.server import BenchmarkError, Server
from pd_operator.bench.summary import Latencies
from pd_operator.loadgen.arrivals import concurrently, on_schedule, poisson
from pd_operator.loadgen.client import Answer
from pd_operator.loadgen.workload import Workload

WORKLOAD = Workload(range(16, 49), range(4, 21))
BATCH_REQUESTS = 32
_SECONDS, _RAMP_SHARE = 13, 0.25


def run(rounds: int) -> list[Figure]:
    peaks, rates, refusals, memory = [], [], [], []
    with small_pair("overloaded") as pair:
        WARM_UP.rate(pair, 0)
        for number, _ in alternate([pair], rounds):
            peaks.append(peak_rate(pair, number))
            before = pair.memory_bytes() / 1e9
            rate, refusal = flooded(pair, number, 10 * peaks[-1])
            memory.append((before, pair.memory_bytes() / 1e9))
            rates.append(rate)
            refusals.append(refusal)
    first, last = memory[0][0], memory[-1][1]
    return [
        Figure("Completed at ten times the load", "requests/s", rates, "peak", peaks, at_least=0.8),
        Figure("A refusal, p50", "ms", [1000 * one.percentile(50) for one in refusals]),
        Figure(
            "A refusal, p99", "ms", [1000 * one.percentile(99) for one in refusals], at_most=100
        ),
        Figure("Memory after all floods", "GB", [last], "before the first", [first], at_most=1.05),
    ]


def small_pair(
    name: str, environment: Mapping[str, str] = {}
) -> AbstractContextManager[fleet.Fleet]:
    """A pair whose batch and queue are small enough for one client process to overload."""
    pool, queue = {"maxBatchRequests": BATCH_REQUESTS}, {"maxQueuedRequests": BATCH_REQUESTS}
    return fleet.up(name, 1, 1, pool=pool, coordinator=queue, environment=environment)


def peak_rate(server: Server, seed: int, seconds: float = _SECONDS) -> float:
    """Requests completed a second while the batch is kept exactly full."""
    end = time.monotonic() + seconds
    requests = takewhile(lambda _: time.monotonic() < end, WORKLOAD.requests(seed))
    answers = with_client(server, lambda c: concurrently(c.stream, requests, BATCH_REQUESTS))
    return steady_rate(require_complete(server, answers), seconds)


def flooded(
    server: Server, seed: int, offered: float, seconds: float = _SECONDS
) -> tuple[float, Latencies]:
    """Returns the requests completed a second, and how long the refusals took."""
    offsets = takewhile(lambda offset: offset < seconds, poisson(offered, seed))
    requests = WORKLOAD.requests(seed)
    answers = with_client(server, lambda client: on_schedule(client.stream, requests, offsets))
    refused = [one.ended_at - one.sent_at for one in answers if one.code == "overloaded"]
    if not refused:
        raise BenchmarkError("the fleet refused nothing, so it was not overloaded")
    served = require_complete(server, [one for one in answers if one.code != "overloaded"])
    return steady_rate(served, seconds), Latencies(refused)


def steady_rate(answers: list[Answer], seconds: float) -> float:
    """Leaves out the ramp at the start, and the tail after the load has stopped."""
    start, ramp = min(answer.sent_at for answer in answers), _RAMP_SHARE * seconds
    return sum(ramp <= one.ended_at - start < seconds for one in answers) / (seconds - ramp)
