"""Tells a model about tools and their results in plain text, if its template has no place for them."""

from msgspec.structs import replace

from pd_engine.api.request import ChatMessage, ChatTool, ChatToolCall, JsonObject
from pd_engine.api.text.formats import ToolFormat, as_json

INSTRUCTING = ("system", "developer")

_ROLE = "You are a helpful assistant."
_GREETING = [
    ChatMessage(role="user", content="Hi!"),
    ChatMessage(role="assistant", content="Hello! How can I help?"),
]
_EXAMPLES = [
    (
        "Use a tool to multiply 12 by 31.",
        ChatToolCall("", "multiply", {"x": 12, "y": 31}),
        "372",
        "12 times 31 is 372.",
    ),
    (
        "Price of gold?",
        ChatToolCall("", "get_price", {"item": "gold"}),
        "71.5",
        "The price of gold is 71.5.",
    ),
    (
        "What time is it in Oslo?",
        ChatToolCall("", "get_time", {"city": "Oslo"}),
        "14:05",
        "It is 14:05 in Oslo.",
    ),
]


def definition(tool: ChatTool) -> JsonObject:
    given = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {name: value for name, value in given.items() if value is not None}


def with_tools(
    messages: list[ChatMessage], tools: list[ChatTool], format: ToolFormat, *, examples: bool
) -> list[ChatMessage]:
    """`examples` are for a model that was not trained on the format. A small one needs them as turns:
    told only in the system prompt, it seldom makes a call, and then repeats it after the result."""
    listed = "\n".join(as_json(definition(tool)) for tool in tools)
    pattern = format.write([ChatToolCall("", "function_name", {"argument": "value"})])
    text = (
        f"You can call these functions:\n{listed}\n\n"
        f"Whenever a function can help, call it by replying only with\n{pattern}\n"
        "When you have its result, or if no function helps, answer in plain text."
    )
    count = count_instructions(messages)
    *earlier, last = messages[:count] or [ChatMessage(role="system", content=_ROLE)]
    system = [*earlier, replace(last, content=f"{last.content}\n\n{text}")]
    shown = _GREETING + [message for each in _EXAMPLES for message in _example(format, *each)]
    return system + (shown if examples else []) + messages[count:]


def count_instructions(messages: list[ChatMessage]) -> int:
    """How many messages come before the conversation itself."""
    spoken = (at for at, message in enumerate(messages) if message.role not in INSTRUCTING)
    return next(spoken, len(messages))


def _example(
    format: ToolFormat, question: str, call: ChatToolCall, result: str, answer: str
) -> list[ChatMessage]:
    return [
        ChatMessage(role="user", content=question),
        ChatMessage(role="assistant", content=format.write([call])),
        ChatMessage(role="user", content=describe_result(call.name, result)),
        ChatMessage(role="assistant", content=answer),
    ]


def describe_result(name: str | None, result: str) -> str:
    return f"The function {name} returned: {result}" if name else f"A function returned: {result}"
