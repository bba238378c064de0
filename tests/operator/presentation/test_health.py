"""The verdict, on the statuses that the planner really writes."""

from dataclasses import replace

import pytest

from pd_operator.plan.planner import refuse
from pd_operator.presentation.health import FRESH_SECONDS, Evidence, health, reconciled
from pd_operator.presentation.overview import models
from tests.support.world import World


def verdict(evidence):
    found = health(evidence)
    return found.state, found.reason


def test_a_normal_start_is_starting_all_the_way_and_a_lost_pool_is_an_outage():
    world, states = World(), []
    while not world.status.holds("Ready"):
        world.run(1)
        states.append(world.health().state)
    assert list(dict.fromkeys(states)) == ["Starting", "Ready"]
    world.evict(world.pods_of("decode")[0])
    world.run(1)
    assert world.health().headline == "Nothing can be served: no decode worker is ready."


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("Ready", "")),
        ({"answers": None}, ("Unknown", "NotAsked")),
        ({"age_seconds": FRESH_SECONDS + 1}, ("Unknown", "StaleEvidence")),
        ({"answers": {"a": None}}, ("Unavailable", "CoordinatorSilent")),
        ({"answers": {}}, ("Unavailable", "CoordinatorSilent")),
        ({"generation": 9}, ("Progressing", "NotObserved")),
    ],
)
def test_a_status_that_says_ready_is_not_enough(changes, expected):
    assert verdict(replace(World().settle().evidence(), **changes)) == expected


@pytest.mark.parametrize(("replicas", "state"), [(1, "Unavailable"), (2, "Degraded")])
def test_a_worker_that_went_while_the_operator_was_down_is_missed(replicas, state):
    world = World({"decode": {"replicas": replicas}}).settle()
    gone, fleet = world.status.decode.workers[0].incarnation, world.fleet()
    left = [view for view in fleet.workers if view.incarnation != gone]
    fleet = fleet.model_copy(update={"workers": left, "can_serve": replicas > 1})
    assert health(Evidence(world.status, {"a": fleet})).state == state


def test_one_coordinator_of_two_degrades_it_unless_that_one_is_coming_or_going():
    world = World().settle()
    sound = world.fleet()
    silent = Evidence(world.status, {"a": sound, "b": None})
    assert verdict(silent) == ("Degraded", "CoordinatorSilent")
    assert verdict(replace(silent, passing={"b"})) == ("Ready", "")
    alone = sound.model_copy(update={"workers": sound.workers[1:]})
    assert verdict(Evidence(world.status, {"a": sound, "b": alone}))[1] == "CoordinatorCutOff"
    new = alone.model_copy(update={"uptime_seconds": 3})
    assert verdict(Evidence(world.status, {"a": sound, "b": new})) == ("Ready", "")


def test_a_failing_rollout_is_named_and_so_is_the_model_that_serves():
    world = World().settle()
    serving = world.stored.spec.model.name
    world.edit({"model": {"name": "crashes"}})
    world.run(30)
    assert (world.health().state, world.health().headline[:22]) == (
        "Degraded",
        "The rollout is failing",
    )
    assert models(world.stored.spec, world.status) == (serving, "crashes")
    world.edit({"model": {"name": "org/next"}})
    assert models(world.settle().stored.spec, world.status) == ("org/next", None)


@pytest.mark.parametrize("change", [{}, {"decode": {"replicas": 3}}, {"kvCache": {"blockSize": 8}}])
def test_a_status_that_is_newer_than_the_answers_raises_no_alarm(change):
    world, states = World(), set()
    if change:
        world.settle().edit(change)
    for _ in range(40):
        world.run(1)
        before = world.evidence()
        world.run(2)
        states.add(health(reconciled(before, replace(before, status=world.status))).state)
    assert states == {"Progressing" if change else "Starting", "Ready"}


def test_a_rejected_spec_and_a_drain_are_shown_as_what_they_are():
    world = World().settle()
    rejected = refuse(world.observe(), "spec.decode: no such field", world.now).status
    assert verdict(replace(world.evidence(), status=rejected)) == ("Degraded", "InvalidSpec")
    draining = world.fleet().model_copy(update={"draining": True})
    assert health(Evidence(world.status, {"a": draining})).state == "Draining"
