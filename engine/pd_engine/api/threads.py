"""The threads that parse, template and tokenize, shared so that one client's work delays no other's.

A free thread goes to the tenant that has the fewest for its weight, and there to the oldest request.
Requests with large bodies have threads of their own, so that small ones never wait for them.
"""

import asyncio
import heapq
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pd_engine.api.http.intake import LARGE_BODY_BYTES, Ticket

T = TypeVar("T")

THREADS = 4
THREADS_FOR_LARGE_BODIES = 2
"""Each can take much memory and hold the GIL for long, so there are few."""


@dataclass(slots=True)
class _Line:
    """One tenant's jobs."""

    weight: float
    running: int = 0
    jobs: list[tuple[int, int]] = field(default_factory=list)
    """A heap of the requests' arrivals and the jobs' numbers."""


class FairPool:
    def __init__(self, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads, "api")
        self._lock = threading.Lock()
        self._lines: dict[str, _Line] = {}
        """The one that has gone longest without a thread comes first."""
        self._jobs: dict[int, tuple[Callable[[], Any], Future[Any]]] = {}
        self._numbers = itertools.count()

    async def run(self, ticket: Ticket, work: Callable[[], T]) -> T:
        number, future = next(self._numbers), Future[T]()
        with self._lock:
            self._jobs[number] = work, future
            line = self._lines.setdefault(ticket.tenant.name, _Line(ticket.tenant.weight))
            heapq.heappush(line.jobs, (ticket.arrival, number))
        # The executor gets one call for each job, but which job that is gets decided when it runs.
        self._executor.submit(self._run_next)
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._jobs.pop(number, None)  # If the client has left, this frees its body at once.
            del future  # It holds the exception, whose traceback holds this frame and the body.

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _run_next(self) -> None:
        with self._lock:
            lines = self._lines
            waiting = (name for name, line in lines.items() if line.jobs)
            name = min(waiting, key=lambda name: lines[name].running / lines[name].weight)
            line = lines[name] = lines.pop(name)
            line.running += 1
            job = self._jobs.pop(heapq.heappop(line.jobs)[1], None)
        if job and job[1].set_running_or_notify_cancel():
            work, future = job
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
            # An exception's traceback refers to this frame, which must not refer back to it.
            del job, work, future
        with self._lock:
            line.running -= 1
            if not line.running and not line.jobs:
                del self._lines[name]


class Threads:
    def __init__(self) -> None:
        self._small = FairPool(THREADS)
        self._large = FairPool(THREADS_FOR_LARGE_BODIES)

    async def run(self, work: Callable[[], T]) -> T:
        ticket = Ticket.current()
        pool = self._large if ticket.body_bytes > LARGE_BODY_BYTES else self._small
        return await pool.run(ticket, work)

    def close(self) -> None:
        self._small.close()
        self._large.close()
