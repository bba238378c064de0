"""Renders a conversation with a model's chat template, and knows the formats that the template uses.

The template is given only plain JSON values, in the layout that transformers defines for messages
and tools.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import jinja2
from msgspec.structs import asdict, replace

from pd_engine.api.errors import excerpt, invalid, too_large
from pd_engine.api.request import ChatMessage, ChatTool, ChatToolCall, Conversation
from pd_engine.api.text import history, tool_prompt
from pd_engine.api.text.abilities import find_abilities, find_tool_format
from pd_engine.api.text.formats import (
    HARMONY,
    HARMONY_REASONING,
    PLAIN,
    REASONING_FORMATS,
    TOOL_FORMATS,
    ReasoningFormat,
)
from pd_engine.api.text.reasoning import ExpectedReasoning, Start
from pd_engine.api.text.sandbox import LimitExceeded, SandboxedTemplate
from pd_engine.protocol.errors import Cause, FatalError

_CUT_MARK = "PDCLUSTER0CONTINUES0HERE"
"""Is added to a message that is to be continued, to show where to cut the rendered text."""
_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True, slots=True)
class ChatSettings:
    """`spec.model`'s `chatTemplate`, `toolFormat` and `reasoningFormat`."""

    template: str = ""
    tool_format: str = "Auto"
    reasoning_format: str = "Auto"

    def check(self) -> None:
        """A coordinator that could not serve chats must not start, so that the old ones stay."""
        for field, name, known in (
            ("toolFormat", self.tool_format, TOOL_FORMATS),
            ("reasoningFormat", self.reasoning_format, REASONING_FORMATS),
        ):
            if name not in (names := ["Auto", "None", *known]):
                message = f"spec.model.{field}: this engine has no {name!r}; use {', '.join(names)}"
                raise FatalError(Cause.INVALID_SETTINGS, message)
        try:
            SandboxedTemplate(self.template)
        except (jinja2.TemplateError, RecursionError) as error:
            message = f"spec.model.chatTemplate is not a Jinja template: {error}"
            raise FatalError(Cause.INVALID_SETTINGS, message) from None


AS_THE_MODEL_SAYS = ChatSettings()


class ToolSupport(Enum):
    """How a model comes to call tools by its own choice."""

    TEMPLATE = auto()
    """Its template describes them, in a format that we know."""
    PROMPT = auto()
    """Its template knows no tools, so we describe them in the system prompt."""
    UNKNOWN = auto()
    """Its template describes them in a format that we cannot parse."""
    OFF = auto()


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], settings: ChatSettings) -> None:
        """Raises `jinja2.TemplateError` if `source` is not a template."""
        self.source = source
        self._template = SandboxedTemplate(source)
        self._special_tokens = special_tokens
        self._no_tools: list[object] | None = None
        question = [ChatMessage(role="user", content="?")]
        if not self._try(question, []):
            self._no_tools = []  # A template that is meant for tools may go through them untested.

        takes_tools = "tools" in self._template.variables
        known = TOOL_FORMATS.get(settings.tool_format) or find_tool_format(source, self._try)
        self._abilities = find_abilities(self._try, known, takes_tools)
        if settings.tool_format == "None":
            self.tool_support = ToolSupport.OFF
        elif not takes_tools:
            self.tool_support = ToolSupport.PROMPT
        else:
            self.tool_support = ToolSupport.TEMPLATE if known else ToolSupport.UNKNOWN
        prompted = self.tool_support is ToolSupport.PROMPT
        self.tool_format = known or (TOOL_FORMATS["Hermes"] if prompted else PLAIN)
        self._needs_examples = known is None

        self._reasoning = REASONING_FORMATS.get(settings.reasoning_format) or _find_reasoning(
            source
        )
        if known is HARMONY:
            self._reasoning = HARMONY_REASONING
        self._reasoning_as_text = settings.reasoning_format == "None"

    def render(self, chat: Conversation, allowed: list[ChatTool] | None = None) -> str:
        """Where the tools are ours to describe, only the `allowed` ones are. By default all are."""
        if chat.continue_final_message and chat.add_generation_prompt:
            raise invalid("continue_final_message", "cannot be set with add_generation_prompt")
        messages, tools = list(chat.messages), chat.tools
        if chat.continue_final_message:
            messages[-1] = replace(messages[-1], content=messages[-1].content + _CUT_MARK)
        described = tools if allowed is None else allowed
        if described and self.tool_support is ToolSupport.PROMPT:
            messages = tool_prompt.with_tools(
                messages, described, self.tool_format, examples=self._needs_examples
            )
        if not self._abilities.bare_tools:
            tools = [_filled(tool) for tool in tools]
        messages = history.rewrite(messages, self._abilities, self.tool_format, self._reasoning)
        opens_turn = not chat.continue_final_message and chat.add_generation_prompt is not False
        try:
            text = self._run(messages, tools, opens_turn, _switches(chat) | chat.template_variables)
        except LimitExceeded as error:
            raise too_large("messages", f"they {error}") from None
        except Exception as error:  # A template can raise whatever Python's operators can.
            reason = excerpt(str(error), 300)
            raise invalid("messages", f"the model's chat template refused them: {reason}") from None
        if not chat.continue_final_message:
            return text
        if _CUT_MARK not in text:
            raise invalid("continue_final_message", "the chat template drops the last message")
        return text[: text.rindex(_CUT_MARK)]

    def expected_reasoning(self, chat: Conversation, prompt: str) -> ExpectedReasoning | None:
        """`prompt` is what `render` made of `chat`."""
        format = self._reasoning
        if format is None:
            return None
        start: Start = "before"
        continued = chat.messages[-1].content if chat.continue_final_message else ""
        ending = prompt.rstrip()
        left_open = (
            continued.lstrip().startswith(format.opening) and format.closing not in continued
        )
        if left_open or ending.endswith(format.opening):
            start = "inside"
        elif format is HARMONY_REASONING:
            start = "after" if continued or ending.endswith(format.answer_opening) else "before"
        elif continued or ending.endswith(format.closing):
            start = "after"
        return ExpectedReasoning(format, start, self._reasoning_as_text)

    def _try(self, messages: list[ChatMessage], tools: list[ChatTool]) -> str:
        try:
            return self._run(messages, tools, True, {})
        except Exception:
            return ""

    def _run(
        self,
        messages: list[ChatMessage],
        tools: list[ChatTool],
        opens_turn: bool,
        variables: dict[str, Any],
    ) -> str:
        return self._template.render(
            {"documents": None, **self._special_tokens, **variables}
            | {
                "messages": [self._message(message) for message in messages],
                "tools": [_tool(tool) for tool in tools] or self._no_tools,
                "add_generation_prompt": opens_turn,
            }
        )

    def _message(self, message: ChatMessage) -> dict[str, Any]:
        plain = {name: value for name, value in asdict(message).items() if isinstance(value, str)}
        if message.role == "developer" and "developer" not in self._template.strings:
            plain["role"] = "system"
        if message.reasoning_content:
            plain["reasoning"] = plain["thinking"] = message.reasoning_content
        calls = [_call(call) for call in message.tool_calls]
        return {**plain, "tool_calls": calls} if calls else plain


def _find_reasoning(source: str) -> ReasoningFormat | None:
    fitting = (each for each in REASONING_FORMATS.values() if all(s in source for s in each.signs))
    return next(fitting, None)


def _switches(chat: Conversation) -> dict[str, Any]:
    switches: dict[str, Any] = {}
    if chat.reasoning_effort:
        switches["reasoning_effort"] = chat.reasoning_effort
    if chat.thinking is not None:
        switches |= {"enable_thinking": chat.thinking, "thinking": chat.thinking}
    return switches


def _filled(tool: ChatTool) -> ChatTool:
    parameters = _NO_PARAMETERS | (tool.parameters or {})
    return replace(tool, description=tool.description or "", parameters=parameters)


def _tool(tool: ChatTool) -> dict[str, Any]:
    return {"type": "function", "function": tool_prompt.definition(tool)}


def _call(call: ChatToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
