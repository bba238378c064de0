"""This checkout against the commit that --against names. No speed may be over 3% worse."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import median
from typing import NamedTuple

from benchmarks import checkout, coordinator, fleet, interference, overload, prefix_cache
from benchmarks.figure import Figure
from benchmarks.rounds import (
    MANY_STREAMS,
    ONE_STREAM,
    PREFILL,
    Work,
    alternate,
    require_complete,
    warm_up_and_pause,
    with_client,
)
from benchmarks.server import Server
from pd_operator.loadgen.arrivals import concurrently

_TOLERANCE = 0.03


class Row(NamedTuple):
    work: str
    unit: str

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")


Start = Callable[..., AbstractContextManager[Server]]
"""Starts a server, given a name and, as a keyword, its `environment`."""


class Comparison:
    """Collects measurements of both versions, each taken directly before or after its counterpart.

    The machine's speed drifts from second to second, so many short rounds resolve a small
    difference better than a few long ones. Where a process's memory happens to lie changes the speed
    of its decode steps, so the parts that time those start their servers several times.
    """

    def __init__(self, name: str, revision: str) -> None:
        self._name, self._revision = name, revision
        self._environments = {
            "new": checkout.environment(checkout.ROOT),
            "old": checkout.environment(checkout.export(revision)),
        }
        self._values: dict[Row, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._starts = 0

    @contextmanager
    def running(self, start: Start, *, pause: bool = True) -> Iterator[dict[str, Server]]:
        """Runs a server of each version. The one that starts first changes with every call."""
        self._starts += 1
        with ExitStack() as stack:
            servers = {}
            for side in sorted(self._environments, reverse=self._starts % 2 == 0):
                name = f"{self._name}-{side}-{self._starts}"
                server = stack.enter_context(start(name, environment=self._environments[side]))
                servers[side] = warm_up_and_pause(server) if pause else server
            yield servers

    def measure(
        self,
        servers: Mapping[str, Server],
        rounds: int,
        measure_once: Callable[[Server, int], Mapping[Row, float]],
        *,
        paused: bool = True,
    ) -> None:
        for number, side in alternate(list(servers), rounds):
            with servers[side].resumed() if paused else nullcontext():
                for row, value in measure_once(servers[side], number).items():
                    self._values[row][side].append(value)

    def measure_startup(self, rounds: int) -> None:
        for _, side in alternate(list(self._environments), rounds):
            with fleet.up(f"{side}-start", 1, 1, environment=self._environments[side]) as pair:
                self._values[Row("A pair: start to first answer", "s")][side].append(
                    pair.startup_seconds
                )

    def figures(self) -> list[Figure]:
        return [
            Figure(
                *row,
                values["new"],
                self._revision,
                values["old"],
                at_least=1 - _TOLERANCE if row.is_rate else None,
                at_most=None if row.is_rate else 1 + _TOLERANCE,
            )
            for row, values in self._values.items()
        ]


def run(part: str, revision: str, rounds: int) -> list[Figure]:
    comparison = Comparison(part, revision)
    PARTS[part](comparison, rounds)
    return comparison.figures()


def _throughput(title: str, prefill: int, comparison: Comparison, rounds: int) -> None:
    def rate(work: Work, server: Server, seed: int) -> dict[Row, float]:
        return {Row(f"{title}: {work.title}", "tokens/s"): work.rate(server, seed)}

    for _ in range(rounds):
        with comparison.running(partial(fleet.up, prefill=prefill, decode=1)) as servers:
            comparison.measure(servers, 6, partial(rate, ONE_STREAM))
            comparison.measure(servers, 3, partial(rate, MANY_STREAMS))
            comparison.measure(servers, 6, partial(rate, replace(PREFILL, requests=1)))


def _startup(comparison: Comparison, rounds: int) -> None:
    comparison.measure_startup(2 * rounds)


def _interference(comparison: Comparison, rounds: int) -> None:
    streams = Work("Streams", 32, 150, requests=4, streams=4)

    def gaps(server: Server, seed: int) -> dict[Row, float]:
        steady, _ = interference.measure(server, seed, streams, offsets=[0.3])
        return {
            Row(f"ITL beside a long prompt, p{p}", "ms"): 1000 * steady.inter_token.percentile(p)
            for p in (50, 99)
        }

    start = partial(fleet.pinned, prefill=1, decode=1, pool=interference.POOL)
    for _ in range(rounds):
        with comparison.running(start) as servers:
            comparison.measure(servers, 3, gaps)


def _coordinator(comparison: Comparison, rounds: int) -> None:
    requests = replace(coordinator.ROUTING_WARM_UP, title="Routing", requests=500)

    def streaming(server: Server, seed: int) -> dict[Row, float]:
        result = coordinator.measure_streaming(server, seed, tokens_each=40)
        return {
            Row("Coordinator, 1,000 streams", "tokens/s"): result.tokens_per_second,
            Row("Coordinator, CPU for a token", "µs"): 1e6 / result.tokens_per_cpu_second,
        }

    def routing(server: Server, seed: int) -> dict[Row, float]:
        cost = coordinator.cpu_microseconds_per_request(server, seed, requests)
        return {Row("Coordinator, CPU for a request", "µs"): cost}

    # A paused coordinator would lose its stub workers, and an idle one takes next to no CPU.
    with coordinator.reserved_core() as core:
        with comparison.running(partial(coordinator.for_streaming, core=core), pause=False) as both:
            comparison.measure(both, 3 * rounds, streaming, paused=False)
        start = partial(coordinator.for_routing, core=core, workers=10)
        with comparison.running(start, pause=False) as both:
            for server in both.values():
                coordinator.ROUTING_WARM_UP.rate(server, 0)
            comparison.measure(both, 5 * rounds, routing, paused=False)


def _prefix_cache(comparison: Comparison, rounds: int) -> None:
    def first_tokens(server: Server, seed: int) -> dict[Row, float]:
        bodies = islice(prefix_cache.WORKLOAD.requests(seed), 6)
        answers = with_client(server, lambda client: concurrently(client.stream, bodies, 1))
        new, *repeated = (1000 * a.first_token_seconds for a in require_complete(server, answers))
        return {
            Row("TTFT, a new 2,000-token prefix", "ms"): new,
            Row("TTFT, the same prefix again", "ms"): median(repeated),
        }

    start = partial(fleet.up, prefill=1, decode=1, kvCache={"prefixCaching": True})
    with comparison.running(start) as servers:
        comparison.measure(servers, 3 * rounds, first_tokens)


def _overload(comparison: Comparison, rounds: int) -> None:
    with comparison.running(overload.small_pair) as servers:
        with servers["old"].resumed():
            offered = 10 * overload.peak_rate(servers["old"], 0, seconds=3)

        def flood(server: Server, seed: int) -> dict[Row, float]:
            completed, refusals = overload.flooded(server, seed, offered, seconds=4)
            return {
                Row("Completed at ten times the load", "requests/s"): completed,
                Row("A refusal, p50", "ms"): 1000 * refusals.percentile(50),
            }

        comparison.measure(servers, 2 * rounds, flood)


PARTS: dict[str, Callable[[Comparison, int], None]] = {
    "single": partial(_throughput, "One worker", 0),
    "pair": partial(_throughput, "A pair", 1),
    "startup": _startup,
    "interference": _interference,
    "coordinator": _coordinator,
    "prefix-cache": _prefix_cache,
    "overload": _overload,
}
