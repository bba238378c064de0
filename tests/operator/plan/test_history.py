"""What `pdcluster rollout undo` goes back to, and what `restart` replaces."""

from pd_operator.api.manifest import parse_spec
from pd_operator.api.names import ROLES
from pd_operator.cli.rollout import _undone
from pd_operator.kube.build.coordinator import coordinator_revision
from tests.support.world import World


def undone(world):
    return parse_spec(_undone({"spec": world.raw, "status": world.status.to_json()}))


def test_undo_skips_specs_that_never_rolled_out_and_keeps_the_sizes():
    world = World({"decode": {"maxBatchTokens": 64}}).settle()
    first = world.stored.spec
    world.edit({"model": {"name": "crashes"}, "decode": {"maxBatchTokens": 32}})
    assert undone(world) == first  # The operator has not seen the edit yet.
    world.run(5)
    world.edit({"kvCache": {"blockSize": 8}, "prefill": {"replicas": 3}, "roleSwitching": True})
    world.run(5)
    back = undone(world)
    assert (back.model, back.decode, back.kv_cache) == (first.model, first.decode, first.kv_cache)
    assert (back.prefill.replicas, back.role_switching) == (3, True)


def test_scaling_is_no_rollout_and_a_second_undo_takes_back_the_first():
    world = World().settle()
    world.edit({"decode": {"replicas": 2}})
    assert world.settle().status.history.previous is None
    for size, before in (8, 16), (16, 8):
        world.edit({"kvCache": {"blockSize": size}})
        assert undone(world.settle()).kv_cache.block_size == before


def test_a_restart_replaces_every_worker_and_coordinator():
    world = World().settle()
    pods, coordinators = set(world.pods), coordinator_revision(world.stored.spec, "key")
    world.edit({"rollout": {"restartedAt": "now"}})
    assert not pods & set(world.settle().pods)
    assert coordinator_revision(world.stored.spec, "key") != coordinators


def test_an_undo_that_is_interrupted_still_leaves_the_good_spec_to_go_back_to():
    world = World().settle()
    good = world.stored.spec
    world.crash(world.pods_of("prefill")[0])
    for name in "crashes", good.model.name, "org/third":
        world.edit({"model": {"name": name}})
        world.reconcile()
    assert undone(world) == good


def test_undo_goes_back_to_the_commit_that_served_though_the_hub_has_a_newer_one():
    def commits():
        return {engine.commit for role in ROLES for engine in world.settle().serving(role)}

    world = World()
    first = commits()
    world.latest_commit = "newer"
    world.edit({"model": {"revision": "newer"}})
    assert commits() == {"newer"}
    world.edit({"model": {"revision": undone(world).model.revision}})
    assert commits() == first != {"newer"}
    world.edit({"model": {"revision": None}})
    assert commits() == {"newer"}


def test_a_change_counts_as_rolled_out_though_one_worker_finds_no_room():
    world = World({"decode": {"replicas": 2}}, slots=3).settle()
    world.edit({"decode": {"replicas": 3}})
    world.edit({"coordinator": {"apiKeySecretRef": {"name": "api", "key": "key"}}})
    world.run(60)
    assert world.reason("Ready") == "Unschedulable"
    guarded = world.stored.spec
    world.edit({"image": "missing"})
    world.run(30)
    assert undone(world) == guarded
