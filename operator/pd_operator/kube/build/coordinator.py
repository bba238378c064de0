"""The coordinators' Deployment.

Its revision hashes the spec fields that coordinators depend on, not the built pod, and the template
is written only when the revision changes. So a new operator restarts no coordinator.
"""

from collections.abc import Sequence

from pd_operator.api import names
from pd_operator.api.spec import KeyReference, PDClusterSpec, Reference
from pd_operator.kube import labels
from pd_operator.kube.build import pod
from pd_operator.kube.build.owner import ADMIN_PORT, HTTP_PORT, LINK_PORT, Owner
from pd_operator.kube.kinds import Object
from pd_operator.kube.object_status import deployed_revision
from pd_operator.plan.blueprint import EXIT_SECONDS, digest
from pd_operator.plan.environment import (
    chat_environment,
    coordinator_environment,
    sleep_environment,
    variables,
)

LINGER_SECONDS = 5
"""How long a terminating coordinator keeps accepting, until every node's proxy has dropped it."""

REQUESTS = {"cpu": "100m", "memory": "256Mi"}

_HAS_REPLICA_SET = "deployment.kubernetes.io/revision"
_TENANTS_PATH = "/etc/pdcluster/tenants"
_TLS_PATH = "/etc/pdcluster/tls"


def coordinator_revision(spec: PDClusterSpec, key_id: str) -> str:
    fields = spec.model_dump(
        exclude_defaults=True,
        include={
            "image": True,
            "image_pull_secrets": True,
            "routing": True,
            "rollout": {"restarted_at"},
            "coordinator": {
                "api_key_secret_ref",
                "tls_secret_ref",
                "tenants_secret_ref",
                "keep_alive_seconds",
                "allowed_origins",
                "max_queued_requests",
                "request_log",
                "otlp_endpoint",
                "resources",
                "template",
            },
            "timeouts": {"peer_seconds", "transfer_seconds", "queue_seconds", "drain_seconds"},
        },
    )
    fields["sleep"] = sleep_environment("", spec)
    fields["chat"] = chat_environment(spec.model)
    return digest([{name: value for name, value in fields.items() if value}, key_id], 6)


def wanted_deployment(
    owner: Owner,
    spec: PDClusterSpec,
    pinned_image: str | None,
    key_id: str,
    live: Object | None,
    pods: Sequence[Object],
) -> Object:
    """Returns the fields to set on the `live` Deployment, whose pods are `pods`.

    It raises TemplateError for an invalid template.
    """
    if live:
        # A pause does not hold coordinators that have an old key, because they cannot talk to any
        # new worker.
        held = spec.rollout.paused and all(
            pod.has_key(body, key_id) for body in (live["spec"]["template"], *pods)
        )
        if held or deployed_revision(live) == coordinator_revision(spec, key_id):
            # A Deployment that is paused before it has a ReplicaSet would never start a pod.
            paused = held and _HAS_REPLICA_SET in live["metadata"].get("annotations", {})
            return {
                "metadata": owner.metadata(owner.coordinator, labels.COORDINATOR),
                "spec": {"replicas": spec.coordinator.replicas, "paused": paused or None},
            }
    return coordinator_deployment(owner, spec, pinned_image, key_id)


def coordinator_deployment(
    owner: Owner, spec: PDClusterSpec, pinned_image: str | None, key_id: str
) -> Object:
    """Builds the whole Deployment, or raises TemplateError."""
    metadata = owner.metadata(owner.coordinator, labels.COORDINATOR)
    revision = {names.REVISION_LABEL: coordinator_revision(spec, key_id)}
    template = pod.identify(_pod(owner, spec, pinned_image), metadata["labels"] | revision, key_id)
    return {
        "metadata": metadata,
        "spec": {
            "replicas": spec.coordinator.replicas,
            "paused": None,
            "selector": {"matchLabels": labels.matching(owner.name, labels.COORDINATOR)},
            "strategy": {
                "type": "RollingUpdate",
                "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0},
            },
            "revisionHistoryLimit": 2,
            "template": template,
        },
    }


def _pod(owner: Owner, spec: PDClusterSpec, pinned_image: str | None) -> Object:
    coordinator = spec.coordinator
    grace = LINGER_SECONDS + spec.timeouts.drain_seconds + EXIT_SECONDS
    built = pod.base(
        owner, "coordinator", spec.image or pinned_image, spec.image_pull_secrets, grace
    )
    env = pod.literals(
        coordinator_environment(owner.name, spec)
        | variables(
            listen_host="0.0.0.0",
            port=HTTP_PORT,
            admin_port=ADMIN_PORT,
            link_port=LINK_PORT,
            linger_seconds=LINGER_SECONDS,
            siblings=f"{owner.host(owner.coordinator)}:{ADMIN_PORT}",
        )
    )
    if coordinator.api_key_secret_ref:
        env.append(pod.from_secret("PDCLUSTER_API_KEY", coordinator.api_key_secret_ref))
    container: Object = {
        "env": env,
        "ports": [
            {"name": "http", "containerPort": HTTP_PORT},
            {"name": "admin", "containerPort": ADMIN_PORT},
            {"name": "link", "containerPort": LINK_PORT},
        ],
        "readinessProbe": {
            "httpGet": {"path": "/ready", "port": "admin"},
            "periodSeconds": 2,
            "timeoutSeconds": 5,
        },
        "livenessProbe": {
            "httpGet": {"path": "/admin/fleet", "port": "admin"},
            "timeoutSeconds": 10,
            "failureThreshold": 12,
        },
    }
    needed = {
        "model.chatTemplate": spec.model.chat_template,
        "model.toolFormat": spec.model.tool_format != "Auto",
        "coordinator.tenantsSecretRef": coordinator.tenants_secret_ref,
        "coordinator.tlsSecretRef": coordinator.tls_secret_ref,
        "coordinator.requestLog": coordinator.request_log,
        "coordinator.otlpEndpoint": coordinator.otlp_endpoint,
    }
    if flags := [f"--needs-{field}" for field, is_set in needed.items() if is_set]:
        # An engine that is too old for these fields exits at the flag, and does not ignore them.
        container |= {"args": flags, "terminationMessagePolicy": "FallbackToLogsOnError"}
    spread = pod.spread(labels.matching(owner.name, labels.COORDINATOR))
    spread["matchLabelKeys"] = ["pod-template-hash"]
    built = pod.extend(built, container, topologySpreadConstraints=[spread])
    if coordinator.tenants_secret_ref:
        built = _with_tenants(built, coordinator.tenants_secret_ref)
    if coordinator.tls_secret_ref:
        built = _with_certificate(built, coordinator.tls_secret_ref)
    return pod.customize(
        built, coordinator.template, coordinator.resources, "spec.coordinator", REQUESTS
    )


def _with_tenants(built: Object, secret: KeyReference) -> Object:
    source = {"secretName": secret.name, "items": [{"key": secret.key, "path": "tenants.yaml"}]}
    container = {
        "env": pod.literals(variables(tenants_file=f"{_TENANTS_PATH}/tenants.yaml")),
        "volumeMounts": [{"name": "api-tenants", "mountPath": _TENANTS_PATH, "readOnly": True}],
    }
    return pod.extend(built, container, volumes=[{"name": "api-tenants", "secret": source}])


def _with_certificate(built: Object, secret: Reference) -> Object:
    """The Secret is mounted whole, because the kubelet never updates a `subPath` or a variable."""
    files = variables(tls_cert_file=f"{_TLS_PATH}/tls.crt", tls_key_file=f"{_TLS_PATH}/tls.key")
    mount = {"name": "api-tls", "mountPath": _TLS_PATH, "readOnly": True}
    volume = {"name": "api-tls", "secret": {"secretName": secret.name}}
    container = {"env": pod.literals(files), "volumeMounts": [mount]}
    return pod.extend(built, container, volumes=[volume])
