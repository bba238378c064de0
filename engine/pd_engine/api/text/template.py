"""Renders a model's chat template as transformers does, in Jinja's sandbox.

A template comes with the model, so it is trusted no more than a request is. It is given only plain
JSON values, in the layout that transformers defines for messages and tools.
"""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec.structs import asdict

from pd_engine.api.errors import excerpt, invalid, too_large
from pd_engine.api.http import limits
from pd_engine.api.request import ChatMessage, ChatTool, ChatToolCall, Conversation

_CUT_MARK = "PDCLUSTER0CONTINUES0HERE"
"""Is added to a message that is to be continued, to show where to cut the rendered text."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _sandbox() -> jinja2.Environment:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _tojson
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox


def _call(call: ChatToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _tool(tool: ChatTool) -> dict[str, Any]:
    function = {name: value for name, value in asdict(tool).items() if value is not None}
    return {"type": "function", "function": function}


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        """Raises `jinja2.TemplateError` if `source` is not a template."""
        sandbox = _sandbox()
        tree = sandbox.parse(source)
        self.source = source
        self.takes_tools = "tools" in meta.find_undeclared_variables(tree)
        self._knows_developer = any(n.value == "developer" for n in tree.find_all(nodes.Const))
        self._template = sandbox.from_string(source)
        self._special_tokens = special_tokens

    def render(self, chat: Conversation) -> str:
        if chat.continue_final_message and chat.add_generation_prompt:
            raise invalid("continue_final_message", "cannot be set with add_generation_prompt")
        messages = [self._message(message) for message in chat.messages]
        if chat.continue_final_message:
            messages[-1]["content"] += _CUT_MARK
        opens_turn = not chat.continue_final_message and chat.add_generation_prompt is not False
        effort = {"reasoning_effort": chat.reasoning_effort} if chat.reasoning_effort else {}
        text = self._run(
            {"documents": None, **self._special_tokens, **effort, **chat.template_variables}
            | {
                "messages": messages,
                "tools": [_tool(tool) for tool in chat.tools] or None,
                "add_generation_prompt": opens_turn,
            }
        )
        if not chat.continue_final_message:
            return text
        if _CUT_MARK not in text:
            raise invalid("continue_final_message", "the chat template drops the last message")
        return text[: text.rindex(_CUT_MARK)]

    def _message(self, message: ChatMessage) -> dict[str, Any]:
        plain = {name: value for name, value in asdict(message).items() if isinstance(value, str)}
        if message.role == "developer" and not self._knows_developer:
            plain["role"] = "system"
        calls = [_call(call) for call in message.tool_calls]
        return {**plain, "tool_calls": calls} if calls else plain

    def _run(self, variables: dict[str, Any]) -> str:
        parts, length = [], 0
        try:
            for part in self._template.generate(variables):
                parts.append(part)
                length += len(part)
                if length > limits.RENDERED_CHARACTERS:
                    break
            else:
                return "".join(parts)
        except Exception as error:  # A template can raise whatever Python's operators can.
            reason = excerpt(str(error), 300)
            raise invalid("messages", f"the model's chat template refused them: {reason}") from None
        raise too_large("messages", f"they render to over {limits.RENDERED_CHARACTERS} characters")
