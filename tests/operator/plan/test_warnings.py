"""A worker that serves slowly is reported, and is otherwise left alone."""

import json

from pd_operator.plan.warnings import WORKERS_WITH_MESSAGES
from tests.support.world import World

FALLBACK = {"reason": "KernelFallback", "message": "attention differs from torch"}
SLOW = {"reason": "SlowKvTransport", "message": "KV is read over TCP"}


def warned(spec=None, warnings=(FALLBACK,)):
    world = World(spec).settle()
    for engine in world.serving("decode"):
        engine.kernels, engine.warnings = "torch", warnings
    world.run(1)
    return world


def warning_events(world):
    return [(event.reason, event.message) for event in world.events if event.type == "Warning"]


def test_a_warning_degrades_a_cluster_that_stays_available_and_ready():
    status = warned().status
    assert [c.type for c in status.conditions if c.status == "True"] == [
        "Available",
        "Ready",
        "Degraded",
    ]
    degraded = status.condition("Degraded")
    assert degraded.reason == "KernelFallback"
    assert degraded.message == "chat-decode-0: attention differs from torch"
    (stored,) = status.to_json()["decode"]["workers"]
    assert (stored["kernels"], stored["warnings"]) == ("torch", [FALLBACK])


def test_the_worker_is_not_replaced_and_nothing_more_is_written():
    world = warned()
    writes = world.writes
    world.run(4000, step=20)
    assert (world.writes, len(world.created), world.deleted) == (writes, 2, [])


def test_each_reason_is_one_event_even_if_coordinators_are_silent_or_behind():
    world = warned()
    (engine,) = world.serving("decode")
    world.answering = False
    world.run(3)
    assert world.reason("Degraded") == "KernelFallback"
    world.answering = True
    for engine.warnings in (), (SLOW, FALLBACK), (FALLBACK,), (FALLBACK, SLOW):
        world.run(2)
    assert warning_events(world) == [
        ("KernelFallback", "chat-decode-0: attention differs from torch"),
        ("SlowKvTransport", "chat-decode-0: KV is read over TCP"),
    ]


def test_a_warning_holds_up_no_rollout_and_ends_with_its_worker():
    world = warned()
    world.edit({"decode": {"maxBatchTokens": 64}})
    world.run(1)
    assert (world.health().state, world.health().reason) == (
        "Progressing",
        "RollingOut",
    )
    world.settle()
    assert world.reason("Degraded") == "Healthy"
    assert [worker.warnings for worker in world.status.decode.workers] == [[]]


def test_a_failure_is_reported_before_a_warning():
    world = warned()
    world.crash(world.pods_of("prefill")[0])
    world.run(1)
    assert world.reason("Degraded") == world.health().reason == "Crashed"
    assert world.settle().reason("Degraded") == "KernelFallback"


def test_a_warning_is_not_shown_as_the_cause_of_an_outage():
    world = warned()
    world.evict(world.pods_of("prefill")[0])
    world.run(1)
    assert world.reason("Degraded") == "KernelFallback"
    assert (world.health().state, world.health().reason) == ("Unavailable", "Scaling")


def test_a_reason_that_is_not_one_word_does_not_become_a_conditions_reason():
    world = warned(warnings=[{"reason": "<b>two words", "message": "m"}])
    assert world.reason("Degraded") == "WorkerWarning"
    assert warning_events(world) == [("WorkerWarning", "chat-decode-0: m")]


def test_a_large_pool_stores_every_reason_and_few_messages():
    long = FALLBACK | {"message": "x" * 5000}
    world = warned({"decode": {"replicas": 40}}, [long])
    workers = world.status.decode.workers
    assert [w.warnings[0].reason for w in workers] == ["KernelFallback"] * 40
    assert sum(bool(w.warnings[0].message) for w in workers) == WORKERS_WITH_MESSAGES
    assert len(json.dumps(world.status.to_json())) < 30_000
    assert world.status.condition("Degraded").message.startswith("chat-decode-0 and 39 more: xxx")
    writes = world.writes
    world.run(3)
    assert (world.writes, len(warning_events(world))) == (writes, 40)
