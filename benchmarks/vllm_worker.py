"""A pair of vLLM workers under our coordinator, against the same processes behind `vllm-router`."""

import asyncio
import os
import signal
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from benchmarks import fleet, peer
from benchmarks.figure import Figure
from benchmarks.peer_install import VENV, install
from benchmarks.rounds import MANY_STREAMS, ONE_STREAM, WARM_UP, Work, alternate
from benchmarks.server import CONTEXT_TOKENS, MODEL, Server, bind, halves_of_the_cores
from pd_operator.loadgen.client import Answer, Client

_WORKS = {ONE_STREAM: 10, MANY_STREAMS: 2}
"""With the turns that each takes in a round. One turn of one stream varies by a tenth."""
_ROUTER = "vllm-router"
_PATIENCE_SECONDS = 15
_IN_FLIGHT = {
    "prefill": Work("Long prompts", 1000, 4, requests=2, streams=2),
    "decode": Work("Long answers", 8, 1000, requests=2, streams=2),
}


def run(rounds: int) -> list[Figure]:
    install()
    dtype, _ = peer.fastest_dtype()
    path = f"{VENV / 'bin'}{os.pathsep}{os.environ['PATH']}"
    # Nothing is compiled, since each fault restarts a worker. Both sides have the same processes.
    sections: dict[str, Any] = {
        "engine": {
            "name": "Vllm",
            "args": ["--enforce-eager", "--distributed-executor-backend=uni"],
        },
        "model": {"name": MODEL, "dtype": dtype, "maxContextTokens": CONTEXT_TOKENS},
        "kvCache": {"blockSize": 128, "prefixCaching": False},
    }
    environment = {"PATH": path, "OMP_NUM_THREADS": str(len(halves_of_the_cores()[0]))}
    environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCHDYNAMO_DISABLE": "1"}
    rates = defaultdict(list)
    with fleet.up("vllm", 1, 1, environment=environment | peer.libraries(), **sections) as ours:
        with _routed(ours) as theirs:
            for server in ours, theirs:
                WARM_UP.rate(server, 0)
            for work, turns in _WORKS.items():
                for number, server in alternate([ours, theirs], rounds * turns):
                    rates[server is ours, work].append(work.rate(server, number))
        figures = [
            Figure(w.title, "tokens/s", rates[True, w], _ROUTER, rates[False, w], at_least=0.97)
            for w in _WORKS
        ]
        for role in _IN_FLIGHT:
            for fault in signal.SIGKILL, signal.SIGSTOP:
                figures.append(_under_fault(ours, role, fault))
    return figures


@contextmanager
def _routed(ours: fleet.Fleet) -> Iterator[Server]:
    """Gives each worker's engine its own cores, and starts the router in front of the two."""
    ports = []
    for worker, cores in zip(ours.workers(), halves_of_the_cores(), strict=True):
        bind(map(psutil.Process, worker.rank_pids[1:]), cores)
        flags = psutil.Process(worker.rank_pids[0]).cmdline()
        ports += [int(flag.removeprefix("--port=")) for flag in flags if flag.startswith("--port=")]
    engines = (pid for worker in ours.workers() for pid in worker.rank_pids[1:])
    peer.lower_spinning_threads(map(psutil.Process, engines))
    with Server(_ROUTER, "model") as router:
        peer.launch_router(router, *ports)
        yield router


def _under_fault(ours: fleet.Fleet, role: str, fault: signal.Signals) -> Figure:
    own, own_codes = _until_the_last_ending(ours, ours, role, fault)
    with _routed(ours) as router:
        other, other_codes = _until_the_last_ending(ours, router, role, fault)
    title = f"{fault.name} to {role}: until the last ending ({own_codes})"
    return Figure(title, "s", [own], f"{_ROUTER}: {other_codes}", [other])


def _until_the_last_ending(
    ours: fleet.Fleet, front: Server, role: str, fault: signal.Signals
) -> tuple[float, str]:
    """The seconds from a signal to one worker's vLLM, and the codes of the endings."""
    workers = ours.workers()
    [victim] = [worker for worker in workers if worker.role == role]
    engines = {pid for worker in workers for pid in worker.rank_pids}
    # The adapter kills a frozen vLLM, which would end the router's requests for it.
    watchers = [p for p in ours.processes() if p.pid not in engines and front is not ours]

    async def endings() -> tuple[float, list[Answer]]:
        async with Client(front.url, patience_seconds=_PATIENCE_SECONDS) as client:
            await client.choose_model(front.model)
            running = asyncio.gather(*map(client.stream, _IN_FLIGHT[role].bodies(front.name)))
            await asyncio.sleep(1 if role == "prefill" else 3)
            for pid in victim.rank_pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, fault)
            return time.monotonic(), await running

    for process in watchers:
        process.suspend()
    at, answers = asyncio.run(endings())
    for process in reversed(watchers):
        with suppress(psutil.NoSuchProcess):
            process.resume()
    while victim.incarnation in [worker.incarnation for worker in ours.workers()]:
        time.sleep(0.1)
    ours.wait_for_workers(2)
    ours.wait_for_first_answer()
    codes = ", ".join(sorted({answer.code for answer in answers}))
    return max(answer.ended_at for answer in answers) - at, codes
