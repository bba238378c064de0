import dataclasses
import itertools

import pytest

from pd_admin.fleet import FleetView
from pd_operator.api.status import PDClusterStatus, Problem, WorkerState
from pd_operator.plan import healing
from pd_operator.plan.observed import Coordinators
from pd_operator.plan.planner import plan
from tests.support.world import NO_GPU, World

GANG = {"tensorParallel": 2, "podsPerReplica": 2}


def states(world, role="decode"):
    return [worker.state for worker in world.status.pool(role).workers]


def test_a_new_cluster_gets_one_worker_in_each_pool_and_is_then_left_alone():
    world = World().settle()
    assert [action.name for action in world.created] == ["chat-prefill-0", "chat-decode-0"]
    status = world.status
    assert (status.kv_transport, status.decode.device) == ("Nixl", "Cpu")
    assert (status.decode.replicas, status.decode.ready_replicas) == (1, 1)
    assert [status.holds(kind) for kind in ("Available", "Progressing", "Degraded")] == [
        True,
        False,
        False,
    ]
    writes = world.writes
    world.run(7200, step=60)
    assert world.writes == writes


def test_a_crashed_worker_is_replaced_at_once_under_its_name():
    world = World().settle()
    (pod,) = world.pods_of("decode")
    world.crash(pod)
    world.reconcile()
    (successor,) = world.pods_of("decode")
    assert successor.worker == pod.worker
    assert successor.incarnation != pod.incarnation
    assert world.created[-1].replaces == "Crashed"
    assert not world.status.holds("Available")
    assert "killed by SIGKILL" in world.status.condition("Degraded").message
    assert not world.settle().status.holds("Degraded")


@pytest.mark.parametrize("operator_down_seconds", [0, 60])
@pytest.mark.parametrize("fault", [World.evict, World.vanish, World.crash])
def test_losing_one_pod_replaces_all_of_its_worker_exactly_once(fault, operator_down_seconds):
    world = World({"decode": GANG | {"replicas": 2}}).settle()
    before, victim = set(world.pods), world.pods_of("decode")[1]
    fault(world, victim)
    for _ in range(operator_down_seconds):
        world.tick(1)
    world.settle().run(100)
    assert before - set(world.pods) == set(world.engines[victim.incarnation].action.pod_names)
    assert len(world.created) == 4
    assert len(world.pods) == len(before)


@pytest.mark.parametrize("departure", [World.evict, World.vanish])
def test_an_old_crash_is_not_reported_again_when_its_replacement_is_deleted(departure):
    world = World().settle()
    world.crash(world.pods_of("decode")[0])
    world.settle().run(600, step=60)
    departure(world, world.pods_of("decode")[0])
    reasons = set()
    world.settle(check=lambda: reasons.add(world.reason("Degraded")))
    assert reasons == {"Healthy"}


def test_a_worker_that_crashes_at_every_start_is_retried_ever_more_slowly():
    world = World({"model": {"name": "crashes"}, "prefill": {"replicas": 0}})
    starts = {}
    world.run(1500, check=lambda: starts.setdefault(len(world.created), world.now))
    times = list(starts.values())
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert gaps == sorted(gaps)
    assert gaps[0] < 10
    assert healing.MAX_BACKOFF_SECONDS <= gaps[-1] < healing.MAX_BACKOFF_SECONDS + 10
    (worker,) = world.status.decode.workers
    assert (worker.last_failure.reason, worker.last_failure.exit_code) == ("ModelLoadFailed", 1)
    assert world.reason("Degraded") == world.reason("Ready") == "ModelLoadFailed"
    assert "no such model (exit code 1" in world.status.condition("Ready").message
    assert world.pods_of("decode")[0].exit, "the failed pod is kept for its logs"


def test_a_correction_does_not_wait_out_the_back_off():
    world = World({"model": {"name": "crashes"}})
    world.run(1000)
    world.edit({"model": {"name": "a"}})
    world.settle(seconds=10)


def test_a_shape_that_cannot_work_is_not_retried_until_its_pods_are_deleted():
    world = World({"decode": GANG})
    world.run(3)
    leader, follower = world.pods_of("decode")
    world.crash(leader, code=1, message="RankLost: rank 1 was lost")
    world.crash(follower, code=1, message="InvalidTopology: 9 heads allow 1 to 9 ranks")
    world.run(10_000, step=100)
    assert len(world.created) == 2
    assert world.reason("Ready") == "InvalidTopology"
    assert "9 heads allow 1 to 9 ranks" in world.status.condition("Ready").message
    for pod in world.pods_of("decode"):
        world.vanish(pod)
    world.settle()


def test_a_silent_worker_is_killed_after_replace_seconds():
    world = World().settle()
    (pod,) = world.pods_of("decode")
    world.freeze(pod)
    world.run(29)
    assert (states(world), world.deleted) == ([WorkerState.LOST], [])
    world.run(1)
    assert [(action.name, action.force) for action in world.deleted] == [(pod.name, True)]
    world.settle()


def test_a_lost_worker_that_comes_back_is_kept():
    world = World().settle()
    (pod,) = world.pods_of("decode")
    world.freeze(pod)
    world.run(20)
    engine = world.engines[pod.incarnation]
    engine.frozen, engine.lost_at = False, None
    world.settle().run(100)
    assert world.deleted == []


def test_a_coordinator_that_does_not_answer_is_no_evidence_against_a_worker():
    world = World().settle()
    world.freeze(world.pods_of("decode")[0])
    world.run(10)
    world.answering = False
    world.run(5000, step=50)
    assert world.deleted == []


def state_after(world, *answers):
    observed = dataclasses.replace(world.observe(), coordinators=Coordinators(answers=answers))
    return plan(world.stored.spec, observed, world.now).status.decode.workers[0].state


def test_one_coordinator_that_hears_from_a_worker_outweighs_one_that_does_not():
    world = World().settle()
    healthy = world.fleet()
    world.freeze(world.pods_of("decode")[0])
    world.tick(100)
    assert state_after(world, world.fleet(), healthy) is WorkerState.READY
    assert state_after(world, world.fleet(), None) is WorkerState.STOPPING


def test_a_coordinator_that_has_only_just_started_is_no_evidence_either():
    world = World().settle()
    assert state_after(world, FleetView(uptime_seconds=1, workers=[])) is WorkerState.READY
    assert state_after(world, FleetView(uptime_seconds=500, workers=[])) is WorkerState.LOST


def test_lost_workers_that_still_run_are_replaced_one_at_a_time():
    world = World({"decode": {"replicas": 3}}).settle()
    for pod in world.pods_of("decode"):
        world.freeze(pod)
    starting = []
    world.settle(check=lambda: starting.append(sum(not p.ready for p in world.pods_of("decode"))))
    assert max(starting) == 1
    assert len(world.deleted) == 3


def lose_the_nodes_of_decode(world):
    for pod in world.pods_of("decode"):
        world.freeze(pod)
        world.pods[pod.name] = dataclasses.replace(pod, ready=False)


def test_workers_whose_node_is_known_to_be_gone_are_replaced_together():
    world = World({"decode": {"replicas": 3}}).settle()
    lose_the_nodes_of_decode(world)
    world.run(30)
    assert len(world.deleted) == 3


def test_a_replacement_that_finds_no_node_does_not_hold_up_the_next_lost_worker():
    world = World({"decode": {"replicas": 2}}, slots=3).settle()
    on_a_dead_node, frozen = world.pods_of("decode")
    world.freeze(on_a_dead_node)
    world.slots -= 1
    world.run(600, step=5)
    assert world.reason("Degraded") == "Unschedulable"
    world.freeze(frozen)
    world.run(60)
    assert frozen.name not in world.pods
    assert world.status.holds("Available")


def test_replacements_that_are_lost_before_they_serve_do_not_wait_for_each_other():
    world = World({"decode": {"replicas": 2}}).settle()
    lose_the_nodes_of_decode(world)
    world.run(30)
    while not all(pod.ready for pod in world.pods_of("decode")):
        world.tick(1)
    for pod in world.pods_of("decode"):
        world.freeze(pod)
    world.settle()
    assert (world.status.holds("Ready"), len(world.deleted)) == (True, 4)


def test_a_slow_load_is_not_a_hang_until_startup_seconds():
    world = World()
    world.load_seconds = 1790
    world.run(1850, step=10)
    assert (world.status.holds("Ready"), world.deleted) == (True, [])

    world = World()
    world.load_seconds = 10_000
    world.run(1850, step=10)
    assert world.reason("Degraded") == "StartupTimeout"


def test_a_pod_that_will_not_finish_draining_is_killed():
    world = World({"decode": {"replicas": 2}, "timeouts": {"drainSeconds": 50}}).settle()
    for engine in world.serving("decode"):
        engine.routes = 1
    world.edit({"decode": {"replicas": 1}})
    world.run(55)
    assert [action.force for action in world.deleted] == [False]
    world.settle(seconds=10)
    assert [action.force for action in world.deleted] == [False, True]


def test_an_unschedulable_worker_says_why_and_waits():
    world = World(slots=1)
    world.run(5000, step=50)
    assert world.reason("Ready") == "Unschedulable"
    assert world.status.condition("Degraded").message == f"chat-decode-0: {NO_GPU}"
    assert [event.reason for event in world.events].count("Unschedulable") == 1
    assert world.deleted == []


def test_two_half_placed_workers_do_not_block_each_other():
    world = World({"prefill": {"replicas": 0}, "decode": GANG | {"replicas": 2}}, slots=2)
    world.reconcile()
    world.pods = dict(sorted(world.pods.items(), key=lambda item: item[1].index))
    world.run(30)
    assert sorted(pod.worker for pod in world.pods.values() if pod.scheduled) == [
        "chat-decode-0",
        "chat-decode-1",
    ]
    world.run(120)
    assert world.status.decode.ready_replicas == 1
    assert any("only 1 of its 2 pods found a node" in event.message for event in world.events)


def test_a_long_wait_for_nodes_is_not_held_against_a_worker_that_begins_to_get_them():
    world = World({"prefill": {"replicas": 0}, "decode": GANG}, slots=0)
    world.run(5000, step=50)
    world.slots = 1
    world.run(30)
    world.slots = 2
    assert world.settle().deleted == []


def test_a_pod_whose_node_dies_before_it_starts_is_given_up_on():
    world = World({"timeouts": {"startupSeconds": 60}})
    world.run(2)
    (pod,) = world.pods_of("decode")
    assert pod.scheduled
    assert pod.started_at is None
    world.freeze(pod)
    world.settle(seconds=90)


def test_a_refused_pod_is_reported_and_tried_again():
    world = World()
    world.refusal = "exceeded quota"
    world.run(20)
    assert world.reason("Degraded") == "CreateFailed"
    assert "exceeded quota" in world.status.condition("Degraded").message
    world.refusal = None
    world.settle()


def test_an_operator_killed_between_two_pods_of_a_worker_starts_it_afresh():
    world = World({"decode": GANG})
    world.reconcile()
    first, second = world.pods_of("decode")
    del world.pods[second.name]
    world.settle()
    assert first.incarnation not in {pod.incarnation for pod in world.pods.values()}


def test_an_incarnation_is_not_reused_though_the_clock_stands_still():
    world = World()
    for replicas in (1, 0, 0, 1):
        world.edit({"decode": {"replicas": replicas}})
        world.reconcile()
    assert len({action.incarnation for action in world.created}) == 3


def test_a_stale_list_of_pods_creates_nothing_twice():
    world = World()
    world.reconcile()
    world.tick(5)
    assert world.decide(pods=[]) == []


def test_a_stale_status_leads_to_no_action():
    world = World()
    stale = world.stored
    world.settle()
    assert world.decide(stored=stale) == []


def test_pods_are_adopted_when_the_status_has_been_lost():
    world = World({"decode": GANG}).settle()
    world.stored = dataclasses.replace(world.stored, status=PDClusterStatus())
    world.settle(seconds=2)
    assert (len(world.created), world.deleted) == (2, [])


def test_a_replacement_gets_the_commit_and_the_image_of_its_peers():
    world = World().settle()
    world.latest_commit, world.images = "commit-2", {"Cpu": "engine:2-cpu"}
    world.crash(world.pods_of("decode")[0])
    world.settle()
    blueprint = world.created[-1].blueprint
    assert (blueprint.pinned_model_revision, blueprint.image) == ("commit-1", "engine:1-cpu")
    assert len(world.created) == 3


def test_pools_that_loaded_different_weights_say_so():
    world = World()
    world.reconcile()
    world.engines[world.pods_of("decode")[0].incarnation].fingerprint = "other"
    world.run(20)
    assert world.reason("Available") == world.reason("Degraded") == "FingerprintMismatch"
    assert [event.reason for event in world.events].count("FingerprintMismatch") == 1


def test_a_fault_of_the_coordinators_is_an_event_once():
    world = World().settle()
    problem = Problem(reason="ErrImagePull", message="no such image")
    observed = world.observe()
    observed = dataclasses.replace(
        observed, coordinators=dataclasses.replace(observed.coordinators, problem=problem)
    )
    first = plan(world.stored.spec, observed, world.now)
    assert [(event.type, event.reason) for event in first.events] == [("Warning", "ErrImagePull")]
    assert (
        plan(
            world.stored.spec, dataclasses.replace(observed, status=first.status), world.now + 5
        ).events
        == []
    )
