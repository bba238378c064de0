"""etcd goes back to a snapshot under a running operator. No test can use the cluster after this."""

import pytest

from e2e.support.cluster import SCRIPTS, SYSTEM, run, until
from e2e.support.fleet import NAME, lives_of, name_of
from pd_operator.kube import kinds
from pd_operator.kube.watch import RELIST_SECONDS

pytestmark = [pytest.mark.soak, pytest.mark.machines, pytest.mark.restore]

LOST_WRITES = 1000


def test_the_operator_follows_etcd_back_and_its_watches_work_again(fresh, cluster):
    fresh.apply(**{role: {"replicas": 0} for role in ("prefill", "decode", "coordinator")})
    fresh.wait_for("Ready")
    operators, active = lives_of(cluster.operators()), name_of(cluster.active_operator())
    run(SCRIPTS / "up.sh", "--back-up")
    for number in range(LOST_WRITES):
        cluster.api.patch(
            f"/api/v1/namespaces/{fresh.namespace}",
            json={"metadata": {"labels": {"write": str(number)}}},
            headers={"Content-Type": "application/merge-patch+json"},
        ).raise_for_status()
    fresh.patch(routing={"maxRetries": 1})
    fresh.wait_for("Ready")
    lost = int(fresh.get(kinds.CLUSTER, NAME)["metadata"]["resourceVersion"])

    run(SCRIPTS / "up.sh", "--restore")
    fresh.patch(routing={"maxRetries": 2})
    until(lambda: fresh.condition("Ready"), "the edit to be seen", 3 * RELIST_SECONDS)
    logs = ["kubectl", "logs", "--namespace", SYSTEM, active]
    until(lambda: "was etcd restored?" in run(*logs).stdout, "it to say so", 2 * RELIST_SECONDS)
    # Listings alone could not see all of these in time.
    for retries in range(3, 7):
        fresh.patch(routing={"maxRetries": retries})
        until(lambda: fresh.condition("Ready"), "a watch to bring the edit", RELIST_SECONDS * 2 / 3)
    assert int(fresh.get(kinds.CLUSTER, NAME)["metadata"]["resourceVersion"]) < lost
    assert lives_of(cluster.operators()) == operators
