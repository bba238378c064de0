"""A fleet at its peak, and then offered ten times as much."""

import time
from functools import partial
from itertools import takewhile

from benchmarks import fleet
from benchmarks.figure import Figure
from benchmarks.server import BenchmarkError
from benchmarks.works import WARM_UP, complete, drive, turns
from pd_operator.bench.summary import Latencies
from pd_operator.loadgen.arrivals import concurrently, on_schedule, poisson
from pd_operator.loadgen.client import Answer, Client
from pd_operator.loadgen.workload import Workload

_WORKLOAD = Workload(range(16, 49), range(4, 21))
_SEATS = 32
_SETTLE_SECONDS, _SECONDS = 3, 13


def run(rounds: int) -> list[Figure]:
    peaks, rates, refusals, memory = [], [], [], []
    seats, queue = {"maxBatchRequests": _SEATS}, {"maxQueuedRequests": _SEATS}
    with fleet.up("overloaded", prefill=1, decode=1, pool=seats, coordinator=queue) as pair:
        WARM_UP.rate(pair, 0)
        for number, _ in turns([pair], rounds):
            peaks.append(_steady_rate(complete(pair, drive(pair, partial(_saturate, number)))))
            before = pair.memory_bytes() / 1e9
            answers = drive(pair, partial(_flood, number, 10 * peaks[-1]))
            memory.append((before, pair.memory_bytes() / 1e9))
            refused = [one.ended_at - one.sent_at for one in answers if one.code == "overloaded"]
            if not refused:
                raise BenchmarkError("the fleet refused nothing, so it was not overloaded")
            refusals.append(Latencies(refused))
            rates.append(
                _steady_rate(complete(pair, [a for a in answers if a.code != "overloaded"]))
            )
    first, last = memory[0][0], memory[-1][1]
    return [
        Figure("Completed at ten times the load", "requests/s", rates, "peak", peaks, at_least=0.8),
        Figure("A refusal, p50", "ms", [1000 * one.percentile(50) for one in refusals]),
        Figure(
            "A refusal, p99", "ms", [1000 * one.percentile(99) for one in refusals], at_most=100
        ),
        Figure("Memory after all floods", "GB", [last], "before the first", [first], at_most=1.05),
    ]


async def _saturate(seed: int, client: Client) -> list[Answer]:
    end = time.monotonic() + _SECONDS
    requests = takewhile(lambda _: time.monotonic() < end, _WORKLOAD.requests(seed))
    return await concurrently(client.stream, requests, _SEATS)


async def _flood(seed: int, rate: float, client: Client) -> list[Answer]:
    offsets = takewhile(lambda offset: offset < _SECONDS, poisson(rate, seed))
    return await on_schedule(client.stream, _WORKLOAD.requests(seed), offsets)


def _steady_rate(answers: list[Answer]) -> float:
    """Leaves out the ramp at the start, and the tail after the load has stopped."""
    start = min(answer.sent_at for answer in answers)
    steady = [one for one in answers if _SETTLE_SECONDS <= one.ended_at - start < _SECONDS]
    return len(steady) / (_SECONDS - _SETTLE_SECONDS)
