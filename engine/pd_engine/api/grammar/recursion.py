"""Finds JSON schemas that no finite value can follow, because they require themselves.

llguidance compiles such a schema, and an answer then opens objects until its tokens run out.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

_STRING_OR_SCHEMA = re.compile(r'"(?:[^"\\\n]|\\.)*+"|%json\s*')


def schemas_in(grammar: str) -> Iterator[Any]:
    """The JSON schemas of a grammar in llguidance's Lark syntax."""
    decoder, position = json.JSONDecoder(), 0
    while found := _STRING_OR_SCHEMA.search(grammar, position):
        position = found.end()
        if found[0].startswith("%"):
            with suppress(ValueError, RecursionError):
                schema, position = decoder.raw_decode(grammar, position)
                yield schema


def is_endless(schema: Any) -> bool:
    """False unless it is certain: whatever this does not understand is taken to end."""
    search = _Search(schema)
    while True:
        known, search.tried = len(search.finite), set()
        try:
            if search.can_end(schema):
                return False
        except RecursionError:
            return False
        if len(search.finite) == known:
            return True


class _Search:
    """Each round follows a reference at most once, and keeps those that were found to end."""

    def __init__(self, root: Any) -> None:
        self.finite: set[str] = set()
        self.tried: set[str] = set()
        self._root = root

    def can_end(self, schema: Any) -> bool:
        if not isinstance(schema, dict):
            return True
        kinds = schema.get("type")
        needed = list(_listed(schema.get("allOf")))
        properties = schema.get("properties")
        if kinds in ("object", ["object"]) and isinstance(properties, dict):
            required = (name for name in _listed(schema.get("required")) if isinstance(name, str))
            needed += map(properties.get, required)
        if kinds in ("array", ["array"]) and schema.get("minItems"):
            needed += _listed(schema.get("prefixItems"))[:1] or [schema.get("items")]
        choices = filter(None, (_listed(schema.get(key)) for key in ("anyOf", "oneOf")))
        return (
            self._reference_can_end(schema.get("$ref"))
            and all(map(self.can_end, needed))
            and all(any(map(self.can_end, options)) for options in choices)
        )

    def _reference_can_end(self, reference: object) -> bool:
        if not isinstance(reference, str) or reference in self.finite:
            return True
        if reference not in self.tried:
            self.tried.add(reference)
            if self.can_end(self._target(reference)):
                self.finite.add(reference)
        return reference in self.finite

    def _target(self, reference: str) -> Any:
        start, *steps = unquote(reference).split("/")
        target = self._root if start == "#" else None
        for step in steps:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target.get(name) if isinstance(target, dict) else None
        return target


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
