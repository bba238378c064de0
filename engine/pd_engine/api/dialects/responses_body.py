"""The body of OpenAI's `/v1/responses`, and the request that it makes."""

from typing import Annotated, Any, Literal, Self

from msgspec.structs import replace
from pydantic import (
    FailFast,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from pd_engine.api.dialects import sampling
from pd_engine.api.dialects.body import Body, at_most, only, require, shorthand
from pd_engine.api.dialects.conversation import (
    FunctionNameText,
    check_size_of_arguments,
    parse_arguments,
    text_parts,
    tool_use,
)
from pd_engine.api.dialects.sampling import SamplingBody
from pd_engine.api.errors import invalid
from pd_engine.api.http import limits
from pd_engine.api.request import (
    ChatMessage,
    ChatTool,
    ChatToolCall,
    Conversation,
    GenerationRequest,
    JsonObject,
    ToolUse,
)

Text = Annotated[
    str, text_parts("input_text", "output_text", "reasoning_text", "summary_text", "text")
]
FunctionType = Annotated[
    Literal["function"], only("tools", "function", why="This server hosts no tools")
]

_STATELESS = "this server stores nothing; send the whole conversation as `input`"
_NO_LOGPROBS = "logprobs are reported only by /v1/chat/completions and /v1/completions"
_ITEM_FIELDS = {
    "message": ("role",),
    "reasoning": (),
    "function_call": ("call_id", "name"),
    "function_call_output": ("call_id", "output"),
}


class InputItem(Body):
    """A message, or an item of an earlier response. Its `type` says which fields it has."""

    type: Annotated[
        Literal["message", "reasoning", "function_call", "function_call_output"],
        only("items", *_ITEM_FIELDS, why="This server stores nothing and hosts no tools"),
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Text = ""
    summary: Text = ""
    call_id: str = ""
    name: FunctionNameText = ""
    arguments: str = ""
    output: Text = ""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        return require(self, *_ITEM_FIELDS[self.type])


class FunctionReference(Body):
    type: FunctionType = "function"
    name: FunctionNameText


class FunctionTool(FunctionReference):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ResponsesToolChoice(Body):
    type: Annotated[
        Literal["none", "auto", "required", "function", "allowed_tools"],
        only("choices", "none", "auto", "required", "function", "allowed_tools"),
    ]
    name: FunctionNameText | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Annotated[list[FunctionReference], at_most(limits.TOOLS)] | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        needed = {"function": ("name",), "allowed_tools": ("mode", "tools")}
        return require(self, *needed.get(self.type, ()))

    @model_serializer(mode="wrap")
    def _as_it_was_sent(self, as_object: SerializerFunctionWrapHandler) -> object:
        return as_object(self) if self.type in ("function", "allowed_tools") else self.type


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.type == "json_schema":
            self.name = self.name or "answer"  # A response repeats the format, and needs one.
            require(self, "schema_")
        return self


class TextOptions(Body):
    format: TextFormat = TextFormat()


class ReasoningOptions(Body):
    effort: str | None = None


class ResponsesBody(SamplingBody):
    REFUSED = {
        "background": (False,),
        "conversation": (),
        "previous_response_id": (),
        "prompt": (),
        "top_logprobs": (0,),
    }
    WHY_REFUSED = dict.fromkeys(REFUSED, _STATELESS) | {"top_logprobs": _NO_LOGPROBS}

    input: Annotated[
        list[InputItem],
        FailFast(),
        at_most(limits.MESSAGES),
        shorthand(lambda text: [{"role": "user", "content": text}], list[InputItem]),
    ] = Field(
        [], description="The user's text, or messages, reasoning, function calls and their outputs."
    )
    instructions: str | None = Field(None, description="A system message to put first.")
    max_output_tokens: int | None = Field(
        None, ge=1, description="The answer ends here or at the end of the context."
    )
    tools: Annotated[list[FunctionTool], FailFast(), at_most(limits.TOOLS)] = Field(
        [], description="Functions the model may call."
    )
    tool_choice: Annotated[
        ResponsesToolChoice, shorthand(lambda text: {"type": text}, ResponsesToolChoice)
    ] = Field(
        ResponsesToolChoice(type="auto"),
        description="`none`, `auto`, `required`, one `function` by name, or `allowed_tools`.",
    )
    parallel_tool_calls: bool = Field(True, description="Allow more than one call in an answer.")
    text: TextOptions = Field(
        TextOptions(), description="Its `format` is `text`, `json_object` or `json_schema`."
    )
    reasoning: ReasoningOptions | None = Field(
        None, description="Its `effort` goes to the chat template, and `none` turns reasoning off."
    )
    include: Annotated[list[str], FailFast()] = Field(
        [], description="Asking for logprobs is refused. Other entries add nothing."
    )
    metadata: Annotated[dict[str, str], at_most(limits.METADATA)] = Field(
        {}, description="Repeated in the response."
    )
    chat_template_kwargs: dict[str, Any] = Field({}, description="More variables for the template.")


def to_request(body: ResponsesBody) -> GenerationRequest:
    if "message.output_text.logprobs" in body.include:
        raise invalid("include", _NO_LOGPROBS)
    conversation = _conversation(body)
    calls = _tool_use(body, conversation.tools)
    return replace(
        sampling.to_request(body, conversation),
        default_max_tokens=body.max_output_tokens,
        tool_use=calls,
        response_schema=None if calls and calls.required else _schema(body.text.format),
    )


def _conversation(body: ResponsesBody) -> Conversation:
    check_size_of_arguments((item.arguments for item in body.input), "input")
    first = [ChatMessage(role="system", content=body.instructions)] if body.instructions else []
    if not (first or body.input):
        raise invalid("input", "is required")
    effort = body.reasoning.effort if body.reasoning else None
    return Conversation(
        messages=[*first, *map(_message, body.input)],
        tools=[ChatTool(t.name, t.description, t.parameters, t.strict) for t in body.tools],
        reasoning_effort=effort,
        thinking=False if effort == "none" else None,
        template_variables=body.chat_template_kwargs,
    )


def _message(item: InputItem) -> ChatMessage:
    """One turn of the assistant's is several items. They are joined before the template sees them."""
    match item.type:
        case "message":
            return ChatMessage(role=item.role, content=item.content)
        case "reasoning":
            thought = item.content or item.summary or None
            return ChatMessage(role="assistant", content="", reasoning_content=thought)
        case "function_call":
            call = ChatToolCall(item.call_id, item.name, parse_arguments(item.arguments))
            return ChatMessage(role="assistant", content="", tool_calls=[call])
        case "function_call_output":
            return ChatMessage(role="tool", content=item.output, tool_call_id=item.call_id)


def _tool_use(body: ResponsesBody, tools: list[ChatTool]) -> ToolUse | None:
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    match choice.type:
        case "function":
            return tool_use(tools, "required", [choice.name or ""], parallel=False)
        case "allowed_tools":
            names = [tool.name for tool in choice.tools or ()]
            return tool_use(tools, choice.mode or "auto", names, parallel=parallel)
        case mode:
            return tool_use(tools, mode, parallel=parallel)


def _schema(wanted: TextFormat) -> JsonObject | None:
    return {"text": None, "json_object": {"type": "object"}}.get(wanted.type, wanted.schema_)
