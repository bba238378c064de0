"""Decides when each request is sent.

Fixed concurrency measures a server's throughput, but a slow server then also slows its own load.
Scheduled arrivals do not wait for answers, like independent users, so queueing shows in the
latencies.
"""

import asyncio
import random
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import TypeVar

Q = TypeVar("Q")
A = TypeVar("A")
Send = Callable[[Q], Coroutine[None, None, A]]


async def concurrently(send: Send[Q, A], requests: Iterable[Q], concurrency: int) -> list[A]:
    """Keeps `concurrency` requests in flight until `requests` runs out."""
    remaining = iter(requests)
    answers: list[A] = []

    async def user() -> None:
        for body in remaining:
            answers.append(await send(body))

    await asyncio.gather(*(user() for _ in range(concurrency)))
    return answers


async def on_schedule(send: Send[Q, A], requests: Iterable[Q], offsets: Iterable[float]) -> list[A]:
    """Sends each request at its offset from now, until either series runs out."""
    start = time.monotonic()
    async with asyncio.TaskGroup() as group:
        tasks = []
        for body, offset in zip(requests, offsets, strict=False):
            await asyncio.sleep(start + offset - time.monotonic())
            tasks.append(group.create_task(send(body)))
    return [task.result() for task in tasks]


def poisson(rate: float, seed: object) -> Iterator[float]:
    """Yields the offsets of an endless Poisson process with `rate` arrivals a second."""
    rng = random.Random(str(seed))
    offset = 0.0
    while True:
        yield offset
        offset += rng.expovariate(rate)
