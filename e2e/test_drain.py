"""A namespace's admin runs a fleet under a quota, makes mistakes, and has its node drained.

The tests share the fleet, which begins on one node.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e.support.cluster import PATIENCE_SECONDS, run, until
from e2e.support.fleet import NAME, is_ready, label, name_of, namespace
from e2e.support.traffic import assert_serves, constant_load
from pd_admin.fleet import FleetView
from pd_engine.coordinator.readiness import READY_ANYWAY_SECONDS
from pd_operator.api import names
from pd_operator.kube import kinds

SIZES = {"prefill": 1, "decode": 2, "coordinator": 2}
LONG_AGO = "2020-01-01T00:00:00Z"
QUOTA = "/api/v1/namespaces/{}/resourcequotas/team"


def engine(**fields):
    return {"spec": {"containers": [{"name": "engine", **fields}]}}


@pytest.fixture(scope="module")
def fleet(cluster):
    with namespace(cluster) as fleet:
        fleet.kubectl("create", "quota", "team", "--hard=requests.cpu=100,requests.memory=100Ti")
        for role in "admin", "view":
            fleet.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
        fleet.user_flags = ["--as=admin"]
        with cluster.cordoned(cluster.nodes()[0]):
            fleet.apply(
                prefill={"template": engine(readinessProbe={"httpGet": {"port": 8005}})},
                # A request that had to wait for a worker to start would fail.
                timeouts={"queueSeconds": 5},
            )
            until(lambda: "decode" in fleet.status() and len(fleet.all(kinds.POOL)) == 2, "PDPools")
            fleet.scale("decode", SIZES["decode"])
            until(lambda: len(nodes_of(fleet)) == sum(SIZES.values()), "every pod to have a node")
        fleet.wait_for("Ready")
        fleet.wait_until_reachable()
        yield fleet


def nodes_of(fleet, role=None):
    return [pod["spec"]["nodeName"] for pod in fleet.pods(role) if "nodeName" in pod["spec"]]


def drain(node, *flags):
    usual = ["--ignore-daemonsets", "--delete-emptydir-data", f"--timeout={PATIENCE_SECONDS}s"]
    run("kubectl", "drain", node, *usual, *flags)


def test_the_quota_counts_every_pod_and_a_viewer_can_only_look(fleet, cluster):
    assert {pod["status"]["qosClass"] for pod in fleet.pods()} == {"Burstable"}
    used = cluster.get(QUOTA.format(fleet.namespace))["status"]["used"]
    assert used == {"requests.cpu": "950m", "requests.memory": "3584Mi"}
    assert f"{NAME}-decode" in fleet.kubectl("--as=view", "get", "pdclusters,pdpools").stdout
    scale = ["scale", "pdpool", f"{NAME}-decode", "--replicas=0"]
    assert "forbidden" in fleet.kubectl("--as=view", *scale, check=False).stderr


def patch_status(fleet, *operations):
    patch = json.dumps(operations)
    fleet.kubectl("patch", "pdc", NAME, "--subresource=status", "--type=json", "-p", patch)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"template": {"spec": {"nodeSelector": {"pool": "h100s"}}}}, "affinity/selector"),
        ({"resources": {"requests": {"memory": "64Ti"}}}, "Insufficient memory"),
    ],
    ids=["selector", "memory"],
)
def test_a_mistyped_field_costs_no_worker(fleet, mistake, cause):
    lives = fleet.lives()
    fleet.patch(decode=mistake)
    assert cause in fleet.wait_for("Degraded", reason="Unschedulable")["message"]
    # The patch stands in for the minute's wait, and an edit then shows that the operator has seen it.
    since = f"/status/decode/workers/{SIZES['decode']}/since"
    patch_status(fleet, {"op": "replace", "path": since, "value": LONG_AGO})
    fleet.patch(rollout={"progressDeadlineSeconds": 1000 + len(cause)})
    fleet.wait_for("Degraded", reason="Unschedulable")
    decode = fleet.status()["decode"]
    assert decode["workers"][-1]["since"].startswith("2020")
    assert (decode["inPlace"], decode["readyReplicas"]) == (False, SIZES["decode"])
    fleet.patch(decode=dict.fromkeys(mistake))
    fleet.wait_for("Ready")
    assert fleet.lives() == lives


def test_old_coordinators_stay_while_no_worker_can_reach_the_new_one(fleet):
    lives, old = fleet.lives(), set(map(name_of, fleet.pods("coordinator")))
    elsewhere = engine(env=[{"name": "PDCLUSTER_LINK_PORT", "value": "8013"}])
    fleet.patch(coordinator={"template": elsewhere})

    def new_one():
        return next((pod for pod in fleet.pods("coordinator") if name_of(pod) not in old), None)

    def uptime():
        path = kinds.POD.path(fleet.namespace, f"{name}:8001/proxy/admin/fleet")
        answer = fleet.cluster.api.get(path)
        return FleetView.model_validate(answer.json()).uptime_seconds if answer.is_success else 0

    name = name_of(until(new_one, "a new coordinator"))
    until(lambda: uptime() > READY_ANYWAY_SECONDS + 4, "two probes after it would have joined")
    assert not is_ready(new_one()) and lives < fleet.lives()
    assert_serves(fleet)
    fleet.patch(coordinator={"template": None})
    until(
        lambda: not (pod := new_one()) or "deletionTimestamp" in pod["metadata"],
        "it to be given up",
    )
    fleet.kubectl("delete", "pod", name, "--force", "--grace-period=0", "--ignore-not-found")
    fleet.wait_for("Ready")
    assert fleet.lives() == lives


def test_a_drain_takes_one_worker_of_a_pool_at_a_time_and_stalls_no_request(fleet, cluster):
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
    assert fewest == dict.fromkeys(SIZES, 1)
    assert node not in nodes_of(fleet)


def evict(pod):
    name = pod["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{name}/eviction"
    return run(
        "kubectl", "create", "--raw", path, "-f", "-", stdin=json.dumps(eviction), check=False
    )


def test_a_lack_of_room_holds_a_drain_up_but_not_for_good(fleet, cluster):
    """It comes last, since it leaves the fleet with no worker and no coordinator."""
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
        (prefill,) = (pod for pod in fleet.pods("prefill") if is_ready(pod))
        assert "disruption budget" in evict(prefill).stderr
        patch_status(fleet, {"op": "replace", "path": path, "value": LONG_AGO})
        drained("decode")
        until(lambda: evict(prefill).returncode == 0, "the only prefill worker to be let go")

        held_up("coordinator")
        name = until(waiting, "a coordinator that has no node")[0]["metadata"]["name"]
        unready = {"type": "Ready", "status": "False", "lastTransitionTime": LONG_AGO}
        patch = json.dumps({"status": {"conditions": [unready]}})
        fleet.kubectl("patch", "pod", name, "--subresource=status", "-p", patch)
        drained("coordinator")
