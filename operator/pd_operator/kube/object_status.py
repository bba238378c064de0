"""Translates the status of pods and Deployments into the planner's types."""

import re
from collections.abc import Collection, Sequence
from datetime import datetime

from pd_admin.last_words import last_words
from pd_operator.api import names
from pd_operator.api.status import Problem
from pd_operator.kube.kinds import Object
from pd_operator.plan.observed import Exit, Pod

ACKNOWLEDGE_SECONDS = 20
"""How long a kubelet may take to notice a pod that was bound to its node."""
LISTEN_SECONDS = 30
"""How long a new coordinator may take to open its ports."""

_NORMAL_WAITING_REASONS = ("ContainerCreating", "PodInitializing")
_KILLED, _TERMINATED = 137, 143
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff")
_BACK_OFF = re.compile(r'^Back-off pulling image "[^"]*": (ErrImagePull: )?')


def worker_pod(body: Object, now: float, cordoned_nodes: Collection[str] = ()) -> Pod | None:
    """Returns None for a pod that is not a worker's, or whose labels are missing or invalid."""
    metadata = body["metadata"]
    labels = metadata["labels"]
    if labels.get(names.ROLE_LABEL) not in names.ROLES:
        return None
    state = _engine_status(body).get("state", {})
    started = (state.get("running") or state.get("terminated") or {}).get("startedAt")
    try:
        return Pod(
            name=metadata["name"],
            uid=metadata["uid"],
            role=labels[names.ROLE_LABEL],
            worker=labels[names.WORKER_LABEL],
            incarnation=labels[names.INCARNATION_LABEL],
            revision=labels[names.REVISION_LABEL],
            index=int(labels[names.POD_INDEX_LABEL]),
            count=int(labels[names.POD_COUNT_LABEL]),
            scheduled=bool(body["spec"].get("nodeName")),
            cordoned=body["spec"].get("nodeName") in cordoned_nodes,
            started_at=datetime.fromisoformat(started).timestamp() if started else None,
            ready=is_ready(body),
            terminating=is_terminating(body),
            waiting=_waiting(body),
            exit=_exit(body) or _unresponsive_node(body, now),
        )
    except (KeyError, ValueError):
        return None


def is_ready(pod: Object) -> bool:
    return _condition(pod, "Ready").get("status") == "True"


def unready_seconds(pod: Object, now: float) -> float:
    if is_ready(pod):
        return 0
    since = _condition(pod, "Ready").get("lastTransitionTime")
    return now - datetime.fromisoformat(since or pod["metadata"]["creationTimestamp"]).timestamp()


def is_terminating(body: Object) -> bool:
    return "deletionTimestamp" in body["metadata"]


def is_coming_or_going(pod: Object, now: float) -> bool:
    """Whether a coordinator's silence is only that of a pod which has just started, or is ending."""
    if is_terminating(pod):
        return True
    engine = _engine_status(pod)
    started = engine.get("state", {}).get("running", {}).get("startedAt")
    if is_ready(pod) or engine.get("restartCount"):
        return False
    return not started or now - datetime.fromisoformat(started).timestamp() < LISTEN_SECONDS


def has_ended(pod: Object) -> bool:
    return pod["status"].get("phase") in ("Failed", "Succeeded")


def is_overdue(pod: Object, now: float) -> bool:
    """Whether the pod has outlived its grace period.

    On a dead node, such a pod stays in the API until the node is deleted.
    """
    deadline = pod["metadata"].get("deletionTimestamp")
    return deadline is not None and now > datetime.fromisoformat(deadline).timestamp()


def is_running(pod: Object) -> bool:
    return "running" in _engine_status(pod).get("state", {}) and "podIP" in pod["status"]


def deployed_revision(deployment: Object) -> str | None:
    revision: str | None = deployment["spec"]["template"]["metadata"]["labels"].get(
        names.REVISION_LABEL
    )
    return revision


def coordinators_settled(
    deployment: Object | None, pods: Sequence[Object], replicas: int, revision: str
) -> bool:
    """Whether the coordinators' rollout is complete.

    Unlike a Deployment's own status, this waits until the old pods have gone.
    """
    return (
        deployment is not None
        and not coordinators_outdated(deployment, pods, revision)
        and len(pods) == replicas
        and all(is_ready(pod) and not is_terminating(pod) for pod in pods)
    )


def coordinators_outdated(deployment: Object | None, pods: Sequence[Object], revision: str) -> bool:
    return (deployment is not None and deployed_revision(deployment) != revision) or any(
        pod["metadata"]["labels"].get(names.REVISION_LABEL) != revision for pod in pods
    )


def coordinators_problem(deployment: Object | None, pods: Sequence[Object]) -> Problem | None:
    if deployment and (failure := _condition(deployment, "ReplicaFailure")).get("status") == "True":
        return Problem(reason=failure["reason"], message=failure.get("message", ""))
    problems = (_crash(pod) or _waiting(pod) for pod in pods if not is_ready(pod))
    return next(filter(None, problems), None)


def _condition(body: Object, kind: str) -> Object:
    conditions = body.get("status", {}).get("conditions", [])
    return next((condition for condition in conditions if condition["type"] == kind), {})


def _statuses(pod: Object) -> list[Object]:
    status = pod["status"]
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]


def _engine_status(pod: Object) -> Object:
    return _container_status(pod, names.ENGINE_CONTAINER)


def _container_status(pod: Object, name: str) -> Object:
    return next((status for status in _statuses(pod) if status["name"] == name), {})


def _waiting(pod: Object) -> Problem | None:
    if gates := [gate["name"] for gate in pod["spec"].get("schedulingGates", [])]:
        message = f"held by the scheduling gate {', '.join(gates)}"
        return Problem(reason="SchedulingGated", message=message)
    scheduling = _condition(pod, "PodScheduled")
    if scheduling.get("status") == "False" and scheduling.get("reason") == "Unschedulable":
        return Problem(reason="Unschedulable", message=scheduling.get("message", ""))
    for status in _statuses(pod):
        waiting = status.get("state", {}).get("waiting", {})
        reason, message = waiting.get("reason"), waiting.get("message", "")
        # The kubelet alternates between these two reasons. Reporting one keeps the status steady.
        if reason in _PULL_FAILURES:
            return Problem(reason="ImagePullBackOff", message=_BACK_OFF.sub("", message))
        if reason and reason not in _NORMAL_WAITING_REASONS:
            return Problem(reason=reason, message=message)
    return None


def _exit(pod: Object) -> Exit | None:
    status = pod["status"]
    ended = _engine_status(pod).get("state", {}).get("terminated")
    # The kubelet evicted or refused the pod.
    if status.get("phase") == "Failed" and status.get("reason"):
        code = ended["exitCode"] if ended else None
        return Exit(code=code, reason=status["reason"], message=status.get("message", ""))
    if by_vllm := _vllm_exit(pod, adapter_has_ended=bool(ended)):
        return by_vllm
    if ended:
        message = ended.get("message", "").strip()
        return Exit(code=ended["exitCode"], reason=ended.get("reason", ""), message=message)
    if not has_ended(pod):
        return None
    for other in _statuses(pod):
        if code := other.get("state", {}).get("terminated", {}).get("exitCode"):
            message = f"container {other['name']} exited with {code}"
            return Exit(code=code, reason="InitContainerFailed", message=message)
    return Exit(code=None, reason=status["phase"])


def _vllm_exit(pod: Object, adapter_has_ended: bool) -> Exit | None:
    """vLLM's own end is the cause, unless the adapter has ended it."""
    ended = _container_status(pod, names.VLLM_CONTAINER).get("state", {}).get("terminated")
    if not ended:
        return None
    code, reason = ended["exitCode"], ended.get("reason", "")
    if adapter_has_ended and code in (0, _KILLED, _TERMINATED) and reason != "OOMKilled":
        return None
    message = f"EngineFailed: vLLM exited with {code}: {last_words(ended.get('message', ''))}"
    return Exit(code=code, reason=reason, message=message)


def _unresponsive_node(pod: Object, now: float) -> Exit | None:
    """Treats a pod as failed if its node has not acknowledged it in time.

    A dead node looks ready for most of a minute, and its GPUs look free once its worker has been
    deleted. A replacement that is scheduled there would otherwise wait for its eviction.
    """
    node = pod["spec"].get("nodeName")
    if not node or "startTime" in pod["status"]:
        return None
    bound = _condition(pod, "PodScheduled").get("lastTransitionTime")
    since = datetime.fromisoformat(bound or pod["metadata"]["creationTimestamp"]).timestamp()
    if now - since < ACKNOWLEDGE_SECONDS:
        return None
    message = f"node {node} did not take up its pod within {ACKNOWLEDGE_SECONDS} s"
    return Exit(code=None, reason="NodeUnresponsive", message=message)


def _crash(pod: Object) -> Problem | None:
    status = _engine_status(pod)
    ended = status.get("state", {}).get("terminated") or status.get("lastState", {}).get(
        "terminated"
    )
    if not ended or is_terminating(pod):
        return None
    cause = ended.get("message", "").strip() or ended.get("reason", "")
    message = f"a coordinator exited with {ended['exitCode']}: {cause}"
    return Problem(reason="CrashLoopBackOff", message=message, exit_code=ended["exitCode"])
