"""What every dialect with a conversation reads alike: text, past calls and the choice of tools."""

from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
from pydantic import Field, PlainValidator

from pd_engine.api.dialects.body import Body, check_structure
from pd_engine.api.errors import excerpt, invalid, too_large
from pd_engine.api.http import limits
from pd_engine.api.request import ChatTool, ToolUse
from pd_engine.protocol.errors import RequestError

FunctionNameText = Annotated[str, Field(min_length=1, max_length=256)]


class TypedText(Body):
    type: str
    text: str


def text_parts(*kinds: str) -> PlainValidator:
    """Takes a string, or joins parts of these types by newlines. Any other is refused by name."""

    def join(content: object) -> str:
        if isinstance(content, str):
            return content
        if not isinstance(content, list):
            raise ValueError("should be a string or a list of text parts")
        return "\n".join(map(text_of, content))

    def text_of(part: object) -> str:
        match part:
            case str(text) | {"refusal": str(text)}:
                return text
            case {"type": str(kind)} if kind not in kinds:
                raise ValueError(f"{excerpt(kind)!r} parts are not supported, only text")
            case {"type": str(), "text": str(text)}:
                return text
        raise ValueError(f'each part should be {{"type": "{kinds[0]}", "text": "..."}}')

    return PlainValidator(join, json_schema_input_type=str | list[TypedText])


def check_size_of_arguments(arguments: Iterable[object], param: str) -> None:
    """Arguments are JSON inside strings, which the limit on the body's values did not count."""
    text = "".join(each for each in arguments if isinstance(each, str))
    if sum(map(text.count, "{[,")) > limits.JSON_VALUES:
        raise too_large(param, f"the tool calls have more than {limits.JSON_VALUES} values")


def parse_arguments(arguments: object) -> object:
    """OpenAI's clients send arguments as JSON text, and templates expect them parsed."""
    for _ in range(2):  # Some clients encode the text as JSON once more.
        if isinstance(arguments, str):
            try:
                check_structure(arguments.encode())
                arguments = msgspec.json.decode(arguments or "{}")
            except (msgspec.DecodeError, RequestError):
                break  # A model may have written broken JSON. Sent back as history, it stays text.
    return arguments


def tool_use(
    tools: list[ChatTool],
    mode: Literal["none", "auto", "required"],
    names: list[str] | None = None,
    *,
    parallel: bool,
) -> ToolUse | None:
    """`names` limits the answer to some of the tools."""
    if names is not None:
        if unknown := set(names) - {tool.name for tool in tools}:
            raise invalid("tool_choice", f"{excerpt(min(unknown))!r} is not among the tools")
        tools = [tool for tool in tools if tool.name in names]
    if mode == "required" and not tools:
        raise invalid("tool_choice", "a required call needs tools")
    if mode == "none" or not tools:
        return None
    return ToolUse(allowed=tools, required=mode == "required", parallel=parallel)
