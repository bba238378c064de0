"""The ways in which other autoscalers are reported to fail."""

import random

from pd_operator.api.status import WorkerState
from tests.support.loaded_world import LoadedWorld


def test_a_short_burst_is_not_averaged_away():
    world = LoadedWorld()
    assert world.offer(5, 120) == [(1, 1)]
    # Over a minute this is 8 requests/s, which one worker of each pool could serve.
    world.offer(45, 5)
    assert min(world.sizes) >= 5


def test_bursty_traffic_gets_more_room_than_even_traffic_of_the_same_rate():
    seconds = iter(range(10**6))
    even, bursty = LoadedWorld(), LoadedWorld()
    even.offer(20, 240)
    bursty.offer(lambda: 120 * (next(seconds) % 6 == 0), 240)
    assert even.sizes == (3, 3)
    assert bursty.sizes[0] > 3


def test_the_size_does_not_flap_under_a_noisy_load_at_the_edge_of_a_size():
    noise = random.Random(1)

    def poisson():
        return sum(noise.random() < 0.1 for _ in range(255))

    world = LoadedWorld({"scaleDownSeconds": 300})
    world.offer(poisson, 420)
    assert len(world.offer(poisson, 900)) <= 2


def test_the_size_does_not_follow_a_load_that_swings_faster_than_the_delay():
    world = LoadedWorld({"scaleDownSeconds": 300})
    for _ in range(2):
        world.offer(35, 60)
        world.offer(5, 60)
    settled = world.sizes
    for _ in range(3):
        assert world.offer(35, 60) == world.offer(5, 60) == [settled]


def test_workers_that_are_still_loading_count_so_it_does_not_overshoot():
    roomy = {"prefill": {"maxReplicas": 50}, "decode": {"maxReplicas": 50}}
    quick, slow = LoadedWorld(roomy), LoadedWorld(roomy)
    for world, load_seconds in ((quick, 3), (slow, 900)):
        world.offer(0, 20)
        world.load_seconds = load_seconds
        world.offer(35, 600)
    assert [len(slow.serving(role)) for role in ("prefill", "decode")] == [1, 1]
    assert slow.sizes == quick.sizes == (4, 5)
    assert len(slow.created) <= len(quick.created)


def test_workers_that_are_still_loading_do_not_count_as_serving():
    world = LoadedWorld()
    world.offer(15, 240)
    serving = {engine.action.incarnation for engine in world.serving("prefill")}
    world.load_seconds = 9000
    world.offer(45, 60)
    assert world.status.prefill.ready_replicas == 2 < world.sizes[0]
    world.offer(15, 300)
    assert world.sizes[0] == 2
    assert {engine.action.incarnation for engine in world.serving("prefill")} == serving


def test_with_no_traffic_it_shrinks_to_the_minimum():
    world = LoadedWorld({"decode": {"minReplicas": 2}})
    world.offer(45, 60)
    world.offer(0, 240)
    assert world.sizes == (1, 2)
    assert world.decision("prefill").reason == "There are no requests."
    assert world.status.autoscaling.attainment is None


def test_a_fleet_that_never_had_a_request_shrinks_too():
    world = LoadedWorld()
    world.timed, world.pool_replicas = False, {"prefill": 4, "decode": 3}
    assert world.offer(0, 120) == [(1, 1), (4, 3), (1, 1)]


def test_a_pool_that_finds_no_gpu_does_not_stop_the_other_from_scaling():
    world = LoadedWorld(slots=5)
    world.offer(5, 60, answer=1201)
    world.offer(5, 240)
    assert world.sizes == (1, 4)
    world.slots = 0
    world.offer(5, 60, prompt=6000)
    waiting = [w for w in world.status.prefill.workers if w.problem]
    assert {worker.problem.reason for worker in waiting} == {"Unschedulable"}
    assert world.offer(5, 60, answer=1801)[-1][1] >= 5
    assert world.offer(5, 240, answer=101)[-1][1] == 1
    assert world.status.prefill.ready_replicas == 1


def test_shrinking_drains_the_least_busy_workers_and_aborts_no_stream():
    world = LoadedWorld()
    world.offer(25, 240)
    for routes, engine in enumerate(world.serving("decode"), 1):
        engine.routes = routes
    busiest = max(world.serving("decode"), key=lambda engine: engine.routes)
    world.deleted.clear()
    world.offer(2, 120)
    assert world.serving("decode") == [busiest]
    assert world.deleted
    assert not any(action.force for action in world.deleted)
    assert any(worker.state is WorkerState.DRAINING for worker in world.status.decode.workers)


def test_a_pinned_pool_is_left_alone():
    world = LoadedWorld(spec={"prefill": {"replicas": 2}})
    sizes = world.offer(45, 60)[1:] + world.offer(0, 240)
    assert {prefill for prefill, _ in sizes} == {2}
    assert max(decode for _, decode in sizes) >= 5
    assert world.decision("prefill").cause == "Pinned"


def test_a_size_that_a_person_gave_a_pdpool_is_kept_for_the_delay_even_across_a_restart():
    world = LoadedWorld({"scaleDownSeconds": 300})
    world.offer(45, 420)
    world.pool_replicas["decode"] = 2
    assert world.offer(45, 100)[1:] == [(6, 2)]
    world.restart_operator()
    assert world.offer(45, 280) == [(6, 2)]
    (warning,) = world.said("ScaledByHand")
    assert "set spec.decode.replicas to keep it" in warning
    assert world.offer(45, 60)[-1] == (6, 6)
