"""Checks a spec's pod templates with no cluster, against the Kubernetes client's own models.

On a cluster the API server does this, with the fields of its own version, when it is given a pod.
"""

import difflib
import re
from collections.abc import Iterator

from kubernetes.client import models

from pd_operator.api.names import ROLES
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import PDClusterStatus
from pd_operator.kube.build.coordinator import coordinator_deployment
from pd_operator.kube.build.merge import TemplateError
from pd_operator.kube.build.owner import Owner
from pd_operator.kube.build.worker import worker_pods
from pd_operator.plan.actions import CreateWorker
from pd_operator.plan.blueprint import Blueprint

_PLAIN = {"str": (str, "a string"), "int": (int, "a whole number"), "bool": (bool, "true or false")}
_QUANTITIES = ("requests", "limits", "overhead", "sizeLimit", "divisor")
"""The models call these strings, but a number is a quantity too."""


def template_faults(spec: PDClusterSpec) -> list[str]:
    templates: dict[str, object] = {role: spec.pool(role).template for role in ROLES}
    templates["coordinator"] = spec.coordinator.template
    faults = [
        fault
        for name, template in templates.items()
        for fault in _faults(template, "V1PodTemplateSpec", f"spec.{name}.template")
    ]
    return faults or _merge_faults(spec)


def _merge_faults(spec: PDClusterSpec) -> list[str]:
    owner = Owner("default", "any", "")
    try:
        coordinator_deployment(owner, spec, None, "")
        for role in ROLES:
            blueprint = Blueprint.of(spec, role, PDClusterStatus())
            worker_pods(owner, CreateWorker("any", "any", blueprint), "")
    except TemplateError as error:
        return [str(error)]
    return []


def _faults(value: object, kind: str, path: str) -> Iterator[str]:
    """`kind` is a type as the models write it, such as `List[V1Container]`."""
    if value is None:
        return
    if kind in _PLAIN:
        expected, words = _PLAIN[kind]
        if type(value) is not expected:
            yield f"{path}: {value!r:.60} is not {words}"
    elif items := re.fullmatch(r"List\[(.+)\]", kind):
        if not isinstance(value, list):
            yield f"{path}: {value!r:.60} is not a list"
            return
        for index, item in enumerate(value):
            yield from _faults(item, items[1], f"{path}[{index}]")
    elif kind.startswith("Dict[") or hasattr(models, kind):
        if not isinstance(value, dict):
            yield f"{path}: {value!r:.60} is not a mapping"
            return
        for field, inner in value.items():
            if field != "$patch":
                yield from _field_faults(str(field), inner, kind, f"{path}.{field}")


def _field_faults(field: str, value: object, parent: str, path: str) -> Iterator[str]:
    if entries := re.fullmatch(r"Dict\[str, (.+)\]", parent):
        yield from _faults(value, entries[1], path)
        return
    model = getattr(models, parent)
    kinds = {alias: model.openapi_types[name] for name, alias in model.attribute_map.items()}
    if field not in kinds:
        guess = difflib.get_close_matches(field[:100], kinds, n=1)
        yield f"{path}: unknown field" + (f"; did you mean {guess[0]}?" if guess else "")
    elif field not in _QUANTITIES:
        yield from _faults(value, kinds[field], path)
