"""One aggregated worker against one vLLM server."""

from benchmarks import fleet, peer
from benchmarks.figure import Figure
from benchmarks.works import MANY_STREAMS, ONE_STREAM, PREFILL, race, warmed

_TARGETS = {ONE_STREAM: 1.7, MANY_STREAMS: 1.2, PREFILL: 0.9}


def run(rounds: int) -> list[Figure]:
    with fleet.up("single", prefill=0, decode=1) as ours:
        warmed(ours)
        with peer.single() as theirs:
            rates = race([ours, warmed(theirs)], list(_TARGETS), rounds)
    return [
        Figure(
            work.title, "tokens/s", rates[ours, work], "vLLM", rates[theirs, work], at_least=goal
        )
        for work, goal in _TARGETS.items()
    ]
