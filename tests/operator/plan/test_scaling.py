from tests.support.world import World


def test_scaling_up_restarts_nothing():
    world = World().settle()
    world.edit({"decode": {"replicas": 3}})
    world.run(1)
    assert world.reason("Progressing") == "Scaling"
    world.settle()
    assert [pod.worker for pod in world.pods_of("decode")] == [f"chat-decode-{n}" for n in range(3)]
    assert world.deleted == []


def test_scaling_down_drains_the_least_busy_worker_and_only_that_one():
    world = World({"decode": {"replicas": 3}}).settle()
    stale = list(world.pods.values())
    for engine, routes in zip(world.serving("decode"), (4, 1, 9), strict=True):
        engine.routes = routes
    world.edit({"decode": {"replicas": 2}})
    world.reconcile()
    world.serving("decode")[0].routes = 0
    names = {action.name for action in world.deleted + world.decide(pods=stale)}
    assert names == {pod.name for pod in stale if pod.worker == "chat-decode-1"}
    assert not world.deleted[0].force
    assert (world.status.decode.draining_replicas, world.status.holds("Ready")) == (1, False)


def test_scaling_down_takes_a_worker_that_is_still_loading_first():
    world = World().settle()
    serving = set(world.pods)
    world.edit({"decode": {"replicas": 2}})
    world.run(2)
    world.edit({"decode": {"replicas": 1}})
    assert set(world.settle().pods) == serving


def test_zero_replicas_is_as_specified_but_not_available():
    world = World().settle()
    world.edit({"prefill": {"replicas": 0}, "decode": {"replicas": 0}})
    assert world.settle().pods == {}
    assert world.reason("Available") == "ScaledToZero"
    assert not world.status.holds("Degraded")


def test_an_unpinned_pool_follows_its_scale_and_is_never_written_to():
    world = World().settle()
    world.pool_replicas["decode"] = 4
    world.settle()
    assert (len(world.serving("decode")), world.pool_replicas) == (4, {"decode": 4})


def test_scaling_a_pinned_pool_has_no_lasting_effect_and_says_why():
    world = World({"decode": {"replicas": 2}}).settle()
    world.pool_replicas["decode"] = 5
    world.run(10)
    assert (len(world.created), world.pool_replicas) == (3, {"decode": 2})
    (warning,) = (event for event in world.events if event.type == "Warning")
    assert "spec.decode.replicas pins it" in warning.message


def test_unpinning_keeps_the_count_even_if_the_pool_object_is_deleted():
    world = World()
    world.pool_replicas["decode"] = 1
    world.edit({"decode": {"replicas": 3}})
    world.settle()
    world.edit({"decode": {"replicas": None}})
    assert len(world.settle().serving("decode")) == 3
    world.pool_replicas.clear()
    assert len(world.settle().serving("decode")) == 3
    assert not any(event.type == "Warning" for event in world.events)
