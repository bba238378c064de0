"""What the handoff costs: a prefill and a decode worker, against one worker that does both."""

from benchmarks import fleet
from benchmarks.figure import Figure
from benchmarks.works import MANY_STREAMS, ONE_STREAM, race, warmed

_WORKS = [ONE_STREAM, MANY_STREAMS]


def run(rounds: int) -> list[Figure]:
    with fleet.up("pair", prefill=1, decode=1) as pair:
        warmed(pair)
        with fleet.up("single", prefill=0, decode=1) as single:
            rates = race([pair, warmed(single)], _WORKS, rounds)
    return [
        Figure(w.title, "tokens/s", rates[pair, w], "one worker", rates[single, w], at_least=0.85)
        for w in _WORKS
    ]
