"""OpenAI's messages and tools, which both `/v1/chat/completions` and `/tokenize` take."""

from typing import Annotated, Any, Literal

from pydantic import FailFast, Field, PlainValidator

from pd_engine.api.dialects.body import Body, at_most
from pd_engine.api.dialects.conversation import check_size_of_arguments, parse_arguments
from pd_engine.api.errors import excerpt
from pd_engine.api.http import limits
from pd_engine.api.request import ChatMessage, ChatTool, ChatToolCall, Conversation


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("should be a string or a list of text parts")
    texts = []
    for part in content:
        match part:
            case str(text) | {"refusal": str(text)}:
                texts.append(text)
            case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                texts.append(text)
            case {"type": "thinking" | "redacted_thinking" | "reasoning" | "tool_use"}:
                pass  # Libraries keep these parts of another API's answer beside its `tool_calls`.
            case {"type": str(kind)} if kind != "text":
                raise ValueError(f"{excerpt(kind)!r} parts are not supported, only text")
            case _:
                raise ValueError('each part should be {"type": "text", "text": "..."}')
    return "\n".join(texts)


class TextPart(Body):
    type: Literal["text"]
    text: str


class FunctionName(Body):
    name: str = Field(min_length=1, max_length=256)


class CalledFunction(FunctionName):
    arguments: str | dict[str, Any] = ""


class PastCall(Body):
    id: str = ""
    function: CalledFunction


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str, PlainValidator(_text, json_schema_input_type=str | list[TextPart])] = ""
    name: str | None = None
    tool_calls: list[PastCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None
    reasoning: str | dict[str, Any] | None = None
    reasoning_content: str | None = None


class FunctionDefinition(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class ConversationBody(Body):
    """The parameters that go to the chat template."""

    messages: Annotated[list[Message], FailFast(), at_most(limits.MESSAGES)] = Field(
        min_length=1,
        description="Content is text, or text parts, which are joined by newlines.",
    )
    tools: Annotated[list[Tool], FailFast(), at_most(limits.TOOLS)] = Field(
        [], description="Functions the model may call."
    )
    add_generation_prompt: bool | None = Field(
        None, description="Open the assistant's turn. True, unless the last message is continued."
    )
    continue_final_message: bool = Field(False, description="Leave the last message open.")
    reasoning_effort: str | None = Field(
        None, description="Passed to the chat template. `none` also turns reasoning off, if it can."
    )
    chat_template_kwargs: dict[str, Any] = Field({}, description="More variables for the template.")
    add_special_tokens: bool = Field(
        False, description="Let the tokenizer add its own to those of the template."
    )


def to_conversation(body: ConversationBody) -> Conversation:
    calls = (call for message in body.messages for call in _calls(message))
    check_size_of_arguments((call.function.arguments for call in calls), "messages")
    functions = (tool.function for tool in body.tools)
    return Conversation(
        messages=[_to_message(message) for message in body.messages],
        tools=[ChatTool(f.name, f.description, f.parameters, f.strict) for f in functions],
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        reasoning_effort=body.reasoning_effort,
        thinking=False if body.reasoning_effort == "none" else None,
        template_variables=body.chat_template_kwargs,
    )


def _calls(message: Message) -> list[PastCall]:
    """`function_call`, and the role `function`, are what OpenAI's API had before tools."""
    if message.function_call and not message.tool_calls:
        return [PastCall(function=message.function_call)]
    return message.tool_calls


def _to_message(message: Message) -> ChatMessage:
    reasoning = message.reasoning if isinstance(message.reasoning, str) else None
    return ChatMessage(
        role="tool" if message.role == "function" else message.role,
        content=message.content,
        name=message.name,
        tool_call_id=message.tool_call_id,
        reasoning_content=message.reasoning_content or reasoning,
        tool_calls=[_to_call(call) for call in _calls(message)],
    )


def _to_call(call: PastCall) -> ChatToolCall:
    return ChatToolCall(call.id, call.function.name, parse_arguments(call.function.arguments))
