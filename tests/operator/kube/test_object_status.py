"""What a kubelet reports, in the planner's terms."""

from datetime import datetime

import pytest

from pd_operator.api import names
from pd_operator.kube.object_status import ACKNOWLEDGE_SECONDS, worker_pod
from pd_operator.plan.observed import Exit

BOUND = "2026-01-01T00:00:00Z"
THEN = datetime.fromisoformat(BOUND).timestamp()
LABELS = {
    names.ROLE_LABEL: "decode",
    names.WORKER_LABEL: "chat-decode-0",
    names.INCARNATION_LABEL: "9f2c41d7",
    names.REVISION_LABEL: "6d4f1c",
    names.POD_INDEX_LABEL: "0",
    names.POD_COUNT_LABEL: "1",
}


def read(status, seconds=0, labels=LABELS):
    metadata = {"name": "pod", "uid": "1", "labels": labels, "creationTimestamp": BOUND}
    body = {"metadata": metadata, "spec": {"nodeName": "node1"}, "status": status}
    return worker_pod(body, THEN + seconds)


def engine(**state):
    return {"startTime": BOUND, "containerStatuses": [{"name": "engine", "state": state}]}


def test_a_failing_pull_reads_the_same_while_the_kubelet_backs_off():
    cause = 'failed to pull "x:1": not found'
    backing_off = f'Back-off pulling image "x:1": ErrImagePull: {cause}'
    first = read(engine(waiting={"reason": "ErrImagePull", "message": cause})).waiting
    then = read(engine(waiting={"reason": "ImagePullBackOff", "message": backing_off})).waiting
    assert first == then and first.message == cause
    assert read(engine(waiting={"reason": "ContainerCreating"})).waiting is None


@pytest.mark.parametrize(
    ("status", "end"),
    [
        (engine(running={"startedAt": BOUND}), None),
        (
            engine(terminated={"exitCode": 1, "reason": "Error", "message": "NoGpu: none\n"}),
            Exit(code=1, reason="Error", message="NoGpu: none"),
        ),
        (
            engine(terminated={"exitCode": 137, "reason": "Error"})
            | {"phase": "Failed", "reason": "Evicted", "message": "low on memory"},
            Exit(code=137, reason="Evicted", message="low on memory"),
        ),
        (
            {
                "phase": "Failed",
                "initContainerStatuses": [
                    {"name": "fetch", "state": {"terminated": {"exitCode": 2}}}
                ],
            },
            Exit(code=2, reason="InitContainerFailed", message="container fetch exited with 2"),
        ),
    ],
)
def test_how_a_pod_ended(status, end):
    assert read(status).exit == end


def test_a_pod_that_its_node_never_takes_up_is_given_up():
    assert read({"phase": "Pending"}, ACKNOWLEDGE_SECONDS - 1).exit is None
    assert read({"phase": "Pending"}, ACKNOWLEDGE_SECONDS).exit.reason == "NodeUnresponsive"
    assert read(engine(waiting={"reason": "ContainerCreating"}), 3600).exit is None


@pytest.mark.parametrize(
    "spoilt", [{names.POD_INDEX_LABEL: "x"}, {names.ROLE_LABEL: "coordinator"}]
)
def test_other_pods_are_no_workers(spoilt):
    assert read({}, labels=LABELS | spoilt) is None


def test_a_pod_that_a_scheduling_gate_holds_names_the_gate():
    metadata = {"name": "pod", "uid": "1", "labels": LABELS}
    spec = {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}
    waiting = worker_pod({"metadata": metadata, "spec": spec, "status": {}}, THEN).waiting
    assert waiting.reason == "SchedulingGated" and "kueue.x-k8s.io/admission" in waiting.message


@pytest.mark.parametrize(
    ("adapter", "vllm", "cause"),
    [
        (
            None,
            {
                "exitCode": 1,
                "message": "WARNING 01-01 may cause OSError: 24\nValueError: no room\n",
            },
            "1: ValueError: no room",
        ),
        ({"exitCode": 1, "message": "RankLost: frozen"}, {"exitCode": 137}, "RankLost: frozen"),
        ({"exitCode": 1}, {"exitCode": 137, "reason": "OOMKilled"}, "vLLM exited with 137"),
    ],
)
def test_vllms_end_is_the_cause_unless_its_adapter_ended_it(adapter, vllm, cause):
    status = engine(terminated=adapter) if adapter else engine(running={"startedAt": BOUND})
    status["containerStatuses"].append({"name": "vllm", "state": {"terminated": vllm}})
    assert cause in read(status).exit.message
