import dataclasses
from collections import Counter

import pytest

from pd_operator.api.names import ROLES
from pd_operator.api.status import PDClusterStatus
from pd_operator.plan.actions import AssignRoles, LabelPod
from tests.support.planner_rules import check_as_specified
from tests.support.planner_run import SwitchingRun
from tests.support.up import merged
from tests.support.world import World


def sizes(prefill, decode):
    return {"prefill": {"replicas": prefill}, "decode": {"replicas": decode}}


def fleet(prefill=1, decode=2, **spec):
    return World(merged(sizes(prefill, decode) | {"roleSwitching": True}, spec)).settle()


def switches(world):
    return [event.message for event in world.events if event.reason == "SwitchingRole"]


def test_a_change_of_sizes_moves_the_least_busy_worker_and_touches_no_pod():
    wide = {"tensorParallel": 2, "podsPerReplica": 2}
    world = fleet(prefill=1, decode=3)
    world.edit({"prefill": wide, "decode": wide})
    pods, deleted = set(world.settle().pods), len(world.deleted)
    for engine, routes in zip(world.serving("decode"), (4, 1, 9), strict=True):
        engine.routes = routes
    idlest = world.serving("decode")[1]
    world.edit(sizes(2, 2))
    world.run(2)
    check_as_specified(world)
    assert (set(world.pods), len(world.deleted), idlest.role) == (pods, deleted, "prefill")
    assert switches(world) == [
        f"Switching {idlest.action.name} from decode to prefill: the prefill pool is to have 2"
    ]


def test_turning_it_on_restarts_nothing():
    world = fleet(roleSwitching=False)
    assert world.status.role_switching is None
    world.edit({"roleSwitching": True})
    assert world.settle().status.role_switching.possible
    assert (len(world.created), world.deleted) == (3, [])


@pytest.mark.parametrize(
    "done", [(), (AssignRoles,), (LabelPod,)], ids=["none", "sent", "labelled"]
)
def test_a_move_is_finished_whenever_the_operator_died(done):
    world = fleet()
    pods = set(world.pods)
    world.edit(sizes(2, 1))
    for action in world.decide():
        if isinstance(action, done):
            world.act(action)
    assert not world.status.holds("Ready")
    world.edit({"roleSwitching": False})
    world.tick(3600)
    check_as_specified(world.settle())
    assert set(world.pods) == pods


def test_an_assignment_is_repeated_until_it_is_confirmed_and_then_never_again():
    world = fleet()
    world.edit(sizes(2, 1))
    for _ in range(3):
        assert any(isinstance(action, AssignRoles) for action in world.decide())
        assert world.status.prefill.ready_replicas == 1
    assert world.settle().decide() == []


def test_a_late_assignment_is_undone_by_the_one_that_followed_it():
    world = fleet()
    pods = set(world.pods)
    world.edit(sizes(2, 1))
    late = world.decide()
    world.edit(sizes(1, 2))
    world.decide()
    for action in late:
        world.act(action)
    world.run(3)
    check_as_specified(world)
    assert set(world.pods) == pods


def test_roles_follow_the_labels_when_the_status_is_lost():
    world = fleet()
    pods = set(world.pods)
    world.edit(sizes(2, 1))
    world.act(world.decide()[0])
    world.edit(sizes(1, 2))
    world.stored = dataclasses.replace(world.stored, status=PDClusterStatus())
    check_as_specified(world.settle())
    assert set(world.pods) == pods


def test_a_moved_worker_takes_the_place_of_one_that_is_still_starting():
    world = fleet()
    pods = set(world.pods)
    world.load_seconds = 1000
    world.edit(sizes(2, 2))
    world.run(5)
    world.edit(sizes(2, 1))
    assert set(world.settle(10).pods) == pods


def test_a_new_worker_never_takes_the_name_of_one_that_moved():
    world = fleet()
    world.edit(sizes(2, 1))
    world.settle().edit(sizes(2, 2))
    assert len({pod.worker for pod in world.settle().pods.values()}) == 4


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("fault", ["crash", "freeze", "evict", "vanish"])
def test_a_spare_worker_covers_at_once_for_a_pools_last_one(role, fault):
    world = fleet(**{each: 1 if each == role else 2 for each in ROLES})
    world.load_seconds = 60
    getattr(world, fault)(*world.pods_of(role))
    world.reconcile()
    assert world.pairs()
    check_as_specified(world.settle())
    assert (len(world.created), len(switches(world))) == (4, 1)


def test_a_lost_worker_that_comes_back_takes_the_role_of_the_one_that_covered():
    world = fleet()
    (engine,) = world.serving("prefill")
    world.freeze(*world.pods_of("prefill"))
    world.run(5)
    engine.frozen, engine.lost_at = False, None
    check_as_specified(world.settle())
    assert (engine.role, world.deleted) == ("decode", [])


@pytest.mark.parametrize(("disaggregation", "moves"), [("Always", 0), ("Adaptive", 1)])
def test_the_only_prefill_worker_covers_only_if_decode_can_serve_alone(disaggregation, moves):
    world = fleet(1, 1, routing={"disaggregation": disaggregation})
    world.crash(*world.pods_of("decode"))
    check_as_specified(world.settle())
    assert len(switches(world)) == moves


def test_pools_that_differ_stop_and_start_and_say_why():
    world = World(merged(sizes(1, 2), {"roleSwitching": True, "decode": {"tensorParallel": 2}}))
    world.settle().edit(sizes(2, 1))
    check_as_specified(world.settle())
    status = world.status.role_switching
    assert (status.possible, status.reason) == (False, "PoolsDiffer")
    assert "differ in tensorParallel," in status.message
    assert (len(world.created), switches(world)) == (4, [])
    assert [event.reason for event in world.events].count("CannotSwitchRoles") == 1


def test_workers_that_do_not_announce_the_ability_are_stopped_and_started():
    world = fleet()
    for engine in world.engines.values():
        engine.can_switch = False
    world.edit(sizes(2, 1))
    check_as_specified(world.settle())
    assert (len(world.created), switches(world)) == (4, [])
    assert world.status.role_switching.reason == "NotSupported"


def test_a_recorded_move_falls_back_if_the_ability_has_gone():
    world = fleet()
    world.edit(sizes(2, 1))
    world.decide()
    for engine in world.engines.values():
        engine.can_switch = False
    check_as_specified(world.settle())
    assert len(world.created) == 4


def test_no_worker_moves_for_a_change_of_sizes_during_a_rollout():
    world = fleet()
    world.edit(sizes(2, 1) | {"model": {"name": "b"}})
    world.run(1)
    assert world.status.role_switching.reason == "RollingOut"
    check_as_specified(world.settle())
    assert switches(world) == []


@pytest.mark.parametrize("seeds", [15, pytest.param(300, marks=pytest.mark.soak)])
def test_the_planner_converges_within_its_budgets_while_workers_move(seeds):
    reached = sum((SwitchingRun(seed).play() for seed in range(seeds)), Counter())
    assert reached["SwitchingRole"] and reached["operator killed"] and reached["stale read"]
