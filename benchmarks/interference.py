"""How long prompts delay other streams, on a pair and on two aggregated workers."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import count, takewhile

from benchmarks import fleet
from benchmarks.figure import Figure
from benchmarks.rounds import Work, alternate, require_complete, warm_up_and_pause, with_client
from benchmarks.server import Server
from pd_operator.bench.summary import Latencies, Summary
from pd_operator.loadgen.arrivals import concurrently, on_schedule
from pd_operator.loadgen.client import Answer, Client
from pd_operator.loadgen.workload import Workload, exactly

POOL = {"maxBatchTokens": 512}
_STREAMS = Work("Streams", 32, 600, requests=4, streams=4)
_LONG_PROMPTS = Workload(exactly(2000), exactly(4))
_EVERY_SECONDS = 6
_OTHER = "two aggregated workers"


def run(rounds: int) -> list[Figure]:
    streams, prompts = defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        split = warm_up_and_pause(stack.enter_context(fleet.pinned("split", 1, 1, pool=POOL)))
        mixed = warm_up_and_pause(stack.enter_context(fleet.pinned("mixed", 0, 2, pool=POOL)))
        for number, server in alternate([split, mixed], rounds):
            with server.resumed():
                steady, long = measure(server, number, _STREAMS, count(1, _EVERY_SECONDS))
            streams[server].append(steady)
            prompts[server].append(long)

    def gaps(server: Server, percent: float) -> list[float]:
        return [1000 * one.inter_token.percentile(percent) for one in streams[server]]

    def stalls(server: Server) -> list[float]:
        return [_percent_stalled(one.inter_token) for one in streams[server]]

    def waits(server: Server) -> list[float]:
        return [one.first_token.percentile(50) for one in prompts[server]]

    return [
        Figure("Inter-token p99", "ms", gaps(split, 99), _OTHER, gaps(mixed, 99)),
        Figure("Inter-token p99.9", "ms", gaps(split, 99.9), _OTHER, gaps(mixed, 99.9)),
        Figure("Gaps over five times the median", "%", stalls(split), _OTHER, stalls(mixed)),
        Figure("Inter-token p50", "ms", gaps(split, 50), _OTHER, gaps(mixed, 50)),
        Figure("Longest pause", "ms", gaps(split, 100), _OTHER, gaps(mixed, 100)),
        Figure("A long prompt's first token", "s", waits(split), _OTHER, waits(mixed)),
    ]


def _percent_stalled(gaps: Latencies) -> float:
    """The 99th percentile sees the stalls only if this is above 1."""
    return 100 * gaps.share_above(5 * gaps.percentile(50))


def measure(
    server: Server, seed: int, work: Work, offsets: Iterable[float]
) -> tuple[Summary, Summary]:
    """Runs `work`, and sends a long prompt at each of `offsets` seconds for as long as that lasts."""

    async def load(client: Client) -> tuple[list[Answer], list[Answer]]:
        bodies = [{**body, "return_token_ids": True} for body in work.bodies(seed)]
        streams = asyncio.create_task(concurrently(client.stream, bodies, work.streams))
        prompts = takewhile(lambda _: not streams.done(), _LONG_PROMPTS.requests(seed))
        long = await on_schedule(client.stream, prompts, offsets)
        return await streams, long

    steady, long = with_client(server, load)
    return Summary(require_complete(server, steady)), Summary(require_complete(server, long))
