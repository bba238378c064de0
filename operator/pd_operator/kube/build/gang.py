"""What each gang scheduler wants of a worker's pods, and the group objects that follow from those.

A group is one incarnation of a worker. Its size therefore never changes, and no pod is ever replaced
within it.
"""

from pd_operator.api import names
from pd_operator.kube import kinds
from pd_operator.kube.build.merge import merge
from pd_operator.kube.build.owner import Owner
from pd_operator.kube.kinds import Kind, Object
from pd_operator.plan.actions import CreateWorker

NEEDED_KINDS = {
    "Kueue": kinds.KUEUE_WORKLOAD,
    "Volcano": kinds.VOLCANO_GROUP,
    "Coscheduling": kinds.COSCHEDULING_GROUP,
}
"""The kind whose CRD shows that the scheduler is installed."""

KUEUE_FINALIZER = "kueue.x-k8s.io/managed"

_DEFAULT_QUEUE = "default"
_KUEUE_GROUP = "kueue.x-k8s.io/pod-group-name"
_VOLCANO_GROUP = "scheduling.k8s.io/group-name"
_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"
_COSCHEDULING_GROUP = "scheduling.x-k8s.io/pod-group"


def _group_name(pod: Object) -> str:
    labels = pod["metadata"]["labels"]
    return f"{labels.get(names.WORKER_LABEL)}-{labels.get(names.INCARNATION_LABEL)}"


def join(pod: Object, worker: CreateWorker) -> Object:
    """Puts the pod in its worker's group, if the spec names a gang scheduler."""
    scheduling, group = worker.blueprint.scheduling, _group_name(pod)
    queue = scheduling.queue or _DEFAULT_QUEUE
    match scheduling.gang:
        case "None":
            return pod
        case "Kueue":
            labels = {"kueue.x-k8s.io/queue-name": queue, _KUEUE_GROUP: group}
            annotations = {
                "kueue.x-k8s.io/pod-group-total-count": str(len(worker.pod_names)),
                "kueue.x-k8s.io/pod-group-serving": "true",
            }
            return merge(pod, {"metadata": {"labels": labels, "annotations": annotations}}, "")
        case "Volcano":
            annotations = {_VOLCANO_GROUP: group, _VOLCANO_QUEUE: queue}
            spec = {"schedulerName": pod["spec"].get("schedulerName", "volcano")}
            return merge(pod, {"metadata": {"annotations": annotations}, "spec": spec}, "")
        case "Coscheduling":
            return merge(pod, {"metadata": {"labels": {_COSCHEDULING_GROUP: group}}}, "")


def pod_group(owner: Owner, pod: Object) -> tuple[Kind, Object] | None:
    """Returns the PodGroup that `join` put the pod in. Kueue makes its own object from the pods."""
    name, labels = _group_name(pod), pod["metadata"]["labels"]
    annotations = pod["metadata"].get("annotations", {})
    size = labels.get(names.POD_COUNT_LABEL, "")
    if not size.isdecimal():
        return None
    spec: Object = {"minMember": int(size)}
    if annotations.get(_VOLCANO_GROUP) == name:
        kind = kinds.VOLCANO_GROUP
        spec["queue"] = annotations.get(_VOLCANO_QUEUE, _DEFAULT_QUEUE)
        # Volcano orders and preempts groups by their own class, not by that of their pods.
        if priority := pod["spec"].get("priorityClassName"):
            spec["priorityClassName"] = priority
    elif labels.get(_COSCHEDULING_GROUP) == name:
        kind = kinds.COSCHEDULING_GROUP
    else:
        return None
    return kind, {"metadata": owner.metadata(name), "spec": spec}


def is_held_by_kueue(pod: Object) -> bool:
    """Whether a deleted pod of one of these groups still has Kueue's finalizer."""
    metadata = pod["metadata"]
    return (
        "deletionTimestamp" in metadata
        and KUEUE_FINALIZER in metadata.get("finalizers", ())
        and metadata["labels"].get(_KUEUE_GROUP) == _group_name(pod)
    )
