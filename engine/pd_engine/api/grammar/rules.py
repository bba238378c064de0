"""Turns `response_format`, `tools` and `tool_choice` into a grammar, and the calls to look for."""

import json
from dataclasses import dataclass
from typing import Any

from pd_engine.api.dialects.openai import ChatBody, FunctionDefinition, NamedTool, ResponseFormat
from pd_engine.api.errors import excerpt, invalid, too_large
from pd_engine.api.http import limits
from pd_engine.api.text.template import ChatTemplate
from pd_engine.api.text.tool_calls import OPENING_TAG, Calling

# Free whitespace lets a model pad an answer until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class Constraint:
    grammar: str | None = None
    """In llguidance's Lark dialect."""
    param: str = "response_format"
    """What to blame if the grammar does not compile."""
    calling: Calling | None = None


def for_format(response_format: ResponseFormat | None) -> Constraint:
    answer = _answer_rule(response_format)
    return Constraint(_grammar("response_format", [f"start: {answer}"])) if answer else Constraint()


def for_chat(chat: ChatBody, template: ChatTemplate) -> Constraint:
    functions = _offered(chat)
    if not functions:
        return for_format(chat.response_format)
    names = frozenset(function.name for function in functions)
    parallel = chat.parallel_tool_calls and not isinstance(chat.tool_choice, NamedTool)
    # Some templates use Hermes's tags around XML, not JSON.
    hermes = OPENING_TAG in template.source and '"arguments"' in template.source.replace("\\", "")
    llama = "<|start_header_id|>" in template.source and not hermes

    start = 'call ("\\n" call)*' if parallel else "call"
    if chat.tool_choice == "auto":
        if not (template.takes_tools and (hermes or llama)):
            raise invalid(
                "tool_choice",
                '"auto", the default, needs a model that writes calls as Hermes, Qwen or Llama 3 '
                'do, and this one does not; use "required" or name a function',
            )
        answer = _answer_rule(chat.response_format)
        if not answer:
            return Constraint(calling=Calling(names, hermes, parallel))
        start += f" | {answer}"
    calls = (_call_rule(function, "parameters" if llama else "arguments") for function in functions)
    grammar = _grammar("tools", [f"start: {start}", "call: " + " | ".join(calls)])
    return Constraint(grammar, "tools", Calling(names, False, parallel))


def _offered(chat: ChatBody) -> list[FunctionDefinition]:
    functions = [tool.function for tool in chat.tools]
    if isinstance(chat.tool_choice, NamedTool):
        name = chat.tool_choice.function.name
        functions = [function for function in functions if function.name == name]
        if not functions:
            raise invalid("tool_choice", f"{excerpt(name)!r} is not among the tools")
    elif chat.tool_choice == "required" and not functions:
        raise invalid("tool_choice", '"required" needs tools')
    return [] if chat.tool_choice == "none" else functions


def _answer_rule(response_format: ResponseFormat | None) -> str | None:
    if response_format is None or response_format.type == "text":
        return None
    if response_format.type == "json_object":
        return _json_rule({"type": "object"})
    if response_format.json_schema is None:
        raise invalid("response_format.json_schema", 'is required when type is "json_schema"')
    return _json_rule(response_format.json_schema.schema_)


def _call_rule(function: FunctionDefinition, key: str) -> str:
    # llguidance's lexer never backtracks. Cut where JSON is, a call can compete with a JSON answer.
    head = ["{", '"name"', ": ", _quoted(function.name), ", ", _quoted(key), ": "]
    arguments = _json_rule({**(function.parameters or _NO_ARGUMENTS), "type": "object"})
    return " ".join([*map(_quoted, head), arguments, '"}"'])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_rule(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT}, separators=(",", ":"))


def _grammar(param: str, rules: list[str]) -> str:
    grammar = "\n".join(rules)
    if len(grammar) > limits.SCHEMA_BYTES:
        raise too_large(param, f"the schemas take more than {limits.SCHEMA_BYTES} bytes")
    return grammar
