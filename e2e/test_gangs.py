"""Each gang scheduler's groups follow the workers, on a real API server but with no such scheduler.

The pods therefore stay pending. For Kueue, the template adds what its webhook would.
"""

from collections import Counter

import pytest

from e2e.support import foreign_crds
from e2e.support.cluster import until
from e2e.support.fleet import NAME, label, name_of
from pd_operator.kube.build.gang import NEEDED_KINDS

TEMPLATES = {
    "Kueue": {
        "metadata": {"finalizers": ["kueue.x-k8s.io/managed"]},
        "spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]},
    },
    "Volcano": {},
    "Coscheduling": {"spec": {"schedulerName": "scheduler-plugins-scheduler"}},
}
GROUP_KEYS = {
    "Kueue": ("labels", "kueue.x-k8s.io/pod-group-name"),
    "Volcano": ("annotations", "scheduling.k8s.io/group-name"),
    "Coscheduling": ("labels", "scheduling.x-k8s.io/pod-group"),
}


@pytest.mark.parametrize("gang", TEMPLATES)
def test_groups_follow_their_workers_and_none_is_left_behind(fresh, gang):
    kind, (where, key) = NEEDED_KINDS[gang], GROUP_KEYS[gang]

    def declared(pods):
        if gang != "Kueue":
            return {name_of(group): group["spec"]["minMember"] for group in fresh.all(kind)}
        count = "kueue.x-k8s.io/pod-group-total-count"
        return {p["metadata"][where][key]: int(p["metadata"]["annotations"][count]) for p in pods}

    def wait_for_groups(workers, size, without=()):
        def matching():
            pods, recorded = fresh.pods(), fresh.status()["decode"]["workers"]
            expected = {f"{w['name']}-{w['incarnation']}": size for w in recorded}
            members = Counter(pod["metadata"][where][key] for pod in pods)
            whole = len(expected) == workers and members == expected == declared(pods)
            return whole and not {label(pod, "incarnation") for pod in pods} & set(without)

        until(matching, f"{workers} groups of {size}", seconds=60)

    def shape(pods):
        return {"pipelineParallel": pods, "podsPerReplica": pods}

    fresh.apply(
        scheduling={"gang": gang, "queue": "team"},
        decode={"replicas": 3, "template": TEMPLATES[gang], **shape(2)},
        prefill={"replicas": 0},
        coordinator={"replicas": 0},
    )
    message = fresh.wait_for("Degraded", reason="CreateFailed")["message"]
    assert f"the CRD {kind.plural}.{kind.group} is missing" in message and not fresh.pods()

    with foreign_crds.installed(kind):
        wait_for_groups(3, 2)
        fresh.patch(decode={"replicas": 1})
        wait_for_groups(1, 2)
        fresh.patch(decode=shape(3))
        wait_for_groups(1, 3)
        fresh.patch(decode={"replicas": 2})
        wait_for_groups(2, 3)
        lost = fresh.pods()[-1]
        fresh.kubectl("delete", "pod", name_of(lost), "--wait=false")
        wait_for_groups(2, 3, without=[label(lost, "incarnation")])

        if gang == "Kueue":
            gated = fresh.wait_for("Degraded", reason="SchedulingGated")
            assert "kueue.x-k8s.io/admission" in gated["message"]
            fresh.kubectl("delete", "pdc", NAME)
            until(lambda: not fresh.pods(), "the deleted PDCluster's pods to go", seconds=60)
        else:
            owners = [group["metadata"]["ownerReferences"] for group in fresh.all(kind)]
            assert owners == [lost["metadata"]["ownerReferences"]] * 2
            fresh.patch(decode={"replicas": 0})
            wait_for_groups(0, 3)
