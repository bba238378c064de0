"""A 2,000-token prefix the first time it is seen, and the second."""

from itertools import islice
from operator import methodcaller

from benchmarks import fleet
from benchmarks.figure import Figure
from benchmarks.rounds import WARM_UP, require_complete, with_client
from pd_operator.loadgen.workload import Body, Workload, exactly

WORKLOAD = Workload(exactly(16), exactly(4), prefix_tokens=2000)
_BYTES = "pdcluster_handoff_bytes_total"


def run(rounds: int) -> list[Figure]:
    with fleet.up("cached", prefill=1, decode=1, kvCache={"prefixCaching": True}) as pair:
        WARM_UP.rate(pair, 0)
        costs = [
            _cost(pair, body)
            for number in range(rounds)
            for body in islice(WORKLOAD.requests(number), 2)
        ]
    first_ms, first_mb = zip(*costs[0::2], strict=True)
    again_ms, again_mb = zip(*costs[1::2], strict=True)
    return [
        Figure("First token, repeated prefix", "ms", again_ms, "new", first_ms, at_most=1 / 10),
        Figure("KV moved, repeated prefix", "MB", again_mb, "new", first_mb, at_most=0.05),
    ]


def _cost(pair: fleet.Fleet, body: Body) -> tuple[float, float]:
    before = pair.metric(_BYTES)
    (answer,) = require_complete(pair, [with_client(pair, methodcaller("stream", body))])
    return 1000 * answer.first_token_seconds, (pair.metric(_BYTES) - before) / 1e6
