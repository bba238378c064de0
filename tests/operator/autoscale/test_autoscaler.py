from itertools import pairwise

import pytest

from pd_admin.fleet import FleetView
from pd_operator.api.names import ROLES
from pd_operator.plan.actions import ScalePool
from tests.support.loaded_world import LoadedWorld
from tests.support.world import World

SLEEPS = {"prefill": {"minReplicas": 0}, "decode": {"minReplicas": 0}, "idleSeconds": 200}


@pytest.mark.parametrize(
    ("lengths", "sizes"), [({"prompt": 4000}, (3, 1)), ({"answer": 801}, (1, 3))]
)
def test_only_the_pool_that_has_more_to_do_grows_and_it_shrinks_afterwards(lengths, sizes):
    world = LoadedWorld()
    assert world.offer(5, 120) == [(1, 1)]
    history = world.offer(5, 300, **lengths)
    assert history[-1] == sizes == tuple(world.pool_replicas.values())
    assert {pair[sizes.index(1)] for pair in history} == {1}
    assert world.offer(5, 55, prompt=1000, answer=201) == [sizes]
    assert world.offer(5, 180)[-1] == (1, 1)


def test_a_decision_gives_its_figures_in_status_and_in_an_event():
    world = LoadedWorld()
    world.offer(22, 240)
    assert world.decision("prefill").reason == (
        "22 requests/s bring 22,000 prompt tokens/s, which keep 2.20 workers busy; "
        "a first token within 2 s needs 3."
    )
    assert world.decision("decode").reason == (
        "22 requests/s ask for 4,400 tokens/s, which fill 2.20 workers with 100 sequences each; "
        "0.1 s between tokens needs 3."
    )
    assert f"The decode pool goes from 1 to 3. {world.decision('decode').reason}" in world.said(
        "Autoscaled"
    )
    assert world.status.autoscaling.attainment == 1


def test_a_tighter_target_needs_more_workers():
    world = LoadedWorld({"timeToFirstTokenSeconds": 0.12, "interTokenSeconds": 0.018})
    world.offer(25, 240)
    assert world.sizes == (6, 6)


def test_refused_requests_count_as_load_and_as_misses():
    world = LoadedWorld()
    world.offer(45, 240, refused_share=0.8)
    assert world.sizes == (5, 5)
    assert world.status.autoscaling.attainment == 0.2


def test_it_looks_ahead_by_the_time_that_workers_take_to_start():
    def sizes_on_a_ramp(load_seconds):
        world = LoadedWorld({"prefill": {"maxReplicas": 50}})
        world.load_seconds = load_seconds
        world.offer(0, 130)
        seconds = iter(range(10**6))
        world.offer(lambda: 50 + next(seconds) // 3, 150)
        return world.decision("prefill")

    quick, slow = sizes_on_a_ramp(3), sizes_on_a_ramp(100)
    assert quick.startup_seconds <= 20 and 100 <= slow.startup_seconds <= 120
    assert slow.desired_replicas > quick.desired_replicas


@pytest.mark.parametrize(
    ("targets", "role", "cause"),
    [
        ({"timeToFirstTokenSeconds": 0.05}, "prefill", "900 tokens take 0.09 s"),
        ({"interTokenSeconds": 0.01}, "decode", "one request alone takes 0.0104 s"),
    ],
)
def test_a_target_that_no_size_can_meet_is_named_once_and_grows_nothing(targets, role, cause):
    world = LoadedWorld(targets)
    history = world.offer(35, 120)
    assert {sizes[ROLES.index(role)] for sizes in history} == {1}
    assert max(history[-1]) > 1
    (warning,) = world.said("TargetUnreachable")
    assert cause in warning and cause in world.decision(role).reason


def test_the_bounds_hold_and_are_named():
    world = LoadedWorld({"prefill": {"maxReplicas": 2}, "decode": {"minReplicas": 7}})
    world.offer(35, 240)
    assert world.sizes == (2, 7)
    assert [world.decision(role).cause for role in ROLES] == ["MaxReplicas", "MinReplicas"]


def test_a_budget_is_divided_for_the_present_mix_and_never_exceeded():
    world = LoadedWorld({"maxRanks": 6, "scaleDownSeconds": 3000})
    history = list(world.offer(20, 200, prompt=2200, answer=91))
    assert world.sizes == (5, 1)
    history += world.offer(20, 200, prompt=450, answer=441)
    assert world.sizes == (1, 5)
    history += world.offer(80, 200, prompt=1000, answer=201)
    assert world.sizes == (3, 3)
    assert max(map(sum, history)) == 6
    assert all(a[0] - b[0] <= 1 and a[1] - b[1] <= 1 for a, b in pairwise(history))
    assert "maxRanks is 6" in world.decision("decode").reason


def test_with_role_switching_spare_workers_move_to_a_growing_pool_without_the_delay():
    world = LoadedWorld({"scaleDownSeconds": 3000}, {"roleSwitching": True})
    world.offer(5, 200, prompt=8000)
    workers, created = sum(world.sizes), len(world.created)
    world.offer(5, 200, prompt=1000)
    assert world.sizes[1] == 1 and world.decision("prefill").cause == "ScaleDownDelay"
    world.offer(5, 200, answer=801)
    assert world.sizes == (workers - 3, 3)
    assert [len(world.serving(role)) for role in ROLES] == list(world.sizes)
    assert len(world.created) == created


def test_without_role_switching_a_budgets_next_gpu_moves_only_when_the_last_one_serves():
    world = LoadedWorld({"maxRanks": 6})
    world.offer(40, 200)
    world.load_seconds = 300
    assert world.offer(20, 250, prompt=2200, answer=96) == [(3, 3), (4, 2)]


def test_a_budget_counts_ranks_and_pinned_pools():
    spec = {"prefill": {"replicas": 2, "tensorParallel": 2}, "decode": {"tensorParallel": 2}}
    world = LoadedWorld({"maxRanks": 9}, spec)
    assert world.offer(60, 60)[-1] == (2, 2)


def test_lowering_the_budget_takes_effect_at_once():
    world = LoadedWorld()
    world.offer(35, 120)
    world.answering = False
    world.edit({"autoscaling": {"maxRanks": 4}})
    assert sum(world.offer(35, 5)[-1]) == 4


def test_recommend_changes_nothing():
    world = LoadedWorld({"mode": "Recommend"})
    assert world.offer(22, 240) == [(1, 1)]
    assert [world.decision(role).desired_replicas for role in ROLES] == [3, 3]
    assert len(world.said("Recommended")) == 2
    world.pool_replicas["decode"] = 6
    assert world.offer(22, 20)[-1] == (1, 6)
    world.edit({"autoscaling": {"mode": "Apply"}})
    assert world.offer(22, 20)[-1] == (3, 3)


def test_it_scales_through_a_rollout():
    world = LoadedWorld()
    world.offer(15, 120)
    world.load_seconds = 30
    world.edit({"model": {"name": "b"}})
    world.offer(15, 10)
    world.offer(35, 30)
    assert world.reason("Progressing") == "RollingOut" and min(world.sizes) >= 4
    world.offer(35, 400)
    assert world.status.holds("Ready") and world.sizes == (4, 4)
    assert len(world.pairs()) == 1 and world.pairs().pop().startswith("b/")


@pytest.mark.parametrize(("prefill", "decode"), [(0, 5), (1, 4)])
def test_with_adaptive_decode_is_sized_for_the_prompts_that_prefill_cannot_take(prefill, decode):
    spec = {"routing": {"disaggregation": "Adaptive"}, "prefill": {"replicas": prefill}}
    world = LoadedWorld(spec=spec)
    world.offer(20, 240)
    assert world.sizes == (prefill, decode)


def test_a_restart_of_the_operator_shrinks_nothing_and_keeps_the_start_up_time():
    world = LoadedWorld({"scaleDownSeconds": 300})
    world.offer(45, 60)
    world.offer(5, 200)
    sizes, startup = world.sizes, world.decision("decode").startup_seconds
    world.restart_operator()
    assert world.offer(5, 295) == [sizes] != [(1, 1)]
    assert world.decision("decode").startup_seconds == startup > 0
    assert world.offer(5, 20)[-1] == (1, 1)


def test_a_pdpool_that_was_not_yet_scaled_is_not_taken_for_a_persons_wish():
    world = LoadedWorld()
    world.offer(5, 60)
    world.rate = 45
    world.tick(30)
    assert any(isinstance(action, ScalePool) for action in world.decide())
    world.offer(45, 10)
    assert min(world.pool_replicas.values()) >= 5 and not world.said("ScaledByHand")


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ({"answering": False}, "No coordinator answers"),
        ({"others": [None]}, "The load on 1 of the 2 coordinators is unknown"),
        ({"others": [FleetView(workers=[])]}, "The load on 1 of the 2 coordinators is unknown"),
        ({"timed": False}, "No step of this pool has been timed yet"),
    ],
    ids=["no answer", "a silent coordinator", "an old coordinator", "old workers"],
)
def test_with_figures_missing_it_holds_still_and_says_so(fault, why):
    world = LoadedWorld()
    world.offer(22, 240)
    assert world.offer(2, 240, **fault) == [(3, 3)]
    assert world.decision("decode").reason == f"{why}, so the pool stays at 3."


def test_it_grows_on_the_load_that_it_can_see_though_a_coordinator_is_silent():
    world = LoadedWorld()
    assert min(world.offer(22, 60, others=[None])[-1]) >= 3


def test_an_idle_fleet_goes_to_zero_and_a_waiting_request_wakes_both_pools_at_once():
    world = LoadedWorld(SLEEPS)
    world.offer(5, 60)
    assert world.offer(0, 195) == [(1, 1)]
    assert world.offer(0, 60) == [(1, 1), (0, 0)]
    assert world.status.autoscaling.asleep and not world.pods
    world.restart_operator()
    assert world.offer(0, 20, answering=False) == [(0, 0)]
    assert world.offer(0, 5, answering=True, queued=1) == [(0, 0), (1, 1)]
    assert world.offer(0, 195, queued=0) == [(1, 1)]


@pytest.mark.parametrize("autoscaling", [None, {"mode": "Recommend"}], ids=["off", "Recommend"])
def test_a_sleeping_fleet_wakes_when_the_autoscaler_stops_sizing_it(autoscaling):
    world = LoadedWorld(SLEEPS)
    world.offer(5, 60)
    assert world.offer(0, 255)[-1] == (0, 0)
    world.edit({"autoscaling": autoscaling})
    assert world.offer(0, 300)[-1] == (1, 1)
    assert world.status.holds("Ready")


def test_a_fleet_does_not_go_to_zero_while_it_starts_or_on_a_silent_coordinators_word():
    world = LoadedWorld(SLEEPS)
    world.load_seconds = 400
    assert world.offer(0, 500) == [(1, 1)]
    assert world.offer(0, 300, others=[None]) == [(1, 1)]


def test_a_steady_fleet_is_written_to_only_when_its_figures_change():
    world = LoadedWorld()
    world.offer(22, 240)
    writes = world.writes
    world.offer(22, 120)
    assert world.writes == writes


def test_turning_it_on_restarts_no_worker_and_turning_it_off_keeps_the_sizes():
    world = LoadedWorld()
    world.offer(22, 240)
    assert world.status.decode.revision == World().settle().status.decode.revision
    world.edit({"autoscaling": None})
    assert world.offer(0, 240) == [(3, 3)]
    assert world.status.autoscaling is None
