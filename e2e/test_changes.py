"""Every change that a platform team makes, under load, with no failed request.

The tests share one fleet, and each leaves it Ready with one worker a pool.
"""

import json
import time
from contextlib import contextmanager
from http import HTTPStatus
from itertools import groupby

import pytest

from e2e.support import models
from e2e.support.cluster import CHART, until
from e2e.support.fleet import NAME, label, name_of, namespace
from e2e.support.successor import next_release
from e2e.support.traffic import Stream, constant_load, new_prompt
from pd_operator.kube import kinds


@pytest.fixture(scope="module")
def shared(cluster):
    with namespace(cluster) as fleet:
        fleet.apply()
        yield fleet


@pytest.fixture
def fleet(shared):
    shared.wait_for("Ready")
    shared.wait_until_reachable()
    return shared


@contextmanager
def status_history(fleet):
    """Every status that describes the block's edit, by a watch from before it."""
    history, before = [], fleet.get(kinds.CLUSTER, NAME)["metadata"]
    query = {"watch": "true", "resourceVersion": before["resourceVersion"]}
    with fleet.cluster.api.stream(
        "GET", kinds.CLUSTER.path(fleet.namespace), params=query
    ) as watch:
        yield history
        last = int(fleet.get(kinds.CLUSTER, NAME)["metadata"]["resourceVersion"])
        for line in watch.iter_lines():
            body = json.loads(line)["object"]
            if (
                body["status"]["observedGeneration"]
                == body["metadata"]["generation"]
                > before["generation"]
            ):
                history.append(body["status"])
            if int(body["metadata"]["resourceVersion"]) >= last:
                break


def is_ready(status):
    return any(c["type"] == "Ready" and c["status"] == "True" for c in status["conditions"])


def evict(fleet, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name_of(pod)}}
    path = kinds.POD.path(fleet.namespace, f"{name_of(pod)}/eviction")
    return fleet.cluster.api.post(path, json=eviction).status_code


def test_scaling_restarts_nothing_and_evictions_take_one_worker_at_a_time(fleet):
    lives = fleet.lives()
    with constant_load(fleet):
        fleet.scale("decode", 2)
        fleet.wait_for("Ready")
        assert lives < fleet.lives()
        scale = fleet.get(kinds.POOL, f"{NAME}-decode/scale")
        assert len(fleet.all(kinds.POD, scale["status"]["selector"])) == 2

        first, second = fleet.pods("decode")
        until(lambda: evict(fleet, first) == HTTPStatus.CREATED, "the budget to allow an eviction")
        assert evict(fleet, second) == HTTPStatus.TOO_MANY_REQUESTS
        fleet.wait_until_replaced({(name_of(first), 0)}, "decode")

        fleet.scale("decode", 1)
        fleet.wait_for("Ready")
        assert len(fleet.pods("decode")) == 1


def test_scaling_down_lets_a_stream_run_for_over_30_seconds(fleet):
    fleet.scale("decode", 2)
    fleet.wait_for("Ready")
    with fleet.frozen(fleet.workers("decode")):
        streams = [Stream(fleet.url, new_prompt(), 24).wait_for_tokens(1)]
        # Coordinators share nothing, so it may take a few to reach the other worker.
        while not all(worker.routes for worker in fleet.workers("decode")):
            assert len(streams) < 20
            streams.append(Stream(fleet.url, new_prompt(), 24).wait_for_tokens(1))
        fleet.scale("decode", 1)
        until(lambda: "Draining" in {w.state for w in fleet.workers("decode")}, "a drain")
        time.sleep(32)  # the scenario: longer than a pod's default grace period
        assert not any(stream.ended_at for stream in streams)
    for stream in streams:
        stream.assert_right()
    fleet.wait_for("Ready")
    assert len(fleet.pods("decode")) == 1


def test_a_prefill_pod_that_is_deleted_during_a_transfer_exits_only_after_it(fleet):
    (pod,), lives = fleet.pods("prefill"), fleet.lives("prefill")
    with fleet.frozen(fleet.workers("decode")):
        stream = Stream(fleet.url, new_prompt(200), 24).wait_for_tokens(1)
        fleet.kubectl("delete", "pod", name_of(pod), "--wait=false")

        def draining():
            return [worker for worker in fleet.workers("prefill") if worker.state == "Draining"]

        (worker,) = until(draining, "the drain to begin")
        assert worker.blocks.held and len(stream.tokens) == 1
    stream.assert_right()
    until(lambda: fleet.get(kinds.POD, name_of(pod)) is None, "its exit", seconds=60)
    fleet.wait_until_replaced(lives, "prefill")


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_pool_rolls_alone_and_ready_comes_once_at_the_end(fleet, role):
    old = fleet.lives(role)
    others = fleet.lives() - old
    with constant_load(fleet), status_history(fleet) as history:
        fleet.patch(**{role: {"maxBatchRequests": 32}})
        fleet.wait_for("Ready")
        assert not old & fleet.lives(role)
    assert others < fleet.lives()
    assert [ready for ready, _ in groupby(map(is_ready, history))] == [False, True]
    for status in filter(is_ready, history):
        assert [worker["revision"] for worker in status[role]["workers"]] == [
            status[role]["revision"]
        ]


def test_a_bad_image_leaves_the_old_workers_serving_until_it_is_corrected(fleet):
    def container(**fields):
        return {"template": {"spec": {"containers": [{"name": "engine", **fields}]}}}

    old = fleet.lives("decode")
    with constant_load(fleet):
        fleet.patch(decode=container(image="localhost/no-such-image:1", imagePullPolicy="Never"))
        degraded = fleet.wait_for("Degraded", reason="ErrImageNeverPull")
        assert "localhost/no-such-image:1" in degraded["message"]
        assert fleet.condition("Available")["status"] == "True" and old < fleet.lives("decode")

        fleet.patch(decode=container(env=[{"name": "CORRECTED", "value": "yes"}]))
        fleet.wait_for("Ready")
    assert len(fleet.pods("decode")) == 1 and not old & fleet.lives("decode")


def test_coordinators_roll_once_a_pause_ends_and_workers_stay(fleet):
    def revisions():
        return [label(pod, "revision") for pod in fleet.pods("coordinator")]

    lives, (revision, _) = fleet.lives(), revisions()
    workers = lives - fleet.lives("coordinator")
    with constant_load(fleet):
        fleet.patch(rollout={"paused": True}, coordinator={"maxQueuedRequests": 512, "replicas": 3})
        fleet.wait_for("Progressing", "False", "Paused")
        until(lambda: len(revisions()) == 3, "a third coordinator")
        assert set(revisions()) == {revision} and lives < fleet.lives()

        fleet.patch(rollout={"paused": False}, coordinator={"replicas": 2})
        fleet.wait_for("Ready")
    assert revision not in revisions() and workers < fleet.lives()


@pytest.mark.node_access
def test_the_standby_takes_over_from_a_killed_operator(fleet, cluster):
    lives, active, holder = fleet.lives(), cluster.active_operator(), cluster.lease_holder()
    container = active["status"]["containerStatuses"][0]["containerID"].partition("://")[2]
    service = fleet.get(kinds.SERVICE, f"{NAME}-workers")
    with constant_load(fleet):
        kill = ["ctr", "--namespace=k8s.io", "task", "kill", "--signal=SIGKILL", container]
        cluster.on_node(active["spec"]["nodeName"], *kill)
        fleet.kubectl("delete", "service", name_of(service))
        until(lambda: fleet.get(kinds.SERVICE, name_of(service)), "the Service to come back")
    assert cluster.lease_holder() != holder and fleet.lives() == lives


def test_an_upgrade_that_adds_a_field_with_a_default_restarts_no_pod(fleet, cluster, tmp_path):
    lives, revision = fleet.lives(), label(fleet.pods("decode")[0], "revision")
    chart = next_release(cluster, tmp_path)
    try:
        with constant_load(fleet):
            cluster.upgrade(chart)
            assert fleet.get(kinds.CLUSTER, NAME)["spec"]["decode"]["futureField"] == 7
            # An edit that rolls nothing, to show that the new operator has planned this fleet.
            fleet.patch(rollout={"progressDeadlineSeconds": 1800})
            fleet.wait_for("Ready")
        assert fleet.lives() == lives and fleet.status()["decode"]["revision"] == revision
    finally:
        cluster.upgrade(CHART)
    fleet.patch(rollout={"progressDeadlineSeconds": 3600})
    fleet.wait_for("Ready")
    assert fleet.lives() == lives


def test_no_request_crosses_revisions_when_the_weights_change(fleet):
    """It comes last, since it leaves the fleet with another model."""
    with constant_load(fleet, answered_by=(models.TINY, models.OTHER_TINY)) as streams:
        fleet.patch(model={"name": models.OTHER_TINY})
        fleet.wait_for("Ready")
    assert not streams[0].is_answer_of(models.OTHER_TINY)
    assert not streams[-1].is_answer_of(models.TINY)
