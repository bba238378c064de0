"""Turns a request's JSON schema and tools into a grammar, and into the calls to look for."""

import json
from dataclasses import dataclass

from pd_engine.api.errors import invalid, too_large
from pd_engine.api.http import limits
from pd_engine.api.request import ChatTool, JsonObject, ToolUse
from pd_engine.api.text.template import ChatTemplate
from pd_engine.api.text.tool_calls import OPENING_TAG, ExpectedCalls

# The layout is fixed, because a model that may add whitespace can do so until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class Constraint:
    grammar: str | None = None
    """The grammar in llguidance's Lark syntax, or None if the model may write anything."""
    param: str = "response_format"
    """The parameter that the error names if the grammar does not compile."""
    expected_calls: ExpectedCalls | None = None


def for_schema(schema: JsonObject | None) -> Constraint:
    if schema is None:
        return Constraint()
    return Constraint(_grammar("response_format", [f"start: {_json_rule(schema)}"]))


def for_chat(
    tools: ToolUse | None, schema: JsonObject | None, template: ChatTemplate
) -> Constraint:
    if tools is None:
        return for_schema(schema)
    names = frozenset(tool.name for tool in tools.allowed)
    # Some templates put XML between Hermes's tags, so the tag alone does not show that it is JSON.
    hermes = OPENING_TAG in template.source and '"arguments"' in template.source.replace("\\", "")
    llama = "<|start_header_id|>" in template.source and not hermes

    start = 'call ("\\n" call)*' if tools.parallel else "call"
    if not tools.required:
        if not (template.takes_tools and (hermes or llama)):
            raise invalid(
                "tool_choice",
                '"auto", the default, needs a model that writes calls as Hermes, Qwen or Llama 3 '
                'do, and this one does not; use "required" or name a function',
            )
        if schema is None:
            return Constraint(expected_calls=ExpectedCalls(names, hermes, tools.parallel))
        start += f" | {_json_rule(schema)}"
    calls = (_call_rule(tool, "parameters" if llama else "arguments") for tool in tools.allowed)
    grammar = _grammar("tools", [f"start: {start}", "call: " + " | ".join(calls)])
    return Constraint(grammar, "tools", ExpectedCalls(names, tagged=False, parallel=tools.parallel))


def _call_rule(tool: ChatTool, key: str) -> str:
    # llguidance's lexer never backtracks. So the start of a call is split into the same lexemes as
    # JSON is, which keeps a call and a JSON answer both possible for as long as they look alike.
    head = ["{", '"name"', ": ", _quoted(tool.name), ", ", _quoted(key), ": "]
    arguments = _json_rule({**(tool.parameters or _NO_ARGUMENTS), "type": "object"})
    return " ".join([*map(_quoted, head), arguments, '"}"'])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_rule(schema: JsonObject) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT}, separators=(",", ":"))


def _grammar(param: str, rules: list[str]) -> str:
    grammar = "\n".join(rules)
    if len(grammar) > limits.SCHEMA_BYTES:
        raise too_large(param, f"the schemas take more than {limits.SCHEMA_BYTES} bytes")
    return grammar
