"""Fleets on other networks than the usual one. `make soak` runs these."""

import pytest

from e2e.support.cluster import run
from e2e.support.fleet import name_of
from e2e.support.traffic import assert_serves

pytestmark = pytest.mark.soak


def on_node(node, **spec):
    return {"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": node}, **spec}}}


@pytest.mark.ipv6
@pytest.mark.parametrize("transport", ["Nixl", "Tcp"])
def test_a_fleet_serves_over_ipv6_across_nodes(fresh, transport):
    first, second = fresh.cluster.nodes()
    fresh.apply(
        prefill=on_node(first),
        decode=on_node(second) | {"tensorParallel": 2, "podsPerReplica": 2},
        coordinator={"replicas": 1},
        kvCache={"transport": transport},
    )
    fresh.wait_for("Ready")
    for pod in fresh.pods():
        assert [":" in each["ip"] for each in pod["status"]["podIPs"]] == [True], name_of(pod)
    assert fresh.status()["kvTransport"] == transport
    fresh.wait_until_reachable()
    assert_serves(fresh)
    fresh.wait_until_idle()


def test_workers_on_the_host_network_serve(fresh):
    run("kubectl", "label", "namespace", fresh.namespace, "pod-security.kubernetes.io/enforce-")
    prefill, decode = (on_node(node, hostNetwork=True) for node in fresh.cluster.nodes())
    fresh.apply(prefill=prefill, decode=decode, coordinator={"replicas": 1})
    fresh.wait_for("Ready")
    for pod in fresh.pods("prefill") + fresh.pods("decode"):
        assert pod["status"]["podIP"] == pod["status"]["hostIP"]
    fresh.wait_until_reachable()
    assert_serves(fresh)
