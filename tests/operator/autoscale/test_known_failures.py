"""The ways in which other autoscalers are reported to fail."""

import random
from itertools import pairwise

import pytest

from pd_admin.fleet import WaitingCounts
from pd_operator.api.status import WorkerState
from tests.support.loaded_world import LoadedWorld


def test_a_short_burst_is_not_averaged_away():
    world = LoadedWorld()
    assert world.offer(5, 120) == [(1, 1)]
    # Over a minute this is 8 requests/s, which one worker of each pool could serve.
    world.offer(45, 5)
    assert min(world.sizes) >= 5


@pytest.mark.parametrize(("bursts", "is_ready"), [(1, False), (4, True)])
def test_room_is_kept_for_bursts_that_recur_and_not_for_one_that_came_once(bursts, is_ready):
    world = LoadedWorld()
    world.offer(5, 180)
    for _ in range(bursts):
        world.offer(30, 10)
        world.offer(5, 140)
    # A burst's 300 answers never run all at once. About 160 do, which two workers hold.
    assert world.sizes == ((3, 2) if is_ready else (1, 1))
    assert ("for the bursts that recur" in world.decision("prefill").reason) == is_ready
    assert world.offer(5, 900)[-1] == (1, 1)


def test_a_burst_like_those_before_it_changes_no_size():
    world = LoadedWorld()
    world.offer(5, 180)
    sizes = [world.offer(30, 10) + world.offer(5, 140)[1:] for _ in range(6)]
    assert len(sizes[0]) > 1 and sizes[-2:] == [[world.sizes]] * 2


def test_bursty_traffic_gets_more_room_than_even_traffic_of_the_same_rate():
    seconds = iter(range(10**6))
    even, bursty = LoadedWorld(), LoadedWorld()
    even.offer(20, 240)
    bursty.offer(lambda: 120 * (next(seconds) % 6 == 0), 240)
    assert even.sizes == (3, 3)
    assert bursty.sizes[0] > 3


@pytest.mark.parametrize("clients", [255, 265, 275])
def test_the_size_does_not_flap_under_a_noisy_load_at_the_edge_of_a_size(clients):
    noise = random.Random(1)

    def poisson():
        return sum(noise.random() < 0.1 for _ in range(clients))

    world = LoadedWorld({"scaleDownSeconds": 300})
    world.offer(poisson, 780)
    for sizes in zip(*world.offer(poisson, 900), strict=True):
        assert sum(before != after for before, after in pairwise(sizes)) <= 1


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
    assert slow.sizes == quick.sizes == (4, 4)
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
    assert world.offer(45, 100)[1:] == [(5, 2)]
    world.restart_operator()
    assert world.offer(45, 280) == [(5, 2)]
    (warning,) = world.said("ScaledByHand")
    assert "set spec.decode.replicas to keep it" in warning
    assert world.offer(45, 60)[-1] == (5, 5)


def test_a_spike_that_came_once_neither_hides_a_later_step_nor_enlarges_old_bursts():
    world = LoadedWorld({role: {"maxReplicas": 50} for role in ("prefill", "decode")})
    world.offer(2, 180)
    for rate in (12, 12, 12, 300):
        world.offer(rate, 5)
        world.offer(2, 100)
    world.offer(2, 100)
    assert world.offer(20, 10)[-1] == (3, 3)
    assert world.offer(20, 300)[-1] == (3, 3)


def test_batches_on_an_idle_fleet_are_not_taken_for_noise():
    world = LoadedWorld({role: {"maxReplicas": 50} for role in ("prefill", "decode")})
    for _ in range(3):
        world.offer(20, 10)
        world.offer(0, 190)
    assert world.offer(60, 30)[-1] == (7, 7)


def test_a_worker_that_is_only_just_spare_is_kept_and_no_shrinking_is_promised():
    world = LoadedWorld()
    world.offer(45, 200)
    assert world.offer(18, 600)[-1] == (3, 3)
    assert world.decision("prefill").reason.endswith("needs 2, but so narrowly that it keeps 3.")


@pytest.mark.parametrize(
    ("waiting", "sizes"),
    [
        ({"decode": 80}, (5, 5)),
        ({"decode": 360}, (5, 6)),
        ({"prefill": 360}, (6, 5)),
        ({"decode": 100_000}, (5, 7)),
    ],
)
def test_a_standing_queue_gets_a_bounded_number_of_workers_until_it_has_cleared(waiting, sizes):
    world = LoadedWorld()
    world.offer(42, 420)
    assert world.offer(42, 300, waiting=WaitingCounts(**waiting))[-1] == sizes
    reasons = world.decision("prefill").reason + world.decision("decode").reason
    assert ("its queue takes" in reasons) == (sizes != (5, 5))
    assert world.offer(42, 100, waiting=WaitingCounts())[-1] == (5, 5)


def test_a_queue_behind_workers_that_are_still_loading_adds_none():
    world = LoadedWorld()
    world.offer(5, 60)
    world.load_seconds = 10_000
    world.offer(35, 600, waiting=WaitingCounts(prefill=2000, decode=2000))
    assert world.sizes == (4, 4)


def test_a_pool_does_not_shrink_while_its_queue_stands():
    world = LoadedWorld()
    world.offer(42, 200)
    assert world.offer(5, 300, waiting=WaitingCounts(decode=100))[-1] == (1, 5)
    assert world.decision("decode").reason.endswith("but while requests wait it keeps 5.")
    assert world.offer(5, 100, waiting=WaitingCounts())[-1] == (1, 1)


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("trickles", [False, True])
def test_neither_pool_shrinks_under_a_batch_that_arrived_long_ago(role, trickles):
    world, seconds = LoadedWorld(), iter(range(10**6))
    world.offer(42, 200)
    backlog = {"queued": 5000, "waiting": WaitingCounts(**{role: 5000}), "from_queue": 42}
    sizes = world.offer(lambda: trickles and next(seconds) % 30 == 0, 700, **backlog)
    assert min(map(min, sizes)) == 5
    assert "but while requests wait it keeps" in world.decision(role).reason
    assert world.offer(0, 200, queued=0, waiting=WaitingCounts(), from_queue=0)[-1] == (1, 1)


@pytest.mark.parametrize("apart", [3, 10])
def test_one_waiting_request_does_not_hold_a_pool_at_its_peak(apart):
    world, seconds = LoadedWorld(), iter(range(10**6))
    world.offer(42, 200)
    trickle = world.offer(lambda: next(seconds) % apart == 0, 400, waiting=WaitingCounts(prefill=1))
    assert trickle[-1] == (1, 1)


def test_room_is_kept_for_batches_on_a_fleet_that_is_idle_between_them():
    world = LoadedWorld({"scaleDownSeconds": 30})
    sizes = [world.offer(30, 10) + world.offer(0, 90)[1:] for _ in range(8)]
    assert sizes[-3:] == [[(3, 2)]] * 3
