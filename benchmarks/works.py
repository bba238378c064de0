"""The standard pieces of work, and how servers take turns at them."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from benchmarks.server import MODEL, BenchmarkError, Server
from pd_operator.bench.summary import Summary
from pd_operator.loadgen.arrivals import concurrently
from pd_operator.loadgen.client import Answer, Client
from pd_operator.loadgen.workload import Body, Workload, exactly

T = TypeVar("T")


@dataclass(frozen=True)
class Work:
    title: str
    prompt_tokens: int
    output_tokens: int
    requests: int
    streams: int

    def bodies(self, seed: object) -> list[Body]:
        workload = Workload(exactly(self.prompt_tokens), exactly(self.output_tokens))
        return list(islice(workload.requests(f"{self.title} {seed}"), self.requests))

    def rate(self, server: Server, seed: object) -> float:
        """Output tokens a second, prompts' time included. For a prefill alone, prompt tokens."""
        bodies = self.bodies(seed)
        answers = drive(server, lambda client: concurrently(client.stream, bodies, self.streams))
        summary = Summary(complete(server, answers))
        counted = summary.prompt_tokens if self.output_tokens == 1 else summary.output_tokens
        return counted / summary.seconds


ONE_STREAM = Work("One stream, 32 in, 64 out", 32, 64, requests=1, streams=1)
MANY_STREAMS = Work("16 streams, 128 in, 64 out", 128, 64, requests=16, streams=16)
PREFILL = Work("Prefill of 512", 512, 1, requests=3, streams=1)
WARM_UP = Work("Warm-up", 128, 8, requests=16, streams=16)


def drive(server: Server, load: Callable[[Client], Awaitable[T]]) -> T:
    async def run() -> T:
        async with Client(server.url) as client:
            await client.choose_model(MODEL)
            return await load(client)

    return asyncio.run(run())


def complete(server: Server, answers: list[Answer]) -> list[Answer]:
    """Work that a server skipped must not pass for speed."""
    for answer in answers:
        if not answer.ok:
            raise BenchmarkError(f"{server.name} answered {answer.code}: {answer.message}")
        asked = len(answer.body["prompt"]), answer.body["max_tokens"]
        done = answer.usage.get("prompt_tokens"), answer.output_tokens
        if done != asked:
            raise BenchmarkError(f"{server.name} did {done} tokens in and out, not {asked}")
    return answers


def warmed(server: Server) -> Server:
    """Leaves it paused, ready for its turn."""
    WARM_UP.rate(server, 0)
    server.pause()
    return server


def turns(contenders: Sequence[T], rounds: int) -> Iterable[tuple[int, T]]:
    """Every other round goes in reverse, so that a drift in the machine's speed favours nobody."""
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for contender in reversed(contenders) if number % 2 else contenders:
            yield number, contender


def race(
    servers: Sequence[Server], works: Sequence[Work], rounds: int
) -> dict[tuple[Server, Work], list[float]]:
    """Each server's rate in each round. Within a round, all get the same prompts."""
    rates = defaultdict(list)
    for number, server in turns(servers, rounds):
        with server.resumed():
            for work in works:
                rates[server, work].append(work.rate(server, number))
    return rates
