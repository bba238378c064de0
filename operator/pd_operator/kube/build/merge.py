"""Merges a user's pod template into a built one, as `kubectl patch` would.

Maps merge, `null` deletes, and the lists that Kubernetes merges by a key do so here. Any other list
replaces the built one. `$patch: replace` and `$patch: delete` work on maps and on keyed items.
"""

from typing import Any

from pd_operator.kube.kinds import Object

MERGE_KEYS = {
    "containers": "name",
    "env": "name",
    "hostAliases": "ip",
    "imagePullSecrets": "name",
    "initContainers": "name",
    "ports": "containerPort",
    "resourceClaims": "name",
    "schedulingGates": "name",
    "topologySpreadConstraints": "topologyKey",
    "volumeDevices": "devicePath",
    "volumeMounts": "mountPath",
    "volumes": "name",
}


class TemplateError(Exception):
    """A user's pod template has the wrong shape. The CRD's schema does not check templates."""


def merge(base: Object, patch: Object, path: str) -> Object:
    """Returns a new map and changes neither argument. `path` names the patch in error messages."""
    merged = {} if patch.get("$patch") == "replace" else dict(base)
    for field, value in patch.items():
        present, where = merged.get(field), f"{path}.{field}"
        if field == "$patch":
            continue
        if value is None or (isinstance(value, dict) and value.get("$patch") == "delete"):
            merged.pop(field, None)
        elif isinstance(built := base.get(field), dict | list) and type(value) is not type(built):
            shape = "a map" if isinstance(built, dict) else "a list"
            raise TemplateError(f"{where}: {value!r} must be {shape}")
        elif isinstance(value, dict):
            merged[field] = merge(present if isinstance(present, dict) else {}, value, where)
        elif isinstance(value, list) and field in MERGE_KEYS:
            items = present if isinstance(present, list) else []
            merged[field] = _merge_items(items, value, field, where)
        else:
            merged[field] = value
    return merged


def _merge_items(base: list[Object], patch: list[Any], field: str, path: str) -> list[Object]:
    key = MERGE_KEYS[field]
    replace = {"$patch": "replace"}
    items = {} if replace in patch else {item[key]: item for item in base}
    for index, item in enumerate(patch):
        if item == replace:
            continue
        if not isinstance(item, dict) or not isinstance(item.get(key), str | int):
            raise TemplateError(f"{path}[{index}]: needs a {key}, by which the list is merged")
        if item.get("$patch") == "delete":
            items.pop(item[key], None)
            continue
        # A volume or a variable has exactly one source, so a new one takes the place of the old.
        present = items.get(item[key], {})
        if field in ("env", "volumes"):
            present = {name: value for name, value in present.items() if name in item}
        items[item[key]] = merge(present, item, f"{path}[{index}]")
    return list(items.values())
