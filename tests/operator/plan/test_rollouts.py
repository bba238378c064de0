import dataclasses

import pytest

from pd_operator.api.names import ROLES
from pd_operator.api.spec import Pool, PoolRollout
from pd_operator.api.status import PDClusterStatus
from pd_operator.plan.blueprint import Blueprint
from pd_operator.plan.budget import RolloutBudget
from pd_operator.plan.observed import Coordinators
from pd_operator.plan.planner import plan, refuse
from tests.support.world import World

IN_PLACE = {"maxSurge": 0, "maxUnavailable": 1}


def fleet(prefill, decode, slots=100, **pool):
    spec = {"prefill": {"replicas": prefill} | pool, "decode": {"replicas": decode} | pool}
    return World(spec, slots).settle()


def roll(world, changes, seconds=600):
    """Returns what was seen after each second."""
    seen = []

    def look():
        counts = {role: len(world.serving(role)) for role in ROLES}
        seen.append(counts | {"pairs": world.pairs(), "pods": len(world.pods)})

    world.edit(changes)
    world.settle(seconds, check=look)
    return seen


def revisions(world, role):
    return sorted(pod.revision for pod in world.pods_of(role))


def test_a_change_to_one_pool_rolls_that_pool_alone_with_one_extra_worker():
    world = fleet(2, 3)
    prefill = world.pods_of("prefill")
    seen = roll(world, {"decode": {"maxBatchTokens": 64}})
    assert world.pods_of("prefill") == prefill
    assert revisions(world, "decode") == [world.status.decode.revision] * 3
    assert min(moment["decode"] for moment in seen) == 3
    assert max(moment["pods"] for moment in seen) == 6
    assert not any(action.force for action in world.deleted)


@pytest.mark.parametrize(
    "changes",
    [
        {"decode": {"rollout": IN_PLACE}},
        {"coordinator": {"replicas": 5, "maxQueuedRequests": 1}},
        {"routing": {"maxRetries": 3}},
        {"rollout": {"paused": True}},
        {
            "kvCache": {"blockSize": 16},
            "timeouts": {"peerSeconds": 3.0},
            "decode": {"template": {}},
        },
    ],
)
def test_a_change_that_no_worker_depends_on_restarts_nothing(changes):
    world = fleet(1, 1)
    roll(world, changes)
    assert (len(world.created), world.deleted) == (2, [])


def test_a_new_field_with_a_default_leaves_the_revision_as_it_is():
    """If the hash here has to change, every user's fleet restarts when they upgrade."""

    class LaterPool(Pool):
        novelty: int = 7

    class LaterBlueprint(Blueprint):
        pool: LaterPool

    today = Blueprint.of(
        World({"decode": {"tensorParallel": 2}}).stored.spec, "decode", PDClusterStatus()
    )
    stored = today.to_json()
    stored["pool"]["novelty"] = 7
    assert LaterBlueprint.model_validate(stored).revision == today.revision == "09e9c9"
    stored["pool"]["novelty"] = 8
    assert LaterBlueprint.model_validate(stored).revision != today.revision


@pytest.mark.parametrize(("prefill", "decode"), [(1, 1), (1, 4), (4, 1), (3, 6)])
def test_an_incompatible_revision_rolls_in_step_and_each_keeps_a_whole_pair(prefill, decode):
    world = fleet(prefill, decode)
    (old,) = world.pairs()

    def check():
        paired = {r: sum(e.fingerprint in world.pairs() for e in world.serving(r)) for r in ROLES}
        assert paired["prefill"] >= prefill
        assert paired["decode"] >= decode
        left = {r: sum(e.fingerprint == old for e in world.serving(r)) for r in ROLES}
        assert abs(left["prefill"] / prefill - left["decode"] / decode) <= 1 / min(prefill, decode)
        if any(world.engines[p.incarnation].fingerprint == old for p in world.pods_of("decode")):
            assert left["prefill"], "an old decode worker was left with no prefill worker"

    world.edit({"model": {"name": "b"}})
    world.settle(check=check)
    assert old not in world.pairs()


@pytest.mark.parametrize(("prefill", "decode"), [(1, 2), (2, 1), (1, 4), (3, 2)])
@pytest.mark.parametrize("seconds", [2, 6, 10, 18, 26])
def test_a_change_of_model_that_interrupts_another_stays_within_budget(prefill, decode, seconds):
    world = fleet(prefill, decode)
    world.edit({"model": {"name": "b"}})
    world.run(seconds)

    def check():
        for role, replicas in (("prefill", prefill), ("decode", decode)):
            assert sum(e.fingerprint in world.pairs() for e in world.serving(role)) >= replicas
            assert len(world.pods_of(role)) <= replicas + 1

    world.edit({"model": {"name": "c"}})
    world.settle(check=check)
    assert [fingerprint[0] for fingerprint in world.pairs()] == ["c"]


@pytest.mark.parametrize("disaggregation", ["Always", "Adaptive"])
@pytest.mark.parametrize("unsurged", ROLES)
@pytest.mark.parametrize(("prefill", "decode"), [(1, 4), (3, 2), (2, 4)])
def test_changes_of_model_that_interrupt_a_pool_with_no_surge_end_and_waste_no_worker(
    prefill, decode, unsurged, disaggregation
):
    world = fleet(prefill, decode)
    world.edit({unsurged: {"rollout": IN_PLACE}, "routing": {"disaggregation": disaggregation}})
    for name in "bc":
        world.edit({"model": {"name": name}})
        world.run(8)
    assert [fingerprint[0] for fingerprint in world.settle().pairs()] == ["c"]
    assert len(world.created) <= 4 * (prefill + decode)


def test_a_pool_waits_for_the_other_when_the_fingerprint_changes():
    world = fleet(4, 4, slots=10)
    world.edit({"model": {"name": "b"}})
    world.run(6)
    for engine in world.serving("decode") + [
        world.engines[p.incarnation] for p in world.pods_of("decode")
    ]:
        engine.routes = 1  # long streams hold decode back
    world.run(100)
    assert sum(engine.fingerprint.startswith("a") for engine in world.serving("prefill")) >= 2


def test_ready_comes_once_after_the_last_old_worker_has_gone():
    world = fleet(2, 2)
    old, ready = set(world.pods), []
    world.edit({"model": {"dtype": "float32"}})

    def check():
        ready.append(world.status.holds("Ready"))
        assert ready[-1] == old.isdisjoint(world.pods)
        assert world.status.holds("Available")

    world.run(100, check=check)
    assert ready == sorted(ready)
    assert ready[-1]


@pytest.mark.parametrize("rollout", [{}, IN_PLACE])
@pytest.mark.parametrize("broken", [{"image": "missing"}, {"model": {"name": "crashes"}}])
@pytest.mark.parametrize("mended", [None, "other"], ids=["put back", "corrected"])
def test_a_broken_revision_leaves_the_old_one_serving_until_it_is_mended(rollout, broken, mended):
    world = fleet(2, 3, rollout=rollout)
    old = set(world.pods)
    world.edit(broken)
    world.run(600, step=5)
    assert len(world.serving("decode")) == (2 if rollout else 3)
    assert world.status.holds("Available")
    assert world.reason("Progressing") == "RollingOut"
    assert "no such" in world.status.condition("Progressing").message
    world.run(3600, step=60)
    assert world.reason("Progressing") == "ProgressDeadlineExceeded"

    seen = roll(world, {"image": mended, "model": {"name": "a"}})
    assert min(moment["decode"] for moment in seen) == (2 if rollout else 3)
    if not mended and not rollout:
        assert set(world.pods) == old


@pytest.mark.parametrize(
    "changes",
    [{"model": {"name": "crashes"}}, {"model": {"name": "b"}, "rollout": {"paused": True}}],
    ids=["broken", "paused"],
)
@pytest.mark.parametrize("fault", [World.crash, World.vanish, World.freeze])
def test_an_old_worker_is_healed_at_its_own_revision_while_a_rollout_stands(changes, fault):
    world = fleet(1, 1)
    (pod,), pairs = world.pods_of("decode"), world.pairs()
    world.latest_commit = "commit-2"
    world.edit(changes)
    world.run(20)
    fault(world, pod)
    world.run(60)
    assert pod.name not in world.pods
    assert world.pairs() == pairs


@pytest.mark.parametrize(
    "changes", [{"image": "missing"}, {"image": "b", "rollout": {"paused": True}}]
)
def test_scaling_goes_on_while_a_rollout_stands(changes):
    world = fleet(1, 2)
    world.edit(changes)
    world.run(20)
    for replicas in (5, 1):
        world.edit({"decode": {"replicas": replicas}})
        world.run(60)
        assert len(world.serving("decode")) == replicas


def test_a_rollout_waits_for_a_coordinator_to_answer_but_scaling_to_zero_does_not():
    world = fleet(2, 2, rollout=IN_PLACE)
    world.answering = False
    world.edit({"image": "other"})
    world.run(20)
    assert world.deleted == []
    assert "no coordinator answers" in world.status.condition("Progressing").message
    roll(world, {"prefill": {"replicas": 0}, "decode": {"replicas": 0}})
    assert world.pods == {}


def test_pausing_holds_a_rollout_where_it_is():
    world = fleet(1, 4)
    world.edit({"decode": {"maxBatchTokens": 64}})
    world.run(10)
    world.edit({"rollout": {"paused": True}})
    world.run(10)
    held = revisions(world, "decode")
    world.run(5000, step=50)
    assert revisions(world, "decode") == held
    assert len(set(held)) == 2
    assert world.reason("Progressing") == "Paused"
    assert [event.reason for event in world.events].count("Paused") == 1
    roll(world, {"rollout": {"paused": False}})


@pytest.mark.parametrize("rolled_out", [False, True])
def test_an_edit_during_a_pause_leaves_alone_a_worker_that_is_loading(rolled_out):
    world = fleet(2, 2) if rolled_out else World()
    world.edit({"image": "other"})
    world.run(2)
    world.edit({"image": "third", "rollout": {"paused": True}})
    world.run(20)
    assert world.deleted == []


@pytest.mark.parametrize("emptied", [["prefill"], ["decode"], ROLES])
def test_a_pool_that_grows_from_zero_during_a_pause_gets_the_model_that_was_held(emptied):
    world = fleet(1, 1)
    pairs = world.pairs()
    roll(world, {role: {"replicas": 0} for role in emptied})
    world.edit({"model": {"name": "b"}, "rollout": {"paused": True}})
    world.run(5)
    world.edit({role: {"replicas": 1} for role in emptied})
    world.run(20)
    assert world.pairs() == pairs


def test_an_empty_pool_does_not_take_for_stable_what_fails_in_the_other():
    world = fleet(1, 0, rollout=IN_PLACE)
    stable = world.status.decode.stable_blueprint
    world.edit({"model": {"name": "crashes"}})
    world.run(30)
    assert world.status.decode.stable_blueprint == stable


@pytest.mark.parametrize(
    ("paused", "outdated", "replicas", "reason"),
    [
        (True, True, 1, "Paused"),
        (True, True, 2, "Scaling"),
        (True, False, 1, "RollingOut"),
        (False, True, 1, "RollingOut"),
    ],
)
def test_coordinators_that_a_pause_holds_are_reported(paused, outdated, replicas, reason):
    world = fleet(1, 1)
    world.edit({"rollout": {"paused": paused}, "decode": {"replicas": replicas}})
    coordinators = Coordinators(ready=2, outdated=outdated, answers=[world.fleet()])
    observed = dataclasses.replace(world.observe(), coordinators=coordinators)
    status = plan(world.stored.spec, observed, world.now).status
    assert (status.condition("Progressing").reason, status.holds("Ready")) == (reason, False)


@pytest.mark.parametrize("changes", [{"model": {"name": "b"}}, {"image": "other"}])
def test_with_no_spare_gpu_a_rollout_waits_one_minute_and_goes_on_in_place(changes):
    world = fleet(2, 3, slots=5)
    seen = roll(world, changes, seconds=150)
    assert all(moment["decode"] == 3 for moment in seen[:59])
    assert min(moment["decode"] for moment in seen) == 2
    assert all(moment["pairs"] for moment in seen)
    assert not world.status.decode.in_place


def test_with_no_spare_gpu_the_last_pair_is_never_taken():
    world = fleet(1, 1, slots=2)
    world.edit({"image": "other"})
    world.run(1000, step=10)
    assert world.deleted == []
    assert world.status.holds("Available")
    assert world.reason("Degraded") == "Unschedulable"


@pytest.mark.parametrize(("prefill", "decode"), [(1, 1), (1, 3), (3, 1), (2, 2)])
def test_a_spec_that_allows_it_rolls_with_no_spare_gpu_at_all(prefill, decode):
    world = fleet(prefill, decode, slots=prefill + decode, rollout=IN_PLACE)
    roll(world, {"model": {"name": "b"}}, seconds=55)


@pytest.mark.parametrize(("prefill", "decode"), [(2, 3), (3, 2), (4, 4)])
@pytest.mark.parametrize("surging", ROLES)
def test_a_surge_gives_back_the_gpu_that_the_other_pool_freed(prefill, decode, surging):
    world = fleet(prefill, decode, slots=prefill + decode, rollout=IN_PLACE)

    def check():
        for role, replicas in (("prefill", prefill), ("decode", decode)):
            assert sum(e.fingerprint in world.pairs() for e in world.serving(role)) >= replicas - 1

    world.edit({"model": {"name": "b"}, surging: {"rollout": {"maxSurge": 1}}})
    world.settle(600, check=check)


def test_a_pool_of_one_that_found_no_room_rolls_once_there_is_some():
    world = fleet(1, 3, slots=4)
    world.edit({"model": {"name": "b"}})
    world.run(200)
    world.slots = 100
    assert [fingerprint[0] for fingerprint in world.settle().pairs()] == ["b"]


def test_a_stated_budget_is_never_exceeded_for_lack_of_room():
    world = fleet(2, 2, slots=4, rollout={"maxUnavailable": 0})
    world.edit({"image": "other"})
    world.run(1000, step=10)
    assert world.deleted == []


def test_an_aggregated_server_rolls_with_no_prefill_pool():
    world = World({"prefill": {"replicas": 0}, "routing": {"disaggregation": "Adaptive"}}).settle()
    assert world.status.holds("Available")
    assert min(moment["decode"] for moment in roll(world, {"model": {"name": "b"}})) == 1


def test_the_commit_is_pinned_anew_for_another_model_and_restored_when_it_is_put_back():
    world = fleet(2, 2)
    world.latest_commit = "commit-2"
    world.edit({"model": {"name": "b"}})
    world.run(7)
    assert world.status.model_revision == "commit-2"
    roll(world, {"model": {"name": "a"}})
    assert {engine.commit for engine in world.serving("decode")} == {"commit-1"}


@pytest.mark.parametrize(
    ("rollout", "surge", "floor"),
    [
        ({}, 1, 10),
        ({"maxSurge": 0}, 0, 9),
        ({"maxUnavailable": 3}, 1, 7),
        ({"maxSurge": "25%", "maxUnavailable": "25%"}, 3, 8),
        ({"maxSurge": "0%", "maxUnavailable": "5%"}, 0, 9),
        ({"maxUnavailable": 99}, 1, 0),
    ],
)
def test_budgets_round_as_a_deployments_do(rollout, surge, floor):
    budget = RolloutBudget.of(PoolRollout.model_validate(rollout), 10, in_place=False)
    assert (budget.surge, budget.min_available) == (surge, floor)


def test_a_spec_that_cannot_be_read_is_reported_and_changes_nothing():
    world = fleet(1, 1)
    refused = refuse(world.observe(), "spec.x: bad", world.now)
    assert (refused.actions, refused.status.decode) == ([], world.status.decode)
    assert refused.status.holds("Available")
    assert refused.status.condition("Ready").reason == "InvalidSpec"
