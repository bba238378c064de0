"""Finds out what a chat template can render, by giving it short conversations.

Templates refuse some conversations, and silently leave out parts of others. Trying them is the only
way to know that also works for a template that we have never seen.
"""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from pd_engine.api.events import ToolCallEvent
from pd_engine.api.request import ChatMessage, ChatTool, ChatToolCall
from pd_engine.api.text.formats import HARMONY, HARMONY_REASONING, TOOL_FORMATS, ToolFormat
from pd_engine.api.text.reasoning import ExpectedReasoning, ReasoningParser
from pd_engine.api.text.tool_calls import ExpectedCalls, ToolCallParser

Render = Callable[[list[ChatMessage], list[ChatTool]], str]
"""Opens the assistant's turn, and returns an empty string if the template refuses."""

_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
_TOOL = ChatTool("probe_function", "A function.", _PARAMETERS)
_SYSTEM = ChatMessage(role="system", content="probe system")
_USER = ChatMessage(role="user", content="probe question")
_ASSISTANT = ChatMessage(role="assistant", content="probe answer")
_THOUGHT = "probe thought"


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """With the defaults, a conversation goes to the template as it is."""

    system: bool = True
    system_before_results: bool = True
    """Whether the system message also shows if the last message is not the user's."""
    later_system: bool = True
    assistant_first: bool = True
    repeated_roles: bool = True
    calls: bool = True
    several_calls: bool = True
    any_call_id: bool = True
    results: bool = True
    user_after_results: bool = True
    reasoning: bool = True
    reasoning_beside_text: bool = True
    bare_tools: bool = True
    """Whether a tool may lack its description and its parameters."""


def _calling(*ids: str, content: str = "", reasoning: str | None = None) -> list[ChatMessage]:
    """A turn with a call for each id, and their results."""
    calls = [ChatToolCall(id, _TOOL.name, {"probe_key": f"value{id}"}) for id in ids]
    turn = ChatMessage(
        role="assistant", content=content, reasoning_content=reasoning, tool_calls=calls
    )
    return [turn, *(ChatMessage(role="tool", content=f"result{id}", tool_call_id=id) for id in ids)]


_ONE_CALL = _calling("call00001")


def find_tool_format(source: str, render: Render) -> ToolFormat | None:
    """A format whose marks the template has, unless the template's own calls do not parse in it."""
    source = source.replace("\\", "")
    prompt = render([_USER], [_TOOL])
    for format in TOOL_FORMATS.values():
        if not all(sign in source for sign in format.signs):
            continue
        turn, result = _ONE_CALL
        id = format.own_id(_TOOL.name, 0) or result.tool_call_id or ""
        turn = replace(turn, tool_calls=[replace(turn.tool_calls[0], id=id)])
        history = render([_USER, turn, replace(result, tool_call_id=id)], [_TOOL])
        if "valuecall00001" not in history:
            return format
        before = _USER.content if format.trigger else prompt
        if before and _parses(format, history.rpartition(before)[2]):
            return format
    return None


def _parses(format: ToolFormat, turn: str) -> bool:
    if format is HARMONY:
        expected = ExpectedReasoning(HARMONY_REASONING, functions=frozenset([_TOOL.name]))
        _, turn = ReasoningParser(expected).feed(turn, last=True)
    for mark in format.silent_marks:
        turn = turn.replace(mark, "")
    events = ToolCallParser(ExpectedCalls(format, {_TOOL.name: {}})).feed(turn, last=True)
    written = [event.arguments for event in events if isinstance(event, ToolCallEvent)]
    try:
        return bool(msgspec.json.decode("".join(written)) == _ONE_CALL[0].tool_calls[0].arguments)
    except msgspec.DecodeError:
        return False


def find_abilities(render: Render, format: ToolFormat | None, takes_tools: bool) -> Abilities:
    tools = [_TOOL] if takes_tools else []

    def shows(messages: list[ChatMessage], *texts: str) -> bool:
        text = render(messages, tools)
        return all(each in text for each in texts)

    if not shows([_USER], _USER.content):
        return Abilities()
    knows_calls = takes_tools or format is not None
    history = render([_USER, *_ONE_CALL], tools)
    after_call = history.partition("valuecall00001")[2]
    # Some templates print Python's spelling of the arguments, or never close the calls.
    calls = knows_calls and bool(after_call) and "{'probe_key': 'value" not in history
    calls = calls and (format.closing if format else "") in after_call
    exchange = _ONE_CALL if calls else [_ASSISTANT, _ONE_CALL[1]]
    results = knows_calls and shows([_USER, *exchange], "resultcall00001")
    later_system = ChatMessage(role="system", content="probe reminder")
    as_assistant = ChatMessage(role="assistant", content=_USER.content)
    return Abilities(
        system=shows([_SYSTEM, _USER], _SYSTEM.content),
        system_before_results=not results or shows([_SYSTEM, _USER, *exchange], _SYSTEM.content),
        later_system=shows(
            [_SYSTEM, _USER, _ASSISTANT, later_system, _USER], _SYSTEM.content, later_system.content
        ),
        assistant_first=render([as_assistant, _USER], tools)
        not in ("", render([_USER] * 2, tools)),
        repeated_roles=shows([_USER, _USER], _USER.content),
        calls=calls,
        several_calls=not calls
        or shows([_USER, *_calling("call00001", "call00002")], "valuecall00001", "valuecall00002"),
        any_call_id=not calls or shows([_USER, *_calling("call_of-any-length")], "valuecall_of"),
        results=results,
        user_after_results=shows([_USER, *exchange, _USER], _USER.content),
        reasoning=shows([_USER, *_calling("call00001", reasoning=_THOUGHT)], _THOUGHT),
        reasoning_beside_text=not calls
        or shows([_USER, *_calling("call00001", content="probe", reasoning=_THOUGHT)], "probe"),
        bare_tools=not takes_tools or bool(render([_USER], [ChatTool(_TOOL.name, None, None)])),
    )
