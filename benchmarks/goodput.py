"""The highest rate of a trace at which 95% of requests meet their targets, for each layout."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import fleet
from benchmarks.figure import Figure
from benchmarks.rounds import ONE_STREAM, Work, with_client
from benchmarks.server import BenchmarkError, Server
from pd_operator.bench.summary import Latencies, Objective, Summary
from pd_operator.loadgen.arrivals import on_schedule
from pd_operator.loadgen.traces import read_trace
from pd_operator.loadgen.workload import Recorded, Workload, exactly

ATTAINMENT, REQUESTS = 0.95, 60
SCALE = 1 / 16
"""Of the lengths of prompts and answers alike."""
FIRST_TOKEN_MULTIPLE = 3
"""Of the time that an idle worker takes for a prompt of the 95th percentile."""
GAP_MULTIPLES = {"tight": 3, "loose": 20}
"""Of an idle worker's step for one stream."""
_RUNG = 1.1
"""The ratio of one rate that is tried to the next."""
_LOWEST_RUNG = -15
_CHUNKS = 4, 8, 32, 64, 96
_PREFILL_CHUNK = 32
_SKIPPED = 600
"""The first requests of a trace, in which its recording may still be starting up."""
_PAIR, _AGGREGATED, _ADAPTIVE = "a pair", "two aggregated workers", "Adaptive"


class _Machine(NamedTuple):
    """What one idle worker does on its share of the cores."""

    step_seconds: float
    prompt_token_seconds: float


class _Ladder:
    """Rung `n` is the rate `base * _RUNG ** n`. It replays each rung at most once for a fleet."""

    def __init__(self, requests: Sequence[Recorded], base: float) -> None:
        self._requests, self._base = requests, base
        self._tried: dict[tuple[Server, int], Callable[[Objective], float]] = {}

    def rate(self, rung: int | None) -> float:
        return 0 if rung is None else self._base * _RUNG**rung

    def highest(
        self, server: Server, objective: Objective, to_beat: int | None, guess: int
    ) -> int | None:
        """The highest rung that meets the objective, if that is above `to_beat`."""
        rung = guess if to_beat is None else to_beat + 1
        if not self._meets(server, rung, objective):
            if to_beat is not None:
                return to_beat
            lower = (
                n for n in range(rung - 2, _LOWEST_RUNG, -2) if self._meets(server, n, objective)
            )
            if (found := next(lower, None)) is None:
                return None
            rung = found
        else:
            while self._meets(server, rung + 2, objective):
                rung += 2
        return rung + self._meets(server, rung + 1, objective)

    def _meets(self, server: Server, rung: int, objective: Objective) -> bool:
        if (server, rung) not in self._tried:
            stretch = len(self._requests) / self.rate(rung) / self._requests[-1].seconds
            offsets = [each.seconds * stretch for each in self._requests]
            replayed = Workload(exactly(1), exactly(1)).replayed(self._requests, rung)
            bodies = [{**body, "return_token_ids": True} for body in replayed]
            answers = with_client(
                server, lambda client: on_schedule(client.stream, bodies, offsets)
            )
            self._tried[server, rung] = lambda wanted: Summary(answers, wanted).attainment
            gaps = Latencies([answer.longest_gap_seconds for answer in answers]).percentile(95)
            waits = Summary(answers).first_token.percentile(95)
            found = f"p95 of the first token {waits:.2f} s, and of the longest gap {gaps:.3f} s"
            print(f"{server.name} at {self.rate(rung):.2f}/s: {found}", file=sys.stderr)
        return self._tried[server, rung](objective) >= ATTAINMENT


def run(trace: Path, rounds: int) -> list[Figure]:
    """Each round has its own stretch of the trace."""
    recorded = read_trace(trace, _SKIPPED + rounds * REQUESTS)[_SKIPPED:]
    if len(recorded) < rounds * REQUESTS:
        raise BenchmarkError(f"{trace} has fewer than {_SKIPPED + rounds * REQUESTS} requests")
    machine = _measure_machine()
    long_prompt = Latencies([each.prompt_tokens * SCALE for each in recorded]).percentile(95)
    first_token = FIRST_TOKEN_MULTIPLE * long_prompt * machine.prompt_token_seconds
    objectives = {
        name: Objective(first_token, float("inf"), multiple * machine.step_seconds)
        for name, multiple in GAP_MULTIPLES.items()
    }
    rates: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for number in range(rounds):
        requests = _scaled(recorded[number * REQUESTS :][:REQUESTS])
        for key, rate in _best_rates(requests, machine, objectives).items():
            rates[key].append(rate)

    figures = []
    for name, objective in objectives.items():
        gap = objective.longest_gap_seconds
        title = f"Gaps of {gap * 1000:.0f} ms, first tokens in {first_token:.2f} s"
        pair, aggregated = rates[_PAIR, name], rates[_AGGREGATED, name]
        if not all(aggregated):
            raise BenchmarkError(f"{_AGGREGATED} met the {name} target at no rate")
        better, target = list(map(max, pair, aggregated)), 1.3 if name == "tight" else None
        adaptive, unit = rates[_ADAPTIVE, name], "requests/s"
        figures += [
            Figure(f"{title}: {_PAIR}", unit, pair, _AGGREGATED, aggregated, at_least=target),
            Figure(
                f"{title}: {_ADAPTIVE}", unit, adaptive, "the better layout", better, at_least=0.95
            ),
        ]
    return figures


def _best_rates(
    requests: Sequence[Recorded], machine: _Machine, objectives: dict[str, Objective]
) -> dict[tuple[str, str], float]:
    """By layout and objective, at the layout's best chunk size."""
    prefill_seconds = sum(each.prompt_tokens for each in requests) * machine.prompt_token_seconds
    ladder, guess = _Ladder(requests, base=len(requests) / prefill_seconds), 0
    best: dict[tuple[str, str], int | None] = {}
    chunks = sorted(_CHUNKS, key=lambda chunk: abs(chunk - 8))
    candidates = [(layout, chunk) for layout in (_AGGREGATED, _ADAPTIVE) for chunk in chunks]
    for layout, chunk in [*candidates, (_PAIR, max(_CHUNKS))]:
        with _fleet(layout, chunk) as server:
            for name, objective in objectives.items():
                one_chunk = 0 if layout == _PAIR else chunk * machine.prompt_token_seconds
                so_far = best.get((layout, name))
                if one_chunk < objective.longest_gap_seconds:
                    so_far = ladder.highest(
                        server, objective, so_far, guess - 3 * (layout == _PAIR)
                    )
                best[layout, name] = so_far
                guess = guess if so_far is None else so_far
    return {key: ladder.rate(rung) for key, rung in best.items()}


def _fleet(layout: str, chunk: int) -> AbstractContextManager[fleet.Fleet]:
    prefill, routing = int(layout != _AGGREGATED), "Always" if layout == _PAIR else "Adaptive"
    name, pool = f"{layout.split()[-1].lower()}-{chunk}", {"maxBatchTokens": chunk}
    prefill_pool = {"maxBatchTokens": chunk if layout == _PAIR else _PREFILL_CHUNK}
    return fleet.pinned(
        name,
        prefill,
        2 - prefill,
        pool=pool,
        prefill_pool=prefill_pool,
        routing={"disaggregation": routing},
    )


def _measure_machine() -> _Machine:
    prompt = Work("A prompt", 256, 1, requests=1, streams=1)
    with _fleet(_PAIR, 512) as pair:
        steps = median(ONE_STREAM.decode_rate(pair, seed) for seed in range(3))
        return _Machine(1 / steps, 1 / median(prompt.rate(pair, seed) for seed in range(3)))


def _scaled(requests: Sequence[Recorded]) -> list[Recorded]:
    return [
        Recorded(
            each.seconds - requests[0].seconds,
            max(1, round(each.prompt_tokens * SCALE)),
            max(1, round(each.output_tokens * SCALE)),
        )
        for each in requests
    ]
