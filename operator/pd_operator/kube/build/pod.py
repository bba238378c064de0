"""What workers' and coordinators' pods share: the engine container under the restricted profile."""

import math
from collections.abc import Mapping, Sequence

from pd_operator.api.spec import KeyReference, Reference, Resources
from pd_operator.kube import labels
from pd_operator.kube.build.merge import TemplateError, merge
from pd_operator.kube.build.owner import SECRET_KEY, Owner
from pd_operator.kube.kinds import Object
from pd_operator.plan.environment import variables

CONTAINER = "engine"
LOST_NODE_SECONDS = 30
"""In place of five minutes. Nothing else tells a dead node from a slow one while a pod is starting:
its status stays as it was, and the operator may not read nodes."""

_LOST_NODE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")


def literals(values: Mapping[str, str]) -> list[Object]:
    """The kubelet would expand `$(NAME)`, which could copy a secret into a model's name."""
    return [{"name": name, "value": value.replace("$", "$$")} for name, value in values.items()]


def from_field(name: str, path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def from_secret(name: str, secret: KeyReference) -> Object:
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": secret.name, "key": secret.key}}}


def base(
    owner: Owner,
    program: str,
    image: str | None,
    pull_secrets: Sequence[Reference],
    grace_seconds: float,
) -> Object:
    """A pod template that runs `pd-engine PROGRAM`."""
    settings = variables(log_format="json", termination_log="/dev/termination-log")
    container = {
        "name": CONTAINER,
        "image": image,
        "command": ["pd-engine", program],
        "env": [
            # Libraries look the user up by name, and the image may not know the pod's UID.
            *literals({"HOME": "/tmp", "USER": "pdcluster"} | settings),
            from_field("PDCLUSTER_HOST", "status.podIP"),
            from_secret("PDCLUSTER_SECRET", KeyReference(name=owner.secret, key=SECRET_KEY)),
        ],
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    spec = {
        "containers": [container],
        "volumes": [{"name": "tmp", "emptyDir": {}}],
        "imagePullSecrets": [{"name": secret.name} for secret in pull_secrets],
        "terminationGracePeriodSeconds": math.ceil(grace_seconds),
        "automountServiceAccountToken": False,
        # A Service named pdcluster would otherwise set PDCLUSTER_PORT.
        "enableServiceLinks": False,
        # The sandbox is then process 1. The engine, in that place, would ignore any signal that it
        # has no handler for yet, and would have to reap orphans.
        "shareProcessNamespace": True,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    annotations = {"kubectl.kubernetes.io/default-container": CONTAINER}
    return {"metadata": {"labels": {}, "annotations": annotations}, "spec": spec}


def extend(pod: Object, container: Object, **spec: object) -> Object:
    return merge(pod, {"spec": {"containers": [{"name": CONTAINER, **container}], **spec}}, "")


def customize(pod: Object, template: Object, resources: Resources, path: str) -> Object:
    """Applies the user's `template`, and then their `resources`, which win."""
    pod = merge(pod, template, f"{path}.template")
    containers = pod.get("spec", {}).get("containers", [])
    if not any(container["name"] == CONTAINER for container in containers):
        raise TemplateError(f"{path}.template: it must keep the container named {CONTAINER}")
    container = {"resources": resources.model_dump(exclude_defaults=True)}
    return extend(pod, container, tolerations=_tolerations(pod, path))


def _tolerations(pod: Object, path: str) -> list[Object]:
    """Ours come after the template, whose list would replace them, for the taints that it leaves."""
    given = pod["spec"].get("tolerations", [])
    if not isinstance(given, list) or not all(isinstance(item, dict) for item in given):
        raise TemplateError(f"{path}.template.spec.tolerations: {given!r} must be a list of maps")
    keys = [item.get("key") for item in given if item.get("effect") in (None, "", "NoExecute")]
    brief = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": LOST_NODE_SECONDS}
    # A toleration with no key is for every taint.
    taints = [taint for taint in _LOST_NODE_TAINTS if taint not in keys and all(keys)]
    return [*given, *({"key": taint, **brief} for taint in taints)]


def identify(pod: Object, own_labels: Mapping[str, str], key_id: str) -> Object:
    """Sets what the operator finds its pods by, whatever the template said."""
    annotations = {labels.KEY_ID_ANNOTATION: key_id}
    return merge(pod, {"metadata": {"labels": dict(own_labels), "annotations": annotations}}, "")


def has_key(pod: Object, key_id: str) -> bool:
    """One that does not say is taken to have it."""
    annotations = pod["metadata"].get("annotations", {})
    return bool(annotations.get(labels.KEY_ID_ANNOTATION, key_id) == key_id)
