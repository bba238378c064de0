"""A node is powered off or cut off, and what ran there goes to the other one."""

import json
import time
from contextlib import contextmanager

import pytest

from e2e.support import models
from e2e.support.cluster import SCRIPTS, SYSTEM, run, until
from e2e.support.fleet import PATIENT, name_of, namespace
from e2e.support.traffic import Stream, assert_serves, new_prompt

pytestmark = pytest.mark.machines

SAFE, DOOMED = "node1", "node2"
PEER_SECONDS = 8
EVICTION_SECONDS = 300
LONG = models.LONG_CONTEXT_TOKENS - 100


@pytest.fixture(scope="module")
def fleet(cluster):
    timeouts = {**PATIENT, "peerSeconds": PEER_SECONDS, "replaceSeconds": 5}
    on_safe_node = {"spec": {"nodeSelector": {"kubernetes.io/hostname": SAFE}}}
    with namespace(cluster) as fleet:
        with cluster.tainted(DOOMED):
            if all(pod["spec"]["nodeName"] == DOOMED for pod in cluster.operators()):
                run("kubectl", "delete", "pod", "-n", SYSTEM, name_of(cluster.operators()[0]))
            until(
                lambda: any(p["spec"].get("nodeName") == SAFE for p in cluster.operators()),
                "a spare",
            )
            fleet.apply(
                models.LONG_TINY,
                timeouts=timeouts,
                prefill={"replicas": 0},
                decode={"replicas": 0},
                coordinator={"replicas": 1, "template": on_safe_node},
            )
            fleet.wait_for("Ready")
        yield fleet


def place(fleet, **nodes):
    """Leaves each role's worker on that node, with nothing in its spec to hold it there."""
    for role, node in nodes.items():
        if [pod["spec"].get("nodeName") for pod in fleet.pods(role)] != [node]:
            fleet.patch(**{role: {"replicas": 0}})
            until(lambda role=role: not fleet.pods(role), f"the {role} worker to go")
            with fleet.cluster.tainted(DOOMED if node == SAFE else SAFE):
                fleet.patch(**{role: {"replicas": 1}})
                until(
                    lambda role=role: any("nodeName" in p["spec"] for p in fleet.pods(role)),
                    "a node",
                )
    fleet.wait_for("Ready")
    fleet.wait_until_reachable()
    assert {role: fleet.pods(role)[0]["spec"]["nodeName"] for role in nodes} == nodes


@contextmanager
def powered_off(cluster):
    run(SCRIPTS / "down.sh", DOOMED)
    try:
        yield
    finally:
        run(SCRIPTS / "up.sh")


@contextmanager
def dropping(cluster, table, match=""):
    """Packets to and from the node's pods. Its kubelet still reaches the API server."""
    chain = f"inet {table} forward"
    rules = [
        f"add table inet {table}",
        f"add chain {chain} {{ type filter hook forward priority -10; }}",
        f"add rule {chain} {match} drop",
    ]
    cluster.on_node(DOOMED, "nft", "; ".join(rules))
    try:
        yield
    finally:
        cluster.on_node(DOOMED, "nft", f"delete table inet {table}")


def partitioned(cluster):
    return dropping(cluster, "partition")


def assert_recovers(fleet, role, lost, struck_at):
    fleet.wait_until_replaced(lost, role)
    assert time.monotonic() - struck_at < EVICTION_SECONDS
    assert fleet.pods(role)[0]["spec"]["nodeName"] == SAFE
    fleet.wait_until_idle()
    assert_serves(fleet, models.LONG_TINY)


@contextmanager
def decode_lost_in_mid_stream(fleet, fault):
    """Its stream fails in time, and a replacement serves. The fault lasts through the block."""
    place(fleet, prefill=SAFE, decode=DOOMED)
    lost, others = fleet.lives("decode"), fleet.lives() - fleet.lives("decode")
    stream = Stream(fleet.url, new_prompt(), LONG).wait_for_tokens(3)
    with fault(fleet.cluster):
        struck_at = time.monotonic()
        assert stream.end().errors == ["worker_lost"]
        assert stream.ended_at - stream.last_token_at < PEER_SECONDS + 1
        assert_recovers(fleet, "decode", lost, struck_at)
        yield
    assert others < fleet.lives()


def nodes_of(fleet):
    staying = (pod for pod in fleet.pods() if "deletionTimestamp" not in pod["metadata"])
    return [pod["spec"].get("nodeName") for pod in staying]


def start_loading(fleet, node):
    """A coordinator, and a worker whose download never ends, so that no coordinator knows of it."""
    restricted = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    download = {"name": "download", "image": fleet.cluster.cpu_image(), "command": ["sleep", "1h"]}
    template = {"spec": {"initContainers": [download | {"securityContext": restricted}]}}
    with fleet.cluster.tainted(DOOMED if node == SAFE else SAFE):
        fleet.apply(
            timeouts={"drainSeconds": 1},
            prefill={"replicas": 0},
            decode={"template": template},
            coordinator={"replicas": 1},
        )
        until(lambda: nodes_of(fleet) == [node, node], "a node for both pods")
    until(lambda: all("podIP" in pod["status"] for pod in fleet.pods()), "both pods to start")


def declare_unreachable(node):
    """As the node controller does after its grace period, which is two minutes in this cluster."""
    unknown = {"type": "Ready", "status": "Unknown", "reason": "NodeStatusUnknown"}
    patch = json.dumps({"status": {"conditions": [unknown]}})
    run("kubectl", "patch", "node", node, "--subresource=status", "--patch", patch)


def test_a_stream_from_a_node_that_is_cut_off_fails_in_time_and_a_replacement_serves(fleet):
    with decode_lost_in_mid_stream(fleet, partitioned):
        assert nodes_of(fleet) == [SAFE] * 3


def test_a_dead_node_loses_a_serving_worker_then_a_loading_one_and_a_coordinator(fleet, fresh):
    start_loading(fresh, DOOMED)
    stranded = fresh.lives()
    with decode_lost_in_mid_stream(fleet, powered_off):
        declare_unreachable(DOOMED)
        until(
            lambda: nodes_of(fresh) == [SAFE, SAFE] and not stranded & fresh.lives(),
            "both pods to be replaced, and the old ones to go",
            seconds=EVICTION_SECONDS / 2,
        )


def test_a_read_from_a_node_that_is_cut_off_leaves_no_block_quarantined(fleet, cluster):
    place(fleet, decode=SAFE, prefill=DOOMED)
    assert_serves(fleet, models.LONG_TINY)
    lost, (decode,) = fleet.lives("prefill"), fleet.pods("decode")
    with dropping(cluster, "reads", f"ip daddr {decode['status']['podIP']}"):
        stream = Stream(fleet.url, new_prompt(200), 24).wait_for_tokens(1)
        with partitioned(cluster):
            struck_at = time.monotonic()
            assert stream.end().errors in (["worker_lost"], ["kv_transfer_failed"])
            assert len(stream.tokens) == 1 and stream.ended_at - struck_at < PEER_SECONDS + 1
            assert_recovers(fleet, "prefill", lost, struck_at)
    assert list(map(name_of, fleet.pods("decode"))) == [name_of(decode)]
