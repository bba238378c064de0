"""What keeps a worker from running reaches status and Events, in plain words."""

import json
from datetime import datetime
from itertools import pairwise

import pytest

from e2e.support.cluster import run, until
from e2e.support.fleet import NAME
from pd_operator.api.manifest import parse_spec
from pd_operator.api.status import PDClusterStatus
from pd_operator.kube import kinds
from pd_operator.plan import room
from pd_operator.plan.blueprint import Blueprint

GPU = "nvidia.com/gpu"
NO_PREFILL = {"prefill": {"replicas": 0}, "coordinator": {"replicas": 0}}


def engine(**fields):
    return {"spec": {"containers": [{"name": "engine", **fields}]}}


@pytest.fixture
def two_gpus_a_node(cluster):
    def patch(operation):
        path = f"/status/capacity/{GPU.replace('/', '~1')}"
        body = json.dumps([{"op": operation, "path": path, "value": "2"}])
        for node in cluster.nodes():
            run("kubectl", "patch", "node", node, "--subresource=status", "--type=json", "-p", body)

    def allocatable(node):
        return cluster.get(f"/api/v1/nodes/{node}")["status"]["allocatable"].get(GPU)

    patch("add")
    until(lambda: all(allocatable(node) == "2" for node in cluster.nodes()), "the GPUs to count")
    yield
    patch("remove")


def test_pods_ask_for_a_gpu_a_rank_and_a_worker_without_room_says_why(two_gpus_a_node, fresh):
    # The image has no CUDA, so something else stands in for the engine.
    template = engine(command=["sleep", "600"])
    shape = {"device": "Cuda", "tensorParallel": 4, "podsPerReplica": 2, "template": template}
    image = fresh.cluster.cpu_image()
    fresh.apply(image=image, decode=shape, **NO_PREFILL)

    def nodes():
        return {pod["spec"].get("nodeName") for pod in fresh.pods("decode")}

    until(lambda: len(nodes() - {None}) == 2, "both pods to be placed")
    for pod in fresh.pods("decode"):
        assert pod["spec"]["containers"][0]["resources"]["requests"][GPU] == "2"

    fresh.scale("decode", 2)
    degraded = fresh.wait_for("Degraded", reason="Unschedulable")
    assert f"Insufficient {GPU}" in degraded["message"]
    blueprint = Blueprint.of(parse_spec({"model": {"name": "any"}}), "decode", PDClusterStatus())
    assert room.could_be_made(degraded["message"], blueprint, blueprint)
    assert until(lambda: fresh.events("Unschedulable"), "an Event")


def test_a_topology_key_keeps_a_workers_pods_together(fresh):
    shape = {
        "pipelineParallel": 3,
        "podsPerReplica": 3,
        "workerTopologyKey": "kubernetes.io/hostname",
    }
    # Left alone, the scheduler would spread them, and this makes sure of it.
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": {"pdcluster.dev/role": "decode"}},
    }
    template = engine(command=["sleep", "600"])
    template["spec"]["topologySpreadConstraints"] = [
        {**spread, "whenUnsatisfiable": "ScheduleAnyway"}
    ]
    fresh.apply(decode={**shape, "template": template}, **NO_PREFILL)

    def placed():
        return [pod["spec"]["nodeName"] for pod in fresh.pods() if "nodeName" in pod["spec"]]

    until(lambda: len(placed()) == 3, "all three pods to be placed")
    assert len(set(placed())) == 1


def test_a_worker_that_fails_at_every_start_is_retried_ever_more_slowly(fresh):
    fresh.apply("no-such-model", **NO_PREFILL)
    delays = {}

    def failed_three_times():
        for worker in fresh.status().get("decode", {}).get("workers", []):
            if worker["state"] == "Failed":
                retry, since = (datetime.fromisoformat(worker[key]) for key in ("retryAt", "since"))
                delays[worker["failures"]] = retry - since
                return len(delays) >= 3 and worker
        return None

    failure = until(failed_three_times, "three failures")["lastFailure"]
    assert all(earlier < later for earlier, later in pairwise(delays.values()))
    assert (failure["reason"], failure["exitCode"]) == ("ModelLoadFailed", 1)
    assert "no-such-model" in fresh.wait_for("Degraded", reason="ModelLoadFailed")["message"]
    assert "no-such-model" in fresh.events("ModelLoadFailed")[0]


def test_a_bad_template_and_a_taken_name_are_explained(fresh):
    fresh.apply(decode={"template": {"spec": {"nodeSelectr": {"a": "b"}}}}, **NO_PREFILL)
    assert "nodeSelectr" in fresh.wait_for("Degraded", reason="CreateFailed")["message"]

    fresh.patch(decode={"replicas": 0}, coordinator={"template": {"spec": {"volumes": "none"}}})
    message = fresh.wait_for("Degraded", reason="InvalidTemplate")["message"]
    assert "spec.coordinator.template.spec.volumes" in message

    fresh.kubectl("delete", "pdc", NAME, "--cascade=foreground")
    fresh.kubectl("create", "service", "clusterip", NAME, "--tcp=80")
    theirs = fresh.get(kinds.SERVICE, NAME)
    fresh.apply(decode={"replicas": 0}, **NO_PREFILL)
    assert f"Service {NAME}" in fresh.wait_for("Degraded", reason="NameConflict")["message"]
    assert fresh.get(kinds.SERVICE, NAME) == theirs
    fresh.kubectl("delete", "service", NAME)
    fresh.wait_for("Ready")
