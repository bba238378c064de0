"""A prefill and a decode worker, against vLLM's pair over NIXL."""

from contextlib import ExitStack

from benchmarks import fleet, peer
from benchmarks.figure import Figure
from benchmarks.works import MANY_STREAMS, ONE_STREAM, race, warmed

_WORKS = [ONE_STREAM, MANY_STREAMS]
_PEER = "vLLM's pair"


def run(rounds: int) -> list[Figure]:
    with ExitStack() as stack:
        # Each pair is weighed before any server that would share its libraries' pages has started.
        ours = warmed(stack.enter_context(fleet.up("pair", prefill=1, decode=1)))
        our_memory = ours.memory_bytes() / 1e9
        theirs = warmed(stack.enter_context(peer.pair()))
        their_memory = theirs.memory_bytes() / 1e9
        rates = race([ours, theirs], _WORKS, rounds)
    figures = [
        Figure(work.title, "tokens/s", rates[ours, work], _PEER, rates[theirs, work], at_least=3)
        for work in _WORKS
    ]
    starts = [ours.startup_seconds], _PEER, [theirs.startup_seconds]
    return [
        *figures,
        Figure("Start to first answer", "s", *starts, at_most=1 / 5),
        Figure("Memory", "GB", [our_memory], _PEER, [their_memory], at_most=1 / 3),
    ]
