"""A healthy worker is given up only when that can help, and a drained node stalls no request."""

from dataclasses import replace

import pytest

from tests.support.world import World

SELECTOR = {"nodeSelector": {"pool": "h100s"}}
UNMATCHED = "2 node(s) didn't match Pod's node affinity/selector"
TAINTED = "2 node(s) had untolerated taint {dedicated: gpu}"
FULL = "1 Insufficient nvidia.com/gpu"
HOPELESS = "preemption: 0/3 nodes are available: 3 Preemption is not helpful for scheduling."
HOPEFUL = (
    "preemption: 0/3 nodes are available: 1 No preemption victims found for incoming pod, "
    "2 Preemption is not helpful for scheduling."
)


def rejected_rollout(pod_spec, message):
    world = World({"decode": {"replicas": 3}}).settle()
    world.rejection = f"0/3 nodes are available: {message}"
    world.edit({"decode": {"maxBatchTokens": 64, "template": {"spec": pod_spec}}})
    world.run(600, step=10)
    assert message in world.status.condition("Degraded").message
    return world


@pytest.mark.parametrize(
    ("pod_spec", "message"),
    [
        (SELECTOR, f"{UNMATCHED}."),
        (SELECTOR, f"{FULL}, {UNMATCHED}. {HOPEFUL}"),
        ({}, f"{TAINTED}."),
        ({"tolerations": [{"key": "dedicted"}]}, f"{FULL}, {TAINTED}. {HOPEFUL}"),
        ({}, f"3 Insufficient memory. {HOPELESS}"),
        ({}, 'persistentvolumeclaim "modles" not found.'),
        ({}, "3 node(s) didn't match pod topology spread constraints (missing required label)."),
    ],
)
def test_no_worker_is_drained_for_a_pod_that_would_not_fit_in_its_place(pod_spec, message):
    world = rejected_rollout(pod_spec, message)
    assert world.deleted == [] and len(world.serving("decode")) == 3


@pytest.mark.parametrize(
    "message",
    [
        f"{FULL}, {UNMATCHED}. {HOPEFUL}",
        f"{FULL}, {TAINTED}. {HOPEFUL}",
        "3 node(s) didn't have free ports for the requested pod ports.",
        "3 node(s) didn't match pod anti-affinity rules.",
        f"3 cannot allocate all claims. {HOPELESS}",
    ],
)
def test_one_worker_is_drained_when_other_pods_are_what_is_in_the_way(message):
    assert len(rejected_rollout({}, message).serving("decode")) == 2


def cordon_decode(world):
    pods = world.pods_of("decode")
    world.cordon(pods[-1])
    return {pod.name for pod in pods}


@pytest.mark.parametrize("pods", [1, 2])
@pytest.mark.parametrize("paused", [False, True])
def test_the_only_worker_leaves_a_cordoned_node_once_its_replacement_serves(pods, paused):
    world = World({"decode": {"tensorParallel": pods, "podsPerReplica": pods}}).settle()
    revision = world.status.decode.revision
    if paused:
        world.edit({"rollout": {"paused": True}, "decode": {"maxBatchTokens": 64}})
    old, serving = cordon_decode(world), []
    world.run(30, check=lambda: serving.append(world.pairs()))
    assert all(serving) and not old & set(world.pods)
    assert [pod.revision for pod in world.pods_of("decode")] == [revision] * pods
    assert len(world.created) == 3


def test_the_only_worker_stays_until_its_replacement_has_passed_its_probe():
    world = World().settle()
    world.probes_pass = False
    (old,) = cordon_decode(world)
    world.run(30)
    assert len(world.serving("decode")) == 2
    world.pods = {name: replace(pod, ready=True) for name, pod in world.pods.items()}
    world.run(30)
    assert old not in world.pods


@pytest.mark.parametrize("outcome", ["uncordoned", "evicted"])
def test_with_no_room_the_worker_stays_until_it_is_evicted(outcome):
    world = World(slots=2).settle()
    (name,) = cordon_decode(world)
    world.run(600, step=10)
    assert world.deleted == [] and world.reason("Degraded") == "Unschedulable"
    if outcome == "evicted":
        world.evict(world.pods[name])
    else:
        world.cordon(world.pods[name], False)
    world.run(30)
    assert world.status.holds("Ready") and len(world.created) == 3
    assert (name in world.pods) == (outcome == "uncordoned")


def test_a_replacement_that_loaded_other_weights_does_not_cost_the_last_pair():
    world = World().settle()
    (name,) = cordon_decode(world)
    world.run(1)
    world.engines[world.created[-1].incarnation].fingerprint = "other"
    pairs = []
    world.run(600, step=2, check=lambda: pairs.append(world.pairs()))
    assert all(pairs) and name in world.pods and len(world.created) == 3
    assert world.reason("Degraded") == "FingerprintMismatch"


def tolerating(**toleration):
    return {"template": {"spec": {"tolerations": [{"operator": "Exists", **toleration}]}}}


@pytest.mark.parametrize("pool", [tolerating(key="dedicated"), tolerating(effect="NoExecute")])
def test_other_tolerations_do_not_keep_a_worker_on_a_cordoned_node(pool):
    world = World({"decode": pool}).settle()
    (name,) = cordon_decode(world)
    world.run(30)
    assert name not in world.pods and world.status.holds("Ready")


@pytest.mark.parametrize(
    "pool",
    [
        {"replicas": 2},
        {"rollout": {"maxSurge": 0}},
        {"template": {"spec": {"nodeName": "a"}}},
        tolerating(),
        tolerating(key="node.kubernetes.io/unschedulable", effect="NoSchedule"),
    ],
)
def test_a_cordon_alone_moves_no_other_worker(pool):
    world = World({"decode": pool}).settle()
    cordon_decode(world)
    writes = world.writes
    world.run(30)
    assert world.writes == writes
