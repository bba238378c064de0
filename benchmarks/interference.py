"""What long prompts do to other streams: one core each for prefill and decode, or two that do both."""

import asyncio
import os
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import count, takewhile

import psutil

from benchmarks import fleet
from benchmarks.figure import Figure
from benchmarks.server import BenchmarkError, Server
from benchmarks.works import Work, complete, drive, turns, warmed
from pd_operator.bench.summary import Latencies, Summary
from pd_operator.loadgen.arrivals import concurrently, on_schedule
from pd_operator.loadgen.client import Client
from pd_operator.loadgen.workload import Workload, exactly

_STREAMS = Work("Streams", 32, 600, requests=4, streams=4)
_LONG_PROMPTS = Workload(exactly(2000), exactly(4))
_EVERY_SECONDS = 6
_OTHER = "two aggregated workers"


def run(rounds: int) -> list[Figure]:
    if len(os.sched_getaffinity(0)) < 2:
        raise BenchmarkError("this comparison needs two cores")
    up = partial(fleet.up, pool={"maxBatchTokens": 512}, environment={"OMP_NUM_THREADS": "1"})
    streams, prompts = defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        split = warmed(_pinned(stack.enter_context(up("split", prefill=1, decode=1))))
        mixed = warmed(_pinned(stack.enter_context(up("mixed", prefill=0, decode=2))))
        for number, server in turns([split, mixed], rounds):
            with server.resumed():
                steady, long = drive(server, partial(_load, server, number))
            streams[server].append(steady)
            prompts[server].append(long)

    def gaps(server: Server, percent: float) -> list[float]:
        return [1000 * one.inter_token.percentile(percent) for one in streams[server]]

    def stalls(server: Server) -> list[float]:
        return [_percent_stalled(one.inter_token) for one in streams[server]]

    def waits(server: Server) -> list[float]:
        return [one.first_token.percentile(50) for one in prompts[server]]

    return [
        Figure("Inter-token p99", "ms", gaps(split, 99), _OTHER, gaps(mixed, 99), at_most=1 / 5),
        Figure("Inter-token p99.9", "ms", gaps(split, 99.9), _OTHER, gaps(mixed, 99.9)),
        Figure("Gaps over five times the median", "%", stalls(split), _OTHER, stalls(mixed)),
        Figure("Inter-token p50", "ms", gaps(split, 50), _OTHER, gaps(mixed, 50)),
        Figure("Longest pause", "ms", gaps(split, 100), _OTHER, gaps(mixed, 100)),
        Figure("A long prompt's first token", "s", waits(split), _OTHER, waits(mixed)),
    ]


def _percent_stalled(gaps: Latencies) -> float:
    """The 99th percentile sees the stalls only if this is above 1."""
    return 100 * gaps.share_above(5 * gaps.percentile(50))


def _pinned(server: fleet.Fleet) -> Server:
    for worker, core in zip(server.workers(), sorted(os.sched_getaffinity(0)), strict=False):
        for pid in worker.pid, *worker.rank_pids:
            for thread in psutil.Process(pid).threads():
                os.sched_setaffinity(thread.id, {core})
    return server


async def _load(server: Server, seed: int, client: Client) -> tuple[Summary, Summary]:
    """Long prompts keep coming for as long as the streams last."""
    bodies = [{**body, "return_token_ids": True} for body in _STREAMS.bodies(seed)]
    streams = asyncio.create_task(concurrently(client.stream, bodies, _STREAMS.streams))
    prompts = takewhile(lambda _: not streams.done(), _LONG_PROMPTS.requests(seed))
    long = await on_schedule(client.stream, prompts, count(1, _EVERY_SECONDS))
    return Summary(complete(server, await streams)), Summary(complete(server, long))
