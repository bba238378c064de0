"""What the operator says to the API server, seen from between the two."""

import json
import time

import pytest

from e2e.support.cluster import CHART, OPERATOR, SYSTEM, run, until
from e2e.support.fleet import NAME, Fleet, lives_of, name_of, namespace
from e2e.support.tap import tapped_operator
from pd_operator.kube import kinds
from pd_operator.kube.watch import RELIST_SECONDS

ADMIT_ALL = {"podSelector": {}, "ingress": [{}]}
EMPTY = {role: {"replicas": 0} for role in ("prefill", "decode", "coordinator")}


@pytest.fixture(scope="module")
def doomed(cluster):
    fleet = Fleet(cluster)
    run("kubectl", "create", "namespace", fleet.namespace)
    yield fleet
    run("kubectl", "delete", "namespace", fleet.namespace, "--wait=false", "--ignore-not-found")


@pytest.fixture(scope="module")
def served(cluster, doomed):
    """One of the two namespaces to which the chart's operator is confined meanwhile."""
    with namespace(cluster) as fleet:
        listed = json.dumps([doomed.namespace, fleet.namespace])
        cluster.upgrade(CHART, f"--set-json=watchNamespaces={listed}")
        try:
            yield fleet
        finally:
            cluster.upgrade(CHART, "--set-json=watchNamespaces=[]")


@pytest.fixture(scope="module")
def tapped(cluster, served, tmp_path_factory):
    with (
        namespace(cluster) as fleet,
        tapped_operator(cluster, fleet.namespace, tmp_path_factory.mktemp("tap")) as tap,
    ):
        # From outside, the operator reaches coordinators through the API server.
        policy = {
            "apiVersion": kinds.POLICY.api_version,
            "kind": "NetworkPolicy",
            "spec": ADMIT_ALL,
        }
        fleet.kubectl("create", "-f-", stdin=json.dumps({**policy, "metadata": {"name": "all"}}))
        fleet.apply(coordinator={"replicas": 1})
        fleet.wait_for("Ready")
        yield fleet, tap


def test_an_operator_for_listed_namespaces_works_there_and_has_no_rights_elsewhere(served):
    def may(verb, resource, where):
        account = f"--as=system:serviceaccount:{SYSTEM}:{OPERATOR}"
        answer = run("kubectl", "auth", "can-i", verb, resource, account, "-n", where, check=False)
        return {"yes": True, "no": False}[answer.stdout.strip()]

    served.apply(**EMPTY)
    served.wait_for("Ready")
    assert may("create", "pods", served.namespace)
    assert not may("list", "secrets", served.namespace)
    assert not may("create", "pods", "default") and not may("list", "pdclusters", "default")


def test_a_deleted_namespace_stops_no_other_and_is_served_again(served, doomed, cluster):
    run("kubectl", "delete", "namespace", doomed.namespace)
    old = set(map(name_of, cluster.operators()))
    run("kubectl", "delete", "pod", "--namespace", SYSTEM, *old)
    served.apply(**EMPTY, routing={"maxRetries": 1})
    served.wait_for("Ready")

    run("kubectl", "create", "namespace", doomed.namespace)
    cluster.upgrade(CHART)  # It puts the operator's Role back.
    doomed.apply(**EMPTY)
    doomed.wait_for("Ready")
    assert {restarts for _, restarts in lives_of(cluster.operators())} == {0}


def test_a_settled_fleet_causes_no_writes(tapped):
    fleet, tap = tapped

    def let_pass(rounds, listings):
        goal = tap.count("/admin/fleet") + rounds, tap.count("/pods") + listings
        until(
            lambda: tap.count("/admin/fleet") >= goal[0] and tap.count("/pods") >= goal[1],
            "resyncs",
        )

    let_pass(rounds=2, listings=0)  # for the Events and PDPools that follow the last status
    writes = tap.writes()
    assert ("POST", kinds.POD.path(fleet.namespace)) in writes
    let_pass(rounds=4, listings=1)
    assert tap.writes() == writes


def test_watches_outlive_an_expired_version_and_what_was_deleted_meanwhile_is_noticed(tapped):
    fleet, tap = tapped
    pools = {"event": f"{NAME}-prefill", "status": f"{NAME}-decode"}

    def expire(form):
        watches, tap.expiry = tap.count("/pdpools", watches=True), form
        fleet.kubectl("delete", "pdpool", pools[form])
        until(lambda: tap.expiry is None, "the watch to be refused")
        until(lambda: tap.count("/pdpools", watches=True) > watches + 1, "another watch", 60)

    def wait_for_the_pools():
        """The operator makes one again only once it has left the store."""
        until(lambda: len(fleet.all(kinds.POOL)) == 2, "the PDPools to come back")

    expire("event")
    expire("status")
    assert [(r["code"], r["reason"]) for r in tap.refusals] == [(410, "Expired")] * 2
    wait_for_the_pools()

    until(lambda: all("status" in pool for pool in fleet.all(kinds.POOL)), "their status")
    tap.refusing_listings = True  # so that only a watch can tell
    try:
        fleet.kubectl("delete", "pdpool", pools["event"])
        wait_for_the_pools()
    finally:
        tap.refusing_listings = False


def test_changes_are_applied_though_every_watch_has_gone_silent(tapped):
    fleet, tap = tapped
    policy = fleet.get(kinds.POLICY, NAME)
    tap.muted = True
    fleet.kubectl("delete", "networkpolicy", name_of(policy))
    fleet.patch(decode={"replicas": 0})
    deadline = time.monotonic() + 2 * RELIST_SECONDS
    until(lambda: not fleet.pods("decode"), "the edit to be applied")
    until(lambda: fleet.get(kinds.POLICY, NAME), "the policy to come back")
    assert tap.swallowed and time.monotonic() < deadline
