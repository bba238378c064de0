"""Reads the tenants file.

Any text in the file may be a key that has slipped out of place. So an error gives a line number and
names a field, and never repeats what the file says. For the same reason the YAML library's own
messages are not used.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from pd_engine.api.http import limits
from pd_engine.protocol.tenant import Tenant

Number = TypeVar("Number", int, float)

_FIELDS = ("name", "key", "weight", "priority", "maxConcurrentRequests")
_NULLS = ("", "~", "null", "Null", "NULL")
_EXAMPLE = '`- {name: search, key: "..."}`'
_LEAST_WEIGHT, _MOST_WEIGHT = 0.001, 1_000_000


class TenantsError(Exception):
    """Its message is safe to log."""


def read(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            text = file.read(limits.TENANTS_FILE_BYTES + 1)
    except OSError as error:
        raise TenantsError(f"it cannot be read: {error.strerror}") from None
    if len(text) > limits.TENANTS_FILE_BYTES:
        raise TenantsError(f"it is larger than {limits.TENANTS_FILE_BYTES} bytes")
    return text


def parse(text: bytes) -> dict[str, Tenant]:
    """Returns the tenants by key."""
    entries = _compose(text)
    if entries is None:
        raise TenantsError("it is empty; to let nobody in, write `[]`")
    if not isinstance(entries, SequenceNode):
        raise _at(entries, f"it should be a list, with entries such as {_EXAMPLE}")
    if len(entries.value) > limits.TENANTS:
        raise TenantsError(f"it lists more than {limits.TENANTS} tenants")
    by_key: dict[str, Tenant] = {}
    lines: dict[tuple[str, str], int] = {}

    def once(what: str, value: str, node: Node) -> None:
        if (what, value) in lines:
            raise _at(node, f"line {lines[what, value]} already has this {what}")
        lines[what, value] = node.start_mark.line + 1

    for entry in entries.value:
        fields = _fields(entry)
        tenant = _tenant(fields)
        once("name", tenant.name, fields["name"])
        for node in _key_nodes(fields["key"]):
            key = _text(node, "key", limits.KEY_CHARACTERS)
            if " " in key:
                raise _at(node, "key should have no spaces")
            once("key", key, node)
            by_key[key] = tenant
    return by_key


def with_shares(by_key: dict[str, Tenant]) -> dict[str, Tenant]:
    total = sum(tenant.weight for tenant in set(by_key.values()))
    return {key: replace(tenant, share=tenant.weight / total) for key, tenant in by_key.items()}


def _compose(text: bytes) -> Node | None:
    """Nodes keep their lines, and leave a key such as 0123 or `no` as the text that it is."""
    try:
        node: Node | None = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        # An unclosed bracket or quote is noticed later, and then the context says where it began.
        marks = (error.context_mark, error.problem_mark)
        places = [f"line {mark.line + 1}, column {mark.column + 1}" for mark in marks if mark]
        where = " to ".join(dict.fromkeys(places))
        raise TenantsError(f"{where}: this is not one valid YAML document") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise TenantsError("it is not UTF-8 text, or has a character that YAML forbids") from None
    except RecursionError:
        raise TenantsError("it is nested too deeply") from None
    return node


def _fields(entry: Node) -> dict[str, Node]:
    """Leaves out the fields that are null."""
    if not isinstance(entry, MappingNode):
        raise _at(entry, f"an entry should look like {_EXAMPLE}")
    given: dict[str, Node] = {}
    for name, value in entry.value:
        if name.value not in _FIELDS:
            column, known = name.start_mark.column + 1, ", ".join(_FIELDS)
            raise _at(name, f"the field at column {column} is not one of {known}")
        if name.value in given:
            raise _at(name, f"{name.value} is given twice; does a `-` belong before an entry?")
        given[name.value] = value
    fields = {name: value for name, value in given.items() if not _is_null(value)}
    for name in ("name", "key"):
        if name not in fields:
            raise _at(entry, f"{name} is required; put quotes around one that starts with a symbol")
    return fields


def _is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and node.style is None and node.value in _NULLS


def _tenant(fields: dict[str, Node]) -> Tenant:
    def number(name: str, kind: Callable[[str], Number], low: Number, high: int) -> Number | None:
        if (node := fields.get(name)) is None:
            return None
        try:
            if isinstance(node, ScalarNode) and low <= (value := kind(node.value)) <= high:
                return value
        except ValueError:
            pass
        what = "a whole number" if kind is int else "a number"
        raise _at(node, f"{name} should be {what} from {low} to {high}")

    return Tenant(
        _text(fields["name"], "name", limits.TENANT_NAME_CHARACTERS),
        number("weight", float, _LEAST_WEIGHT, _MOST_WEIGHT) or 1,
        number("priority", int, -limits.PRIORITY, limits.PRIORITY) or 0,
        number("maxConcurrentRequests", int, 0, limits.PRIORITY),
    )


def _key_nodes(node: Node) -> list[Node]:
    """A tenant may have several keys, so that one can be replaced without a moment of refusals."""
    nodes: list[Node] = node.value if isinstance(node, SequenceNode) else [node]
    if not 1 <= len(nodes) <= limits.TENANT_KEYS:
        raise _at(node, f"key should be one key, or a list of 1 to {limits.TENANT_KEYS}")
    return nodes


def _text(node: Node, field: str, longest: int) -> str:
    is_text = isinstance(node, ScalarNode) and node.tag == yaml.BaseLoader.DEFAULT_SCALAR_TAG
    text: str = node.value.strip() if is_text and not _is_null(node) else ""
    if not (0 < len(text) <= longest and text.isprintable()):
        raise _at(node, f"{field} should be text of 1 to {longest} printable characters")
    return text


def _at(node: Node, message: str) -> TenantsError:
    return TenantsError(f"line {node.start_mark.line + 1}: {message}")
