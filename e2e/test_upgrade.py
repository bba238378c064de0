"""An upgrade from an earlier release's real chart and images, under load. `make soak` runs it."""

import os
from pathlib import Path

import pytest

from e2e.support.cluster import CHART, RELEASE, SYSTEM, run, until
from e2e.support.fleet import namespace
from e2e.support.traffic import constant_load

pytestmark = pytest.mark.soak


@pytest.fixture
def old_fleet(cluster):
    assert "E2E_PREVIOUS" in os.environ, "run this as UPGRADE_FROM=COMMIT e2e/run -m soak"
    chart = Path(os.environ["E2E_PREVIOUS"]) / "charts/pdcluster"
    run("helm", "uninstall", RELEASE, "--namespace", SYSTEM, "--wait")
    run("kubectl", "delete", "crd", "pdclusters.pdcluster.dev", "pdpools.pdcluster.dev")
    until(lambda: not cluster.operators(), "the operators to exit")
    values = "--set=image.registry=localhost/previous"
    run("helm", "install", RELEASE, chart, "--namespace", SYSTEM, values, "--wait")
    with namespace(cluster) as fleet:
        fleet.apply()
        yield fleet


def images(pods):
    return {container["image"] for pod in pods for container in pod["spec"]["containers"]}


def test_an_upgrade_restarts_no_pod_and_a_rollout_to_the_new_engine_fails_no_request(
    cluster, old_fleet
):
    fleet, old_engine = old_fleet, cluster.cpu_image()
    fleet.wait_for("Ready")
    fleet.wait_until_reachable()
    lives = fleet.lives()
    with constant_load(fleet):
        cluster.upgrade(CHART, "--set=image.registry=localhost")
        assert "previous" in old_engine and "previous" not in str(images(cluster.operators()))
        # The old engine must also start in a pod that the new operator has built.
        fleet.scale("decode", 2)
        fleet.wait_for("Ready")
        assert lives < fleet.lives() and images(fleet.pods()) == {old_engine}

        fleet.patch(image=cluster.cpu_image(), decode={"replicas": 1})
        fleet.wait_for("Ready")
    assert images(fleet.pods()) == {cluster.cpu_image()} and not lives & fleet.lives()
