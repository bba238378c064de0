"""How soon a killed or frozen worker's requests end, with default timeouts and 2 + 2 workers."""

import asyncio
import time
from collections import defaultdict
from functools import partial
from itertools import product

from benchmarks import fleet
from benchmarks.figure import Figure
from benchmarks.rounds import Work, alternate, with_client
from benchmarks.server import BenchmarkError
from pd_admin.timeline import TimelineView, request_path
from pd_operator.drill import snapshot
from pd_operator.drill.faults import Fault, Victim, inject_locally
from pd_operator.loadgen.arrivals import concurrently
from pd_operator.loadgen.client import Answer, Client

_LOAD = Work("Load", 384, 48, requests=4, streams=4)
_PEER_SECONDS = 3
_LIMITS = {Fault.KILL: 1, Fault.FREEZE: _PEER_SECONDS + 1}
_FAULTS = list(product(_LIMITS, ("prefill", "decode")))
_TIMEOUT_SECONDS = 60


def run(rounds: int) -> list[Figure]:
    seconds = defaultdict(list)
    bystanders = 0
    with fleet.up("faulted", prefill=2, decode=2) as workers:
        for number, (fault, role) in alternate(_FAULTS, rounds):
            workers.wait_for_workers(4)
            delay, others = with_client(
                workers, partial(_inject, workers.admin_url, fault, role, number)
            )
            seconds[fault, role].append(delay)
            bystanders += others
    figures = [
        Figure(
            f"{fault.capitalize()} {role}: until its last request ends, worst of {rounds}",
            "s",
            [max(seconds[fault, role])],
            at_most=_LIMITS[fault],
        )
        for fault, role in _FAULTS
    ]
    return [*figures, Figure("Other workers' requests that failed", "all", [bystanders], at_most=0)]


async def _inject(
    admin_url: str, fault: Fault, role: str, seed: int, client: Client
) -> tuple[float, int]:
    """Returns the time until the victim's requests had all ended, and how many others failed."""
    async with Client(admin_url) as admin:
        load = asyncio.create_task(concurrently(client.stream, _LOAD.bodies(seed), _LOAD.streams))

        def busy(now: snapshot.Snapshot) -> bool:
            prefilled = not any(worker.routes for worker in now.ready("prefill"))
            working = any(worker.routes for worker in now.ready(role))
            return working and (role == "prefill" or prefilled)

        now = await snapshot.wait_for([admin], busy, _TIMEOUT_SECONDS)
        if now is None:
            raise BenchmarkError(f"no {role} worker was seen at work")
        victim = Victim.worker(now.ready(role)[0])
        start = time.monotonic()
        async with inject_locally(victim, fault, _TIMEOUT_SECONDS):
            failed = [answer for answer in await load if not answer.ok]
        own = [answer for answer in failed if await _used(admin, answer, victim.name)]
    if not own:
        raise BenchmarkError(f"the {fault} of {victim.name} hit no request")
    return max(answer.ended_at for answer in own) - start, len(failed) - len(own)


async def _used(admin: Client, answer: Answer, worker: str) -> bool:
    timeline = TimelineView.model_validate(await admin.call(request_path(answer.request_id)))
    return any(event.worker == worker for event in timeline.events)
