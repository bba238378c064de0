"""A node's drain takes one worker of a pool at a time, and is never held up for good."""

import pytest

from pd_operator.api.manifest import parse_spec
from pd_operator.api.status import Condition, PDClusterStatus, PoolStatus, Problem, Worker
from pd_operator.kube.build.owner import Owner
from pd_operator.kube.build.pools import BLOCK_DRAIN_SECONDS, coordinator_budget, pool_budget

NO_ROOM = Problem(reason="Unschedulable", message="no GPU")


def min_available(ready, stuck=0, pods=1, seconds=0):
    common = {"name": "w", "incarnation": "i", "revision": "r", "pods": pods, "since": 0}
    workers = [Worker(state="Ready", **common)] * ready
    workers += [Worker(state="Starting", problem=NO_ROOM, **common)] * stuck
    verdict = "False" if stuck else "True"
    status = PDClusterStatus(
        decode=PoolStatus(desired_replicas=ready + stuck, workers=workers),
        conditions=[Condition(type="Ready", status=verdict, reason="", last_transition_time=0)],
    )
    pool = {"tensorParallel": pods, "podsPerReplica": pods}
    spec = parse_spec({"model": {"name": "m"}, "decode": pool})
    budget = pool_budget(Owner("team", "chat", "1"), "decode", spec, status, seconds)
    return budget["spec"]["minAvailable"]


@pytest.mark.parametrize(
    ("ready", "pods", "expected"), [(0, 1, 0), (1, 1, 0), (3, 1, 2), (3, 4, 11)]
)
def test_exactly_one_pod_may_go(ready, pods, expected):
    assert min_available(ready, pods=pods) == expected


def test_a_replacement_that_finds_no_room_holds_the_drain_up_only_for_a_while():
    assert min_available(ready=2, stuck=1, seconds=BLOCK_DRAIN_SECONDS) == 2
    assert min_available(ready=2, stuck=1, seconds=BLOCK_DRAIN_SECONDS + 1) == 1


def test_a_coordinator_that_cannot_run_holds_the_drain_up_only_for_a_while():
    epoch, later = "1970-01-01T00:00:00Z", "1970-01-01T00:01:00Z"

    def pod(ready=None, since=None, **metadata):
        conditions = [{"type": "Ready", "status": ready, "lastTransitionTime": since}]
        status = {"conditions": conditions} if ready else {}
        return {"metadata": {"creationTimestamp": epoch, **metadata}, "status": status}

    def may_go(seconds):
        pods = [pod("True", epoch), pod(), pod("False", later), pod(deletionTimestamp=epoch)]
        budget = coordinator_budget(Owner("team", "chat", "1"), pods, seconds)
        return budget["spec"]["maxUnavailable"]

    assert [may_go(BLOCK_DRAIN_SECONDS + more) for more in (0, 1, 61)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("replacement", "seconds", "pool", "expected"),
    [
        (None, 0, {}, 1),
        ({"scheduled_pods": 1}, 3600, {}, 2),
        ({}, BLOCK_DRAIN_SECONDS + 1, {}, 0),
        ({"problem": NO_ROOM}, BLOCK_DRAIN_SECONDS, {}, 2),
        ({"problem": NO_ROOM}, BLOCK_DRAIN_SECONDS + 1, {}, 0),
        ({"failures": 1}, BLOCK_DRAIN_SECONDS + 1, {}, 0),
        (None, 0, {"rollout": {"maxSurge": 0}}, 0),
        (None, 0, {"template": {"spec": {"nodeName": "a"}}}, 0),
    ],
)
def test_the_only_worker_is_held_while_a_replacement_may_come(replacement, seconds, pool, expected):
    common = {"name": "w", "incarnation": "i", "revision": "r", "since": 0}
    workers = [Worker(state="Ready", **common)]
    workers += [] if replacement is None else [Worker(state="Starting", **common, **replacement)]
    status = PDClusterStatus(
        decode=PoolStatus(workers=workers),
        conditions=[Condition(type="Ready", status="False", reason="", last_transition_time=0)],
    )
    spec = parse_spec({"model": {"name": "m"}, "decode": pool})
    owner = Owner("team", "chat", "1")
    budget = pool_budget(owner, "decode", spec, status, seconds, sees_cordons=True)
    assert budget["spec"]["minAvailable"] == expected
