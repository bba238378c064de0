"""One aggregated worker against one server of an unofficial CPU build of vLLM."""

from collections import defaultdict

from benchmarks import fleet, peer
from benchmarks.figure import Figure, best_for_the_peer
from benchmarks.rounds import MANY_STREAMS, ONE_STREAM, PREFILL, measure_rates, warm_up_and_pause

_TARGETS = {ONE_STREAM: 1.7, MANY_STREAMS: 1.2, PREFILL: 0.9}


def run(rounds: int) -> list[Figure]:
    candidates = defaultdict(list)
    with fleet.up("single", prefill=0, decode=1) as ours:
        warm_up_and_pause(ours)
        for executor in peer.Executor:
            with peer.single(executor) as theirs:
                rates = measure_rates([ours, warm_up_and_pause(theirs)], list(_TARGETS), rounds)
            for work, target in _TARGETS.items():
                sides = rates[ours, work], theirs.name, rates[theirs, work]
                candidates[work].append(Figure(work.title, "tokens/s", *sides, at_least=target))
    return [best_for_the_peer(figures) for figures in candidates.values()]
