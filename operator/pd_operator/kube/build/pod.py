"""The parts that worker and coordinator pods share. They meet the restricted Pod Security profile."""

import math
from collections.abc import Mapping, Sequence

from pd_operator.api.names import ENGINE_CONTAINER
from pd_operator.api.spec import KeyReference, Reference, Resources
from pd_operator.kube import labels
from pd_operator.kube.build.merge import TemplateError, merge
from pd_operator.kube.build.owner import SECRET_KEY, Owner
from pd_operator.kube.kinds import Object
from pd_operator.plan.environment import variables

LOST_NODE_SECONDS = 30
"""How long a pod tolerates a lost node, in place of Kubernetes's five minutes. For a pod that is
still starting, eviction is the only sign of a dead node, because the pod's status does not change
and the operator does not follow the health of nodes."""

_LOST_NODE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")


def literals(values: Mapping[str, str]) -> list[Object]:
    """Escapes `$`, because the kubelet expands `$(NAME)` and could copy a secret into a value."""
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
        "name": ENGINE_CONTAINER,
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
        # This makes the pause container process 1. As process 1, the engine would ignore any signal
        # that it has no handler for yet, and would have to reap orphans.
        "shareProcessNamespace": True,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    annotations = {"kubectl.kubernetes.io/default-container": ENGINE_CONTAINER}
    return {"metadata": {"labels": {}, "annotations": annotations}, "spec": spec}


def container(pod: Object, name: str) -> Object:
    found: Object = next(each for each in pod["spec"]["containers"] if each["name"] == name)
    return found


def extend(pod: Object, container: Object, **spec: object) -> Object:
    """`container` is merged into the engine's, unless it has a name of its own."""
    return merge(
        pod, {"spec": {"containers": [{"name": ENGINE_CONTAINER, **container}], **spec}}, ""
    )


def customize(
    pod: Object,
    template: Object,
    resources: Resources,
    path: str,
    requests: Mapping[str, str],
    taint: str | None = None,
    computing: str = ENGINE_CONTAINER,
) -> Object:
    """Applies the user's `template`, and then their `resources`, which override it.

    What they leave open is filled in afterwards: `requests`, and a toleration of `taint`. The
    resources go to the container named `computing`.
    """
    pod = with_template(pod, template, path, computing)
    container = {"name": computing, "resources": resources.model_dump(exclude_defaults=True)}
    pod = extend(pod, container, tolerations=_tolerations(pod, path, taint))
    if pod["spec"].get("hostNetwork"):
        # Such a pod would get its node's resolver, which does not know the fleet's Services.
        pod = extend(pod, {}, dnsPolicy=pod["spec"].get("dnsPolicy", "ClusterFirstWithHostNet"))
    return with_requests(pod, computing, requests, path)


def with_template(pod: Object, template: Object, path: str, *needed: str) -> Object:
    """Raises TemplateError if the template removes the engine's container, or a `needed` one."""
    pod = merge(pod, template, f"{path}.template")
    kept = {each["name"] for each in pod.get("spec", {}).get("containers", [])}
    if missing := sorted({ENGINE_CONTAINER, *needed} - kept):
        raise TemplateError(f"{path}.template: it must keep the container named {missing[0]}")
    return pod


def with_requests(pod: Object, name: str, requests: Mapping[str, str], path: str) -> Object:
    """A resource that has a limit gets no request, because Kubernetes then requests the limit."""
    try:
        given = {
            resource
            for holder in (container(pod, name), pod["spec"])
            for resources in [holder.get("resources", {})]
            for resource in resources.get("requests", {}) | resources.get("limits", {})
        }
    except (AttributeError, TypeError):
        raise TemplateError(f"{path}.template: resources must be maps of quantities") from None
    missing = {resource: amount for resource, amount in requests.items() if resource not in given}
    return extend(pod, {"name": name, "resources": {"requests": missing}}) if missing else pod


def _tolerations(pod: Object, path: str, own_taint: str | None) -> list[Object]:
    """Tolerates `own_taint`, and each lost-node taint briefly, unless the template already does.

    This happens after the merge, because a template's list of tolerations replaces the built one.
    """
    given = pod["spec"].get("tolerations", [])
    if not isinstance(given, list) or not all(isinstance(item, dict) for item in given):
        raise TemplateError(f"{path}.template.spec.tolerations: {given!r} must be a list of maps")
    keys = [item.get("key") for item in given if item.get("effect") in (None, "", "NoExecute")]
    brief = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": LOST_NODE_SECONDS}
    # A toleration with no key matches every taint.
    taints = [taint for taint in _LOST_NODE_TAINTS if taint not in keys and all(keys)]
    added = [{"key": taint, **brief} for taint in taints]
    if own_taint and all(item.get("key") != own_taint for item in given):
        added.append({"key": own_taint, "operator": "Exists", "effect": "NoSchedule"})
    return [*given, *added]


def spread(selector: Mapping[str, str]) -> Object:
    """A constraint that prefers a different node for each of the selected pods."""
    return {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": dict(selector)},
    }


def identify(pod: Object, own_labels: Mapping[str, str], key_id: str) -> Object:
    """Sets the labels and the annotation that the operator relies on, overriding the template."""
    annotations = {labels.KEY_ID_ANNOTATION: key_id}
    return merge(pod, {"metadata": {"labels": dict(own_labels), "annotations": annotations}}, "")


def has_key(pod: Object, key_id: str) -> bool:
    """Whether the pod uses this key of the fleet's Secret. A pod with no annotation is assumed to."""
    annotations = pod["metadata"].get("annotations", {})
    return bool(annotations.get(labels.KEY_ID_ANNOTATION, key_id) == key_id)
