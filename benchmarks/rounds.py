"""The standard workloads, and the rounds in which servers take turns to run them."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from benchmarks.server import BenchmarkError, Server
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
        """Output tokens a second, including prefill time, or prompt tokens for a prefill alone."""
        bodies = self.bodies(seed)
        answers = with_client(
            server, lambda client: concurrently(client.stream, bodies, self.streams)
        )
        summary = Summary(require_complete(server, answers))
        counted = summary.prompt_tokens if self.output_tokens == 1 else summary.output_tokens
        return counted / summary.seconds

    def decode_rate(self, server: Server, seed: object) -> float:
        """Tokens a second that reach the client while all the streams are decoding."""
        bodies = [{**body, "return_token_ids": True} for body in self.bodies(seed)]
        answers = with_client(
            server, lambda client: concurrently(client.stream, bodies, self.streams)
        )
        streams = [answer.arrivals for answer in require_complete(server, answers)]
        start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
        shared = [[at for at in times if start <= at <= end] for times in streams]
        if min(map(len, shared)) < self.output_tokens // 2:
            raise BenchmarkError(f"the streams of {server.name} did not decode together")
        return sum((len(times) - 1) / (times[-1] - times[0]) for times in shared)


ONE_STREAM = Work("One stream, 32 in, 64 out", 32, 64, requests=1, streams=1)
MANY_STREAMS = Work("16 streams, 128 in, 64 out", 128, 64, requests=16, streams=16)
PREFILL = Work("Prefill of 512", 512, 1, requests=3, streams=1)
WARM_UP = Work("Warm-up", 128, 8, requests=16, streams=16)


def with_client(server: Server, load: Callable[[Client], Awaitable[T]]) -> T:
    async def run() -> T:
        async with Client(server.url, api_key=server.api_key) as client:
            await client.choose_model(server.model)
            return await load(client)

    return asyncio.run(run())


def require_complete(server: Server, answers: list[Answer]) -> list[Answer]:
    """Fails unless every answer has all its tokens, because skipped work would look like speed."""
    for answer in answers:
        if not answer.ok:
            raise BenchmarkError(f"{server.name} answered {answer.code}: {answer.message}")
        asked = len(answer.body["prompt"]), answer.body["max_tokens"]
        done = answer.usage.get("prompt_tokens"), answer.output_tokens
        if done != asked:
            raise BenchmarkError(f"{server.name} did {done} tokens in and out, not {asked}")
    return answers


def warm_up_and_pause(server: Server) -> Server:
    WARM_UP.rate(server, 0)
    server.pause()
    return server


def alternate(contenders: Sequence[T], rounds: int) -> Iterable[tuple[int, T]]:
    """Reverses the order in every other round, so that drift in the machine favours nobody."""
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for contender in reversed(contenders) if number % 2 else contenders:
            yield number, contender


def measure_rates(
    servers: Sequence[Server], works: Sequence[Work], rounds: int
) -> dict[tuple[Server, Work], list[float]]:
    """Each server's rate in each round. Within a round, all get the same prompts."""
    rates = defaultdict(list)
    for number, server in alternate(servers, rounds):
        with server.resumed():
            for work in works:
                rates[server, work].append(work.rate(server, number))
    return rates
