"""The coordinator alone on one core, before workers that only emit tokens."""

import os
import resource
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.emitters import SECRET
from benchmarks.figure import Figure
from benchmarks.fleet import Fleet
from benchmarks.server import BenchmarkError, Server, free_port
from benchmarks.works import Work, complete, drive, turns
from pd_operator.loadgen.arrivals import concurrently
from pd_operator.loadgen.client import Answer
from pd_operator.plan.environment import variables

_STREAMS = Work("1,000 streams", 32, 150, requests=1000, streams=1000)
_OFFERED = 25_000
"""Tokens a second. Paced like real steps, so that tokens are joined only if it falls behind."""
_ROUTING = Work("Routing", 256, 2, requests=2000, streams=32)


def run(rounds: int) -> list[Figure]:
    cores = os.sched_getaffinity(0)
    if len(cores) < 2:
        raise BenchmarkError("this comparison needs two cores")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.sched_setaffinity(0, cores - {min(cores)})
    try:
        return [*_streaming(rounds, min(cores)), _routing(rounds, min(cores))]
    finally:
        os.sched_setaffinity(0, cores)


def _streaming(rounds: int, core: int) -> list[Figure]:
    rates, costs, joined = [], [], []
    with _coordinator(core, 10, _STREAMS.streams, _STREAMS.streams / _OFFERED) as server:
        for number, _ in turns([server], rounds):
            answers, cpu_seconds = _serve(server, _STREAMS, number)
            # Token 1 comes from prefill, while the streams are still being opened.
            tokens = sum(answer.output_tokens - 1 for answer in answers)
            start = min(answer.arrivals[1] for answer in answers)
            rates.append(tokens / (max(answer.ended_at for answer in answers) - start))
            costs.append(tokens / cpu_seconds)
            joined.append(tokens / sum(len(set(answer.arrivals[1:])) for answer in answers))
    return [
        Figure(f"Over 1,000 streams, of {_OFFERED:,} offered", "tokens/s", rates, at_least=20_000),
        Figure("For each second of its CPU, opening the streams included", "tokens", costs),
        Figure("In each read by the client", "tokens", joined),
    ]


def _routing(rounds: int, core: int) -> Figure:
    costs = defaultdict(list)
    with ExitStack() as stack:
        few, many = (stack.enter_context(_coordinator(core, n, 1, 0.005)) for n in (10, 100))
        for server in few, many:
            _serve(server, Work("Warm-up", 256, 2, requests=200, streams=32), 0)
        for number, server in turns([few, many], rounds):
            _, cpu_seconds = _serve(server, _ROUTING, number)
            costs[server].append(1e6 * cpu_seconds / _ROUTING.requests)
    work = "CPU for a request and its handoff, 100 workers"
    return Figure(work, "µs", costs[many], "10 workers", costs[few], at_most=1.25)


def _serve(server: Server, work: Work, seed: int) -> tuple[list[Answer], float]:
    bodies = work.bodies(seed)
    before = server.cpu_seconds()
    answers = drive(server, lambda client: concurrently(client.stream, bodies, work.streams))
    return complete(server, answers), server.cpu_seconds() - before


@contextmanager
def _coordinator(core: int, workers: int, streams: int, step_seconds: float) -> Iterator[Server]:
    """The emitters and the client run on the other cores."""
    link_port = free_port()
    with Fleet(f"coordinator-{workers}") as server, Server(f"emitters-{workers}") as emitters:
        ports = variables(port=server.port, admin_port=server.admin_port, link_port=link_port)
        command = ["taskset", "--cpu-list", core, sys.executable, "-m", "pd_engine.main"]
        server.launch([*command, "coordinator"], ports | variables(secret=SECRET))
        arguments = f"127.0.0.1:{link_port}", workers // 2, streams, step_seconds
        emitters.launch([sys.executable, "-m", "benchmarks.emitters", *arguments])
        server.wait_for_workers(workers)
        server.wait_for(f"{server.url}/health")
        yield server
