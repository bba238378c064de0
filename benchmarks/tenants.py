"""A light tenant beside a flood, and two floods of different weights."""

import asyncio
import json
import time
from collections.abc import Mapping
from itertools import takewhile

from benchmarks.figure import Figure
from benchmarks.overload import BATCH_REQUESTS, WORKLOAD, small_pair, steady_rate
from benchmarks.rounds import WARM_UP, require_complete, with_client
from benchmarks.server import OUTPUT, BenchmarkError, Server
from pd_operator.bench.summary import Latencies
from pd_operator.loadgen.arrivals import concurrently, on_schedule, poisson
from pd_operator.loadgen.client import Answer, Client

_WEIGHTS = {"light": 1, "flood": 1, "heavy": 3}
_LIGHT_SHARE = 0.15
"""Of the fleet's capacity."""
_SECONDS, _RAMP_SECONDS = 20, 3


def run(rounds: int) -> list[Figure]:
    OUTPUT.mkdir(parents=True, exist_ok=True)
    file = OUTPUT / "tenants-list.yaml"
    file.write_text(json.dumps([{"name": n, "key": n, "weight": w} for n, w in _WEIGHTS.items()]))
    environment = {"PDCLUSTER_TENANTS_FILE": str(file), "PDCLUSTER_API_KEY": "default"}
    calm, beside_flood, refused, shares = [], [], [], []
    with small_pair("tenants", environment) as pair:
        WARM_UP.rate(pair, 0)
        for number in range(rounds):
            full = _full_with_no_queue(pair, number)
            capacity = steady_rate(full, _SECONDS)
            calm.append(_first_token_p95(full))

            rates = {"light": _LIGHT_SHARE * capacity, "flood": 10 * capacity}
            light = _offer(pair, rates, number)["light"]
            refused.append(sum(not answer.ok for answer in light))
            beside_flood.append(_first_token_p95(light))

            both = _offer(pair, {"heavy": 5 * capacity, "flood": 5 * capacity}, number)
            served = {name: _tokens(answers) / _WEIGHTS[name] for name, answers in both.items()}
            shares.append(100 * abs(served["heavy"] / served["flood"] - 1))
    return [
        Figure(
            "A light tenant beside ten times the capacity, TTFT p95",
            "ms",
            beside_flood,
            "a full fleet with no queue",
            calm,
            at_most=2,
        ),
        Figure("Its refusals, in all rounds", "requests", [sum(refused)], at_most=0),
        Figure("Two floods' tokens, away from their weights of 3 to 1", "%", shares, at_most=10),
    ]


def _full_with_no_queue(server: Server, seed: int) -> list[Answer]:
    end = time.monotonic() + _SECONDS
    requests = takewhile(lambda _: time.monotonic() < end, WORKLOAD.requests(seed))
    answers = with_client(server, lambda c: concurrently(c.stream, requests, BATCH_REQUESTS))
    return require_complete(server, answers)


def _offer(server: Server, rates: Mapping[str, float], seed: int) -> dict[str, list[Answer]]:
    """Each tenant sends so many requests a second. The last one must be refused some of them."""

    async def send(name: str) -> list[Answer]:
        offsets = takewhile(lambda offset: offset < _SECONDS, poisson(rates[name], (name, seed)))
        async with Client(server.url, api_key=name) as client:
            await client.choose_model(server.model)
            return await on_schedule(client.stream, WORKLOAD.requests((name, seed)), offsets)

    async def send_all() -> list[list[Answer]]:
        return await asyncio.gather(*map(send, rates))

    answers = asyncio.run(send_all())
    if all(answer.ok for answer in answers[-1]):
        raise BenchmarkError("the fleet refused nothing, so it was not overloaded")
    for each in answers:
        require_complete(server, [answer for answer in each if answer.code != "overloaded"])
    return dict(zip(rates, answers, strict=True))


def _first_token_p95(answers: list[Answer]) -> float:
    """Leaves out the start, when a whole batch of prompts arrives at once."""
    steady = min(answer.sent_at for answer in answers) + _RAMP_SECONDS
    waits = [one.first_token_seconds for one in answers if one.ok and one.sent_at >= steady]
    return 1000 * Latencies(waits).percentile(95)


def _tokens(answers: list[Answer]) -> int:
    start = min(answer.sent_at for answer in answers)
    steady = (a for a in answers if a.ok and _RAMP_SECONDS <= a.ended_at - start < _SECONDS)
    return sum(int(answer.usage["total_tokens"]) for answer in steady)
