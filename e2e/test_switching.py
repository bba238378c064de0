"""Workers that switch roles in their pods, and a fleet that sleeps and wakes."""

import httpx
import pytest

from e2e.support.cluster import until
from e2e.support.fleet import NAME, is_ready, label, name_of, namespace
from e2e.support.traffic import assert_serves, constant_load


@pytest.fixture(scope="module")
def fleet(cluster):
    with namespace(cluster) as fleet:
        fleet.apply(roleSwitching=True, **sizes(1, 2))
        fleet.wait_for("Ready")
        fleet.wait_until_reachable()
        yield fleet


def sizes(prefill, decode):
    return {"prefill": {"replicas": prefill}, "decode": {"replicas": decode}}


def identities(fleet):
    return {pod["metadata"]["uid"] for pod in fleet.pods()}, fleet.lives()


def assert_roles_agree(fleet, prefill, decode):
    status = fleet.status()
    for role, size in (("prefill", prefill), ("decode", decode)):
        recorded = {worker["name"] for worker in status[role]["workers"]}
        pods = fleet.pods(role)
        assert len(recorded) == size
        assert {worker.name for worker in fleet.workers(role)} == recorded
        assert {label(pod, "worker") for pod in pods} == recorded
        assert {label(pod, "revision") for pod in pods} == {status[role]["revision"]}


def test_a_worker_switches_roles_in_its_pod_under_load(fleet):
    before = identities(fleet)
    assert fleet.status()["roleSwitching"]["possible"]
    with constant_load(fleet):
        fleet.patch(**sizes(2, 1))
        fleet.wait_for("Ready")
    assert_roles_agree(fleet, 2, 1)
    assert identities(fleet) == before
    assert len(fleet.events("SwitchingRole")) == 1


@pytest.mark.node_access
def test_a_switch_is_finished_when_the_operator_is_killed_in_the_middle(fleet, cluster):
    def send(pod, signal):
        container = pod["status"]["containerStatuses"][0]["containerID"].partition("://")[2]
        command = ["ctr", "--namespace=k8s.io", "task", "kill", f"--signal={signal}", container]
        cluster.on_node(pod["spec"]["nodeName"], *command)

    before, active, holder = identities(fleet), cluster.active_operator(), cluster.lease_holder()
    prefill_pods = fleet.pods("prefill")
    with constant_load(fleet):
        # Stopped leaders cannot follow an assignment, which holds the switch in its middle.
        for pod in prefill_pods:
            send(pod, "SIGSTOP")
        try:
            fleet.patch(**sizes(1, 2))
            until(lambda: len(fleet.status()["decode"]["workers"]) == 2, "the move's record")
            send(active, "SIGKILL")
            assert fleet.status()["decode"]["readyReplicas"] == 1
        finally:
            for pod in prefill_pods:
                send(pod, "SIGCONT")
        fleet.wait_for("Ready")
    assert cluster.lease_holder() != holder
    assert_roles_agree(fleet, 1, 2)
    assert identities(fleet) == before


def test_a_fleet_goes_to_zero_and_answers_the_next_request(fleet):
    def get(path):
        return httpx.get(fleet.url + path, trust_env=False).raise_for_status().json()

    at_zero = {"minReplicas": 0}
    autoscaling = {"prefill": at_zero, "decode": at_zero, "idleSeconds": 5}
    before = fleet.lives("coordinator")
    fleet.patch(autoscaling=autoscaling, **sizes(None, None))
    fleet.wait_until_replaced(before, "coordinator")  # Allowing a fleet to sleep rolls them.
    fleet.wait_for("Available", reason="Asleep")
    fleet.wait_for("Ready")
    assert fleet.pods("prefill") + fleet.pods("decode") == []
    coordinators = fleet.pods("coordinator")
    assert all(map(is_ready, coordinators))
    assert get("/health") and [model["id"] for model in get("/v1/models")["data"]] == [NAME]
    assert fleet.condition("Degraded")["status"] == "False"

    assert_serves(fleet)
    assert list(map(name_of, fleet.pods("coordinator"))) == list(map(name_of, coordinators))
