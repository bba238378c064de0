"""The grammar of tool calls, in any of the formats of text/formats.py."""

import json

from pd_engine.api.errors import excerpt, invalid
from pd_engine.api.grammar.lark import LarkWriter
from pd_engine.api.request import ChatTool, JsonObject, ToolUse
from pd_engine.api.text.argument_types import ANNOTATIONS, argument_types
from pd_engine.api.text.formats import ArgumentTags, ToolFormat, as_json

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_ANY_ARGUMENTS = {"type": "object"}
_LISTING_KEYWORDS = ANNOTATIONS | {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
}


def calls_after_trigger(lark: LarkWriter, format: ToolFormat, use: ToolUse, *, loose: bool) -> str:
    """The calls of one turn, from just after the format's trigger.

    With `loose`, the arguments of tools that are not strict need not follow their schemas.
    """
    call = lark.either(_call(lark, format, tool, loose) for tool in use.allowed)
    first = lark.markup((format.opening + format.head).removeprefix(format.trigger))
    more = f"({lark.markup(format.separator + format.head)} {call})*"
    more *= use.parallel and format.parallel
    silent = lark.optional_token(format.silent_marks)
    return f"{silent} {first} {call} {more} {lark.markup(format.closing)} {silent}"


def _call(lark: LarkWriter, format: ToolFormat, tool: ChatTool, loose: bool) -> str:
    enforced = tool.strict or not loose
    before, after = format.around_arguments(tool.name)
    if not format.neck:
        # The start of a call is split into the same lexemes as JSON is, which keeps a call and an
        # answer in JSON both possible for as long as they look alike.
        parts = ["{", '"name"', ": ", as_json(tool.name), ", ", as_json(format.arguments_key), ": "]
        start = " ".join(map(as_json, parts))
    elif format.id_mark:
        id = f"({lark.markup(format.id_mark)} /{format.id_pattern}/)?"
        start = f"{as_json(tool.name)} {id} {lark.markup(format.neck)}"
    else:
        start = lark.markup(before)
    if format.tags:
        arguments = _tagged_arguments(lark, format.tags, tool, enforced)
    else:
        schema = {**(tool.parameters or _NO_ARGUMENTS), "type": "object"}
        arguments = lark.json(schema if enforced else _ANY_ARGUMENTS, lenient=not tool.strict)
    return lark.rule(f"{start} {arguments} {lark.markup(after)}")


def _tagged_arguments(lark: LarkWriter, tags: ArgumentTags, tool: ChatTool, enforced: bool) -> str:
    """The arguments in the schema's order. Such a format has no way to say more about the whole."""
    schema = tool.parameters or {}
    properties, required = schema.get("properties", {}), schema.get("required", [])
    closing = tags.closing.strip()
    any_value = f"{lark.text_until(closing)} {lark.markup(tags.closing.partition(closing)[2])}"
    listed = isinstance(properties, dict) and isinstance(required, list)
    listed = listed and all(isinstance(name, str) and name in properties for name in required)
    listed = listed and all(name == name.strip() and not {*name} & {*"<>"} for name in properties)
    if tool.strict and not (listed and schema.keys() <= _LISTING_KEYWORDS):
        raise invalid(
            "tools",
            f"this model writes each argument in a tag, so the schema of {excerpt(tool.name)!r} can "
            'be strict only if it is a plain list of "properties"',
        )
    if not listed or (tool.parameters and "properties" not in schema and not tool.strict):
        name = "/[^<>\\n]+/"
        return f"({lark.markup(tags.opening)} {name} {lark.markup(tags.middle)} {any_value})*"
    arguments, needed = [], set(required)
    for name, kind in argument_types(schema).items():
        if kind.free or not enforced:
            value = any_value
        elif kind.choices:
            spellings = ("null" if choice is None else choice for choice in kind.choices)
            value = lark.either(lark.markup(spelling + tags.closing) for spelling in spellings)
        else:
            value = lark.json(_standing_alone(properties[name], schema), lenient=not tool.strict)
            value += f" {lark.markup(tags.closing)}"
        argument = lark.rule(f"{lark.markup(tags.opening + name + tags.middle)} {value}")
        arguments.append(argument if name in needed else f"{argument}?")
    return " ".join(arguments)


def _standing_alone(part: JsonObject, whole: JsonObject) -> JsonObject:
    """A part of a schema, with the whole beside it if it has references."""
    if '"$ref": "#' not in json.dumps(part):
        return part
    written = json.dumps({"allOf": [part], "$defs": {"whole": whole}})
    alone: JsonObject = json.loads(written.replace('"$ref": "#', '"$ref": "#/$defs/whole'))
    return alone
