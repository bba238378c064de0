"""The coordinator alone on one core, with stub workers that compute nothing."""

import asyncio
import os
import resource
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from benchmarks.figure import Figure
from benchmarks.fleet import Fleet
from benchmarks.rounds import Work, alternate, require_complete, with_client
from benchmarks.route_streams import ROUTES, Route, read_streams
from benchmarks.server import BenchmarkError, Server, free_port
from benchmarks.stub_workers import SECRET
from pd_operator.loadgen.arrivals import concurrently
from pd_operator.loadgen.client import Answer
from pd_operator.plan.environment import variables

_STREAMS = Work("1,000 streams", 32, 150, requests=1000, streams=1000)
_OFFERED = 25_000
"""Tokens a second. They come in paced steps, so the coordinator joins them only if it falls behind."""
_TARGET = 20_000
_ROUTING = Work("Routing", 256, 2, requests=2000, streams=32)
ROUTING_WARM_UP = Work("Warm-up", 256, 2, requests=200, streams=32)


class Streaming(NamedTuple):
    tokens_per_second: float
    tokens_per_cpu_second: float
    tokens_per_read: float


def run(rounds: int) -> list[Figure]:
    with reserved_core() as core:
        return [*_streaming_figures(rounds, core), _routing_figure(rounds, core)]


@contextmanager
def reserved_core() -> Iterator[int]:
    """Yields a core for the coordinator, and keeps the client and the stub workers off it."""
    cores = os.sched_getaffinity(0)
    if len(cores) < 2:
        raise BenchmarkError("this comparison needs two cores")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.sched_setaffinity(0, cores - {min(cores)})
    try:
        yield min(cores)
    finally:
        os.sched_setaffinity(0, cores)


def for_streaming(
    name: str, core: int, environment: Mapping[str, str] = {}
) -> AbstractContextManager[Server]:
    step_seconds = _STREAMS.streams / _OFFERED
    # A thousand connections at once can delay a heartbeat, which is not what this measures.
    return _coordinator(
        name, core, 10, _STREAMS.streams, step_seconds, environment, peer_seconds=60
    )


def for_routing(
    name: str, core: int, workers: int, environment: Mapping[str, str] = {}
) -> AbstractContextManager[Server]:
    return _coordinator(name, core, workers, 1, 0.005, environment)


def measure_streaming(server: Server, seed: int, tokens_each: int) -> Streaming:
    answers, cpu_seconds = _serve(server, replace(_STREAMS, output_tokens=tokens_each), seed)
    # The first token is left out, because it arrives while the streams are still being opened.
    tokens = sum(answer.output_tokens - 1 for answer in answers)
    seconds = max(one.ended_at for one in answers) - min(one.arrivals[1] for one in answers)
    reads = sum(len(set(answer.arrivals[1:])) for answer in answers)
    return Streaming(tokens / seconds, tokens / cpu_seconds, tokens / reads)


def cpu_microseconds_per_request(server: Server, seed: int, work: Work = _ROUTING) -> float:
    return 1e6 * _serve(server, work, seed)[1] / work.requests


def _streaming_figures(rounds: int, core: int) -> list[Figure]:
    with for_streaming("streaming", core) as server:
        results = [
            measure_streaming(server, seed, _STREAMS.output_tokens) for seed in range(rounds)
        ]
        by_route = defaultdict(list)
        for _, route in alternate(ROUTES, rounds):
            by_route[route.title].append(_route_rate(server, route))
    rates, per_cpu_second, per_read = zip(*results, strict=True)
    return [
        Figure(f"Over 1,000 streams, of {_OFFERED:,} offered", "tokens/s", rates, at_least=_TARGET),
        Figure(
            "For each second of its CPU, opening the streams included", "tokens", per_cpu_second
        ),
        Figure("In each read by the client", "tokens", per_read),
        *(Figure(title, "tokens/s", its, at_least=_TARGET) for title, its in by_route.items()),
    ]


def _route_rate(server: Server, route: Route) -> float:
    """As in `measure_streaming`, the first token is left out."""
    each = _STREAMS.output_tokens
    streams = asyncio.run(read_streams(server.url, route, _STREAMS.streams, each))
    seconds = max(one.ended_at for one in streams) - min(one.second_token_at for one in streams)
    return len(streams) * (each - 1) / seconds


def _routing_figure(rounds: int, core: int) -> Figure:
    costs = defaultdict(list)
    with ExitStack() as stack:
        few, many = (stack.enter_context(for_routing(f"routing-{n}", core, n)) for n in (10, 100))
        for server in few, many:
            _serve(server, ROUTING_WARM_UP, 0)
        for number, server in alternate([few, many], rounds):
            costs[server].append(cpu_microseconds_per_request(server, number))
    work = "CPU for a request and its handoff, 100 workers"
    return Figure(work, "µs", costs[many], "10 workers", costs[few], at_most=1.25)


def _serve(server: Server, work: Work, seed: int) -> tuple[list[Answer], float]:
    bodies = work.bodies(seed)
    before = server.cpu_seconds()
    answers = with_client(server, lambda client: concurrently(client.stream, bodies, work.streams))
    return require_complete(server, answers), server.cpu_seconds() - before


@contextmanager
def _coordinator(
    name: str,
    core: int,
    workers: int,
    streams: int,
    step_seconds: float,
    environment: Mapping[str, str],
    **settings: float,
) -> Iterator[Server]:
    link_port, shared = free_port(), variables(secret=SECRET, **settings)
    with Fleet(name) as server, Server(f"{name}-workers") as stubs:
        ports = variables(port=server.port, admin_port=server.admin_port, link_port=link_port)
        command = ["taskset", "--cpu-list", core, sys.executable, "-m", "pd_engine.main"]
        server.launch([*command, "coordinator"], {**environment, **ports, **shared})
        arguments = f"127.0.0.1:{link_port}", workers // 2, streams, step_seconds
        stubs.launch([sys.executable, "-m", "benchmarks.stub_workers", *arguments], shared)
        server.wait_for_workers(workers)
        server.wait_for(f"{server.url}/health")
        yield server
