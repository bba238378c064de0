"""Cache-aware routing on a multi-turn workload, against one big cache and against round-robin."""

import random
from collections import Counter

import pytest

from pd_engine.coordinator.pool import Candidate, Pool
from pd_engine.protocol import messages
from pd_engine.protocol.sampling import Sampling
from tests.sim.coordinator import Client
from tests.sim.fleet import Fleet, spec
from tests.sim.world import World

CONVERSATIONS, AT_ONCE, TURNS, TOKENS = 96, 24, 6, 2048


def converse(workers):
    """Four conversations in five share one system prompt. Returns hit rates and peak loads."""
    world, draw = World(0), random.Random(0)
    pool = {"replicas": workers, "kvCacheTokens": TOKENS * 4 // workers}
    fleet = Fleet(
        world, spec(pool, pool, kvCache={"blockSize": 16}, timeouts={"queueSeconds": 60})
    ).start()
    words = lambda count: [draw.randrange(50) for _ in range(count)]  # noqa: E731
    systems = [words(96), words(96), words(96)]
    scripts = [
        (
            draw.choices(systems, [8, 1, 1])[0],
            [(words(draw.randint(8, 56)), draw.expovariate(1)) for _ in range(TURNS)],
        )
        for _ in range(CONVERSATIONS)
    ]
    clients = []

    def speak(history, turns):
        if not turns and scripts:
            history, turns = scripts.pop()
        if turns:
            (question, pause), *later = turns
            client = Client(f"turn-{len(clients)}", history + question, Sampling(max_tokens=8))
            client.on_end = lambda _: speak(client.prompt + client.tokens, later)
            clients.append(client)
            world.after(pause, world.outside, fleet.coordinators[0].submit, client)

    for _ in range(AT_ONCE):
        speak([], [])
    assert world.run_until(lambda: all(client.ending for client in clients), 600)
    assert {client.ending for client in clients} == {"length"}

    tokens = sum(len(client.prompt) for client in clients)
    exports = [
        m
        for w in fleet.role("prefill")
        for _, m in w.message_log
        if isinstance(m, messages.Prefill)
    ]
    figures = {
        "prefill hits": sum(client.cached_tokens for client in clients) / tokens,
        "decode hits": sum(export.export_from for export in exports) / tokens,
    }
    for role, kind in (("prefill", messages.Prefill), ("decode", messages.Reserve)):
        load = Counter(w for w in fleet.role(role) for _, m in w.message_log if isinstance(m, kind))
        figures[f"{role} peak load"] = max(load.values()) * workers / load.total()
    return figures


def round_robin(pool, prefixes, suits):
    pool.workers.append(pool.workers.pop(0))
    return next((Candidate(worker, 0) for worker in filter(suits, pool.workers)), None)


@pytest.fixture(scope="module")
def figures():
    runs = {"one cache": converse(1), "cache-aware": converse(4)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pool, "choose", round_robin)
        runs["round-robin"] = converse(4)
    for name, run in runs.items():
        print(f"\n{name:12}", *(f"{what} {value:.2f} " for what, value in run.items()), end="")
    return runs


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_four_caches_hit_nearly_as_often_as_one_of_their_combined_size(figures, role):
    bar = 0.9 * figures["one cache"][f"{role} hits"]
    assert figures["round-robin"][f"{role} hits"] < bar <= figures["cache-aware"][f"{role} hits"]


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_hot_prefix_does_not_pile_everything_on_one_worker(figures, role):
    assert figures["cache-aware"][f"{role} peak load"] <= 1.5
