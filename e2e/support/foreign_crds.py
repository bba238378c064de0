"""Minimal CRDs for other projects' kinds, written from the fields that their references document.

They have only the fields that pdcluster and its examples use. No controller acts on them.
"""

import json
from contextlib import contextmanager

from e2e.support.cluster import run
from pd_operator.kube import kinds
from pd_operator.kube.kinds import Kind

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def fields(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def listed(item):
    return {"type": "array", "items": item}


def choice(*words):
    return TEXT | {"enum": list(words)}


INFERENCE_POOL = Kind("inference.networking.k8s.io/v1", "InferencePool", "inferencepools")
HTTP_ROUTE = Kind("gateway.networking.k8s.io/v1", "HTTPRoute", "httproutes")

_PORT = fields("number", number=NUMBER)
_MATCH = fields(
    path=fields(type=choice("Exact", "PathPrefix"), value=TEXT),
    headers=listed(fields("name", "value", type=choice("Exact"), name=TEXT, value=TEXT)),
)
_BACKEND = fields("name", group=TEXT, kind=TEXT, name=TEXT, port=NUMBER, weight=NUMBER)
_SPECS = {
    kinds.KUEUE_WORKLOAD: fields(),
    kinds.VOLCANO_GROUP: fields(minMember=NUMBER, queue=TEXT, priorityClassName=TEXT),
    kinds.COSCHEDULING_GROUP: fields(minMember=NUMBER | {"minimum": 1}),
    INFERENCE_POOL: fields(
        "selector",
        "targetPorts",
        "endpointPickerRef",
        selector=fields(
            "matchLabels", matchLabels={"type": "object", "additionalProperties": TEXT}
        ),
        targetPorts=listed(_PORT),
        endpointPickerRef=fields(
            "name", "port", name=TEXT, port=_PORT, failureMode=choice("FailOpen", "FailClose")
        ),
    ),
    HTTP_ROUTE: fields(
        parentRefs=listed(fields("name", name=TEXT)),
        rules=listed(
            fields(
                matches=listed(_MATCH), backendRefs=listed(_BACKEND), timeouts=fields(request=TEXT)
            )
        ),
    ),
}


@contextmanager
def installed(kind):
    name = f"{kind.plural}.{kind.group}"
    schema = {"openAPIV3Schema": fields(spec=_SPECS[kind])}
    crd = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": name,
            "annotations": {"api-approved.kubernetes.io": "unapproved, test"},
        },
        "spec": {
            "group": kind.group,
            "scope": "Namespaced",
            "names": {"kind": kind.name, "plural": kind.plural},
            "versions": [{"name": kind.version, "served": True, "storage": True, "schema": schema}],
        },
    }
    run("kubectl", "create", "--filename=-", stdin=json.dumps(crd))
    try:
        run("kubectl", "wait", "--for=condition=Established", f"crd/{name}")
        yield
    finally:
        run("kubectl", "delete", "crd", name, "--wait=false")
