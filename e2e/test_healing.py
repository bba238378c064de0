"""A fleet whose decode worker spans two nodes loses pods and other children, and gets them back."""

import os
import pty
import re
import signal
import subprocess

import pytest

from e2e.support.cluster import SCRIPTS, run, until
from e2e.support.fleet import NAME, label, lives_of, name_of, namespace
from e2e.support.traffic import assert_serves, constant_load
from pd_operator.api import names
from pd_operator.kube import kinds
from pd_operator.kube.build.owner import controller_uid

APART = {
    "topologyKey": "kubernetes.io/hostname",
    "labelSelector": {"matchLabels": {names.CLUSTER_LABEL: NAME}},
    "matchLabelKeys": [names.INCARNATION_LABEL],
}
SPANNING = {
    "tensorParallel": 2,
    "podsPerReplica": 2,
    "template": {
        "spec": {
            "affinity": {
                "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [APART]}
            }
        }
    },
}
SPEC = {"decode": SPANNING, "coordinator": {"replicas": 1}}


@pytest.fixture(scope="module")
def shared(cluster):
    with namespace(cluster) as fleet:
        fleet.apply(**SPEC)
        yield fleet


@pytest.fixture
def fleet(shared):
    shared.wait_for("Ready")
    shared.wait_until_reachable()
    return shared


def assert_replaced_once(fleet, old, others, replacements):
    fleet.wait_until_replaced(old, "decode")
    pods = fleet.pods("decode")
    assert len(pods) == 2 and len({label(pod, "incarnation") for pod in pods}) == 1
    assert fleet.lives() - fleet.lives("decode") == others
    assert_serves(fleet)
    assert len(fleet.events("Replacing")) == replacements + 1


def test_a_worker_of_two_pods_on_two_nodes_answers_and_is_replaced_whole(fleet):
    first, second = fleet.pods("decode")
    assert first["spec"]["nodeName"] != second["spec"]["nodeName"]
    assert_serves(fleet)

    old, replacements = fleet.lives("decode"), len(fleet.events("Replacing"))
    others, (worker,) = fleet.lives() - old, fleet.workers("decode")
    fleet.send(name_of(second), signal.SIGKILL, worker.rank_pids[1:])
    assert_replaced_once(fleet, old, others, replacements)


def test_a_pod_that_is_deleted_while_the_operator_is_down_takes_its_worker_along(fleet, cluster):
    old, replacements = fleet.lives("decode"), len(fleet.events("Replacing"))
    others = fleet.lives() - old
    with cluster.operator_down():
        assert_serves(fleet)
        fleet.kubectl("delete", "pod", name_of(fleet.pods("decode")[1]))
    assert_replaced_once(fleet, old, others, replacements)


def test_deleted_and_altered_children_come_back(fleet):
    def uids():
        restorable = (kinds.POOL, kinds.SERVICE, kinds.BUDGET, kinds.POLICY, kinds.SECRET)
        return {
            (kind.name, name_of(body)): body["metadata"]["uid"]
            for kind in restorable
            for body in fleet.all(kind)
        }

    lives, before, key = fleet.lives(), uids(), fleet.get(kinds.SECRET, f"{NAME}-link")["data"]
    assert len(before) == 10
    fleet.kubectl("delete", *(f"{kind}/{name}" for kind, name in before))
    until(lambda: uids().keys() == before.keys(), "every child to come back")
    assert not set(uids().values()) & set(before.values())
    assert fleet.get(kinds.SECRET, f"{NAME}-link")["data"] == key

    selector = fleet.get(kinds.SERVICE, NAME)["spec"]["selector"]
    fleet.kubectl("patch", "service", NAME, "--patch", '{"spec": {"selector": {"no": "pod"}}}')
    until(lambda: fleet.get(kinds.SERVICE, NAME)["spec"]["selector"] == selector, "its selector")
    assert fleet.lives() == lives

    coordinators = fleet.lives("coordinator")
    fleet.kubectl("delete", "deployment", f"{NAME}-coordinator")
    fleet.wait_until_replaced(coordinators, "coordinator")
    fleet.wait_until_reachable()
    assert_serves(fleet)


def test_orphans_are_adopted_by_a_new_pdcluster_of_their_name(fleet):
    lives = fleet.lives()
    fleet.kubectl("delete", "pdc", NAME, "--cascade=orphan")
    fleet.apply(**SPEC)
    fleet.wait_for("Ready")
    uid = fleet.get(kinds.CLUSTER, NAME)["metadata"]["uid"]

    def owners():
        workers = fleet.pods("prefill") + fleet.pods("decode")
        others = [body for kind in kinds.CHILDREN if kind != kinds.POD for body in fleet.all(kind)]
        return {controller_uid(body) for body in workers + others}

    until(lambda: owners() == {uid}, "every child to be adopted")
    assert fleet.lives() == lives


def test_a_secret_that_is_lost_for_good_gets_a_new_key_and_new_pods(fleet, cluster):
    lives, key = fleet.lives(), fleet.get(kinds.SECRET, f"{NAME}-link")["data"]
    with cluster.operator_down():
        fleet.kubectl("delete", "secret", f"{NAME}-link")
    fleet.wait_until_replaced(lives, None)
    assert fleet.get(kinds.SECRET, f"{NAME}-link")["data"] != key
    fleet.wait_until_reachable()
    assert_serves(fleet)


def test_the_drill_asks_first(fleet):
    lives = fleet.lives()
    command = ["pdcluster", "drill", NAME, "-n", fleet.namespace]
    unattended = run(*command, stdin="y\n", check=False)
    assert unattended.returncode == 1
    assert "Pass --yes to agree" in unattended.stderr

    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal) as stdin:
        keys.write(b"\n")
        declined = subprocess.run(command, stdin=stdin, capture_output=True, text=True)
    assert declined.returncode == 1
    assert f"{fleet.namespace}/{NAME}; their requests will fail. Go on? [y/N]" in declined.stderr
    assert fleet.lives() == lives


def test_the_drill_kills_and_freezes_in_pods_and_passes(fleet):
    lives = fleet.lives("prefill")
    options = "--yes", "--role=prefill", "--freeze-seconds=1"
    table = run("pdcluster", "drill", NAME, "-n", fleet.namespace, *options).stdout
    assert re.findall(r"^ *(kill|freeze) ", table, re.MULTILINE) == ["kill", "freeze"]
    assert not lives & fleet.lives("prefill")


def test_scaling_a_pinned_pool_is_undone_and_explained(fleet):
    lives = fleet.lives()
    fleet.patch(prefill={"replicas": 1})
    fleet.wait_for("Ready")
    fleet.kubectl("scale", "pdpool", f"{NAME}-prefill", "--replicas=3")
    until(lambda: fleet.events("ReplicasPinned"), "the explanation")
    assert fleet.get(kinds.POOL, f"{NAME}-prefill")["spec"]["replicas"] == 1
    assert fleet.lives() == lives


@pytest.mark.machines
def test_the_fleet_serves_through_a_restart_of_the_api_server_and_is_still_watched(fleet, cluster):
    lives, operators = fleet.lives(), lives_of(cluster.operators())
    with constant_load(fleet):
        run(SCRIPTS / "up.sh", "--restart-api")
        fleet.patch(rollout={"progressDeadlineSeconds": 1800})
        fleet.wait_for("Ready")
    assert fleet.lives() == lives
    assert lives_of(cluster.operators()) == operators


def test_foreground_deletion_is_prompt_and_recreates_nothing(fleet):
    """It comes last, since it ends the fleet."""
    known = {body["metadata"]["uid"] for kind in kinds.CHILDREN for body in fleet.all(kind)}
    since = fleet.cluster.get(kinds.POD.path(fleet.namespace))["metadata"]["resourceVersion"]
    # Less than the pods' grace period, so idle workers must have left by themselves.
    fleet.kubectl("delete", "pdc", NAME, "--cascade=foreground", "--timeout=100s")
    seen = {uid for kind in kinds.CHILDREN for uid in fleet.changed_since(kind, since)}
    assert seen and seen <= known
    assert not any(fleet.all(kind) for kind in (*kinds.CHILDREN, kinds.SECRET))
