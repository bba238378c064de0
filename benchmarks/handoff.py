"""What the handoff costs: a prefill and a decode worker, against one worker that does both."""

import time
from collections import defaultdict

from benchmarks import fleet
from benchmarks.figure import Figure
from benchmarks.rounds import MANY_STREAMS, ONE_STREAM, alternate, measure_rates, warm_up_and_pause

_WORKS = [ONE_STREAM, MANY_STREAMS]
_OTHER = "one worker"
_REPORTED_WITHIN_SECONDS = 1.5


def run(rounds: int) -> list[Figure]:
    with fleet.up("pair", prefill=1, decode=1) as pair:
        warm_up_and_pause(pair)
        with fleet.up("single", prefill=0, decode=1) as single:
            rates = measure_rates([pair, warm_up_and_pause(single)], _WORKS, rounds)
            profile = _profile(pair, single, rounds)
    speeds = [Figure(w.title, "tokens/s", rates[pair, w], _OTHER, rates[single, w]) for w in _WORKS]
    return speeds + profile


def _profile(pair: fleet.Fleet, single: fleet.Fleet, rounds: int) -> list[Figure]:
    """Counts the steps and the CPU time that each fleet spends on many streams."""
    spent: defaultdict[tuple[str, str], dict[fleet.Fleet, list[float]]]
    spent = defaultdict(lambda: {pair: [], single: []})
    for number, server in alternate([pair, single], rounds):
        with server.resumed():
            before = _totals(server)
            MANY_STREAMS.rate(server, number)
            for row, total in _totals(server).items():
                spent[row][server].append(total - before[row])
    return [Figure(*row, by[pair], _OTHER, by[single]) for row, by in spent.items()]


def _totals(server: fleet.Fleet) -> dict[tuple[str, str], float]:
    time.sleep(_REPORTED_WITHIN_SECONDS)
    ranks = server.rank_cpu_seconds()
    return {
        ("Passes over the weights", "steps"): server.metric("pdcluster_step_seconds_count"),
        ("CPU in the ranks", "s"): ranks,
        ("CPU in all other processes", "s"): server.cpu_seconds() - ranks,
    }
