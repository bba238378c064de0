"""A prefill and a decode worker against a pair of an unofficial CPU build of vLLM, over NIXL."""

from collections import defaultdict
from contextlib import ExitStack
from itertools import product
from statistics import median

from benchmarks import fleet, peer
from benchmarks.figure import Figure, best_for_the_peer
from benchmarks.rounds import MANY_STREAMS, ONE_STREAM, Work, measure_rates, warm_up_and_pause
from benchmarks.server import Server

_WORKS = [ONE_STREAM, MANY_STREAMS]
_BINDINGS = {True: "each worker on its own cores", False: "workers sharing all cores"}
_EACH_AT_ITS_BEST = "each pair with its better binding"

Rates = dict[tuple[Server, Work], list[float]]


def run(rounds: int) -> list[Figure]:
    return [*_throughput(rounds), *_startup_and_memory()]


def _throughput(rounds: int) -> list[Figure]:
    """Only one of vLLM's pairs runs at a time, and it takes turns with both of ours."""
    candidates: dict[tuple[str, Work], list[Figure]] = defaultdict(list)
    with ExitStack() as stack:
        ours = {
            True: warm_up_and_pause(stack.enter_context(fleet.pinned("pair-pinned", 1, 1))),
            False: warm_up_and_pause(stack.enter_context(fleet.up("pair-shared", 1, 1))),
        }
        for pinned, executor in product(_BINDINGS, peer.Executor):
            with peer.pair(executor, pinned=pinned) as theirs:
                rates = measure_rates([*ours.values(), warm_up_and_pause(theirs)], _WORKS, rounds)
            for work in _WORKS:
                medians = {server: median(rates[server, work]) for server in ours.values()}
                our_best = max(medians, key=medians.__getitem__)
                rows = {_BINDINGS[pinned]: ours[pinned], _EACH_AT_ITS_BEST: our_best}
                for title, our_pair in rows.items():
                    candidates[title, work].append(_figure(title, work, our_pair, theirs, rates))
    titles = [*_BINDINGS.values(), _EACH_AT_ITS_BEST]
    return [best_for_the_peer(candidates[row]) for row in product(titles, _WORKS)]


def _figure(binding: str, work: Work, ours: Server, theirs: Server, rates: Rates) -> Figure:
    sides = rates[ours, work], theirs.name, rates[theirs, work]
    return Figure(f"{work.title}, {binding}", "tokens/s", *sides, at_least=3)


def _startup_and_memory() -> list[Figure]:
    """vLLM runs with --enforce-eager here, because this build would compile again at every start.

    Each pair runs alone, so that it shares no library's pages with the other.
    """
    seconds, gigabytes = [], []
    for start in fleet.up("pair", 1, 1), peer.pair(peer.Executor.UNI, pinned=False, compiled=False):
        with start as server:
            seconds.append([server.startup_seconds])
            gigabytes.append([warm_up_and_pause(server).memory_bytes() / 1e9])
    return [
        Figure("Start to first answer", "s", seconds[0], server.name, seconds[1], at_most=1 / 5),
        Figure("Memory", "GB", gigabytes[0], server.name, gigabytes[1], at_most=1 / 3),
    ]
