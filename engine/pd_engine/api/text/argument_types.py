"""Says what an argument is, for the formats that write strings without quotes.

There `7` may be a number or a string, and only the tool's schema tells which. The parser and the
grammar both ask here, so that whatever the grammar allows is parsed as a value that fits.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec

from pd_engine.api.request import JsonObject

_TYPES: dict[type, str] = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_ANY = frozenset(_TYPES.values())
_PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}
_MOST_STEPS = 16_384

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
)
"""Keywords that constrain nothing."""


@dataclass(frozen=True, slots=True)
class ArgumentType:
    types: frozenset[str] = _ANY
    free: bool = True
    """Whether every string is valid."""
    choices: tuple[str | None, ...] = ()
    """The valid values, if the schema lists them and they are all strings or null."""

    def to_json(self, text: str) -> str:
        spelled = _PYTHON_SPELLINGS.get(text.strip(), text.strip())
        try:
            kind = _TYPES[type(msgspec.json.decode(spelled))]
        except (msgspec.DecodeError, RecursionError):
            kind = ""
        # Only a string with a pattern or the like is ever quoted, since its grammar is JSON's.
        unquoted = kind == "string" and (self.free or self.choices)
        if kind in self.types and not unquoted and text not in self.choices:
            return spelled
        return json.dumps(text, ensure_ascii=False)


def argument_types(parameters: JsonObject | None) -> dict[str, ArgumentType]:
    if not (parameters and isinstance(properties := parameters.get("properties"), dict)):
        return {}
    # References can form a circle, or lead every argument to one long list of values.
    steps = iter(range(min(4 * len(msgspec.json.encode(parameters)), _MOST_STEPS)))
    return {name: _argument_type(schema, parameters, steps) for name, schema in properties.items()}


def _argument_type(
    own_schema: object, parameters: JsonObject, steps: Iterator[int]
) -> ArgumentType:
    """Once `steps` has run out, an argument is taken to be any JSON, which is never wrong."""
    types: set[str] = set()
    choices: list[object] = []
    free, only_choices = False, True
    waiting: list[Any] = [own_schema]
    while waiting:
        schema = waiting.pop()
        if next(islice(steps, _size(schema), None), None) is None:
            return ArgumentType(free=False)
        keywords = schema.keys() - ANNOTATIONS if isinstance(schema, dict) else set()
        if keywords == {"$ref"} and (target := _definition(parameters, schema["$ref"])):
            waiting.append(target)
        elif keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
            waiting += schema["anyOf"]
        else:
            own_types, listed = _own_types(schema) if keywords else (_ANY, None)
            types |= own_types
            choices += listed or []
            free |= "string" in own_types and keywords <= {"type"}
            only_choices &= listed is not None and keywords <= {"type", "enum", "const"}
    strings = tuple(choice for choice in choices if choice is None or isinstance(choice, str))
    listed_strings = only_choices and len(strings) == len(choices)
    return ArgumentType(frozenset(types), free, strings if listed_strings else ())


def _size(schema: object) -> int:
    if not isinstance(schema, dict):
        return 0
    entries = sum(len(value) if isinstance(value, list) else 1 for value in schema.values())
    reference = schema.get("$ref")
    return entries + (len(reference) // 16 if isinstance(reference, str) else 0)


def _own_types(schema: JsonObject) -> tuple[frozenset[str], list[object] | None]:
    """Returns the types that a schema allows, and its values if it lists them."""
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    types = frozenset("number" if name == "integer" else str(name) for name in names) & _ANY or _ANY
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(listed, list):
        return types, [None] if types == {"null"} else None
    listed = [value for value in listed if _TYPES[type(value)] in types]
    return frozenset(_TYPES[type(value)] for value in listed), listed


def _definition(parameters: JsonObject, reference: object) -> object:
    match reference.split("/") if isinstance(reference, str) else None:
        case ["#", "$defs" | "definitions" as section, name]:
            definitions = parameters.get(section)
            return definitions.get(name) if isinstance(definitions, dict) else None
    return None
