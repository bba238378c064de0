"""`kubectl drain` on the node that holds a whole fleet."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e.support.cluster import PATIENCE_SECONDS, run, until
from e2e.support.fleet import NAME, is_ready, label, namespace
from e2e.support.traffic import constant_load
from pd_operator.api import names

SIZES = {"prefill": 1, "decode": 2, "coordinator": 2}
LONG_AGO = "2020-01-01T00:00:00Z"


@pytest.fixture(scope="module")
def fleet(cluster):
    with namespace(cluster) as fleet:
        with cluster.cordoned(cluster.nodes()[0]):
            fleet.apply(**{role: {"replicas": size} for role, size in SIZES.items()})
            until(lambda: len(nodes_of(fleet)) == sum(SIZES.values()), "every pod to have a node")
        fleet.wait_for("Ready")
        fleet.wait_until_reachable()
        yield fleet


def nodes_of(fleet, role=None):
    return [pod["spec"]["nodeName"] for pod in fleet.pods(role) if "nodeName" in pod["spec"]]


def drain(node, *flags):
    usual = ["--ignore-daemonsets", "--delete-emptydir-data", f"--timeout={PATIENCE_SECONDS}s"]
    run("kubectl", "drain", node, *usual, *flags)


def test_a_drain_takes_one_worker_of_a_pool_at_a_time_and_fails_no_request(fleet, cluster):
    (node,), fewest = set(nodes_of(fleet)), dict(SIZES)

    def count_until_drained():
        staying = [pod for pod in fleet.pods() if "deletionTimestamp" not in pod["metadata"]]
        serving = [label(pod, "role") for pod in staying if is_ready(pod)]
        for role in fewest:
            fewest[role] = min(fewest[role], serving.count(role))
        return draining.done()

    with cluster.cordoned(node), constant_load(fleet), ThreadPoolExecutor() as threads:
        draining = threads.submit(drain, node)
        until(count_until_drained, "the drain to end")
        draining.result()
        fleet.wait_for("Ready")
    assert fewest == {role: size - 1 for role, size in SIZES.items()}
    assert node not in nodes_of(fleet)


def evict(pod):
    name = pod["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{name}/eviction"
    return run(
        "kubectl", "create", "--raw", path, "-f", "-", stdin=json.dumps(eviction), check=False
    )


def test_a_lack_of_room_holds_a_drain_up_but_not_for_good(fleet, cluster):
    """It comes last, since it leaves the fleet with no decode worker and no coordinator."""
    (node,) = set(nodes_of(fleet))
    (other,) = set(cluster.nodes()) - {node}

    def held_up(role):
        first, second = fleet.pods(role)
        until(lambda: evict(first).returncode == 0, f"one {role} pod to be evicted")
        until(lambda: nodes_of(fleet, role) == [node], f"one {role} pod to be left")
        assert "disruption budget" in evict(second).stderr

    def drained(role):
        drain(node, f"--pod-selector={names.CLUSTER_LABEL}={NAME},{names.ROLE_LABEL}={role}")
        assert nodes_of(fleet, role) == []

    def waiting():
        return [pod for pod in fleet.pods("coordinator") if "nodeName" not in pod["spec"]]

    # Each patch stands in for a wait of five minutes.
    with cluster.cordoned(node), cluster.cordoned(other):
        held_up("decode")
        fleet.wait_for("Ready", "False", reason="Unschedulable")
        ready = [condition["type"] for condition in fleet.status()["conditions"]].index("Ready")
        path = f"/status/conditions/{ready}/lastTransitionTime"
        patch = json.dumps([{"op": "replace", "path": path, "value": LONG_AGO}])
        fleet.kubectl("patch", "pdc", NAME, "--subresource=status", "--type=json", "-p", patch)
        drained("decode")

        held_up("coordinator")
        name = until(waiting, "a coordinator that has no node")[0]["metadata"]["name"]
        unready = {"type": "Ready", "status": "False", "lastTransitionTime": LONG_AGO}
        patch = json.dumps({"status": {"conditions": [unready]}})
        fleet.kubectl("patch", "pod", name, "--subresource=status", "-p", patch)
        drained("coordinator")
