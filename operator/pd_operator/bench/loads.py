"""The load of one run of `pdcluster bench`, and how it is sent."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from pd_operator.loadgen.arrivals import concurrently, on_schedule, poisson
from pd_operator.loadgen.client import Answer, Client
from pd_operator.loadgen.workload import Body, Recorded, Workload


@dataclass(frozen=True)
class Level:
    """A number of concurrent requests, requests a second, or a multiple of a trace's speed."""

    kind: Literal["concurrency", "rate", "speed"]
    value: float

    def __str__(self) -> str:
        unit = {"concurrency": " at once", "rate": "/s", "speed": "x speed"}[self.kind]
        return f"{self.value:g}{unit}"


@dataclass(frozen=True)
class Load:
    """What the runs of one command have in common."""

    workload: Workload
    requests: int
    seed: int
    trace: Sequence[Recorded] = ()
    scale: float = 1

    async def send(self, client: Client, level: Level) -> list[Answer]:
        async def stream(body: Body) -> Answer:
            answer = await client.stream(body)
            answer.body = {}  # The prompts of an hour's trace would take gigabytes.
            return answer

        # Each level gets its own prompts, so that it does not hit an earlier level's prefix cache.
        seed = f"{self.seed} {level}"
        if level.kind == "speed":
            offsets = (recorded.seconds / level.value for recorded in self.trace)
            replayed = self.workload.replayed(self.trace, seed, self.scale)
            return await on_schedule(stream, replayed, offsets)
        bodies = islice(self.workload.requests(seed), self.requests)
        if level.kind == "rate":
            return await on_schedule(stream, bodies, poisson(level.value, self.seed))
        return await concurrently(stream, bodies, int(level.value))
