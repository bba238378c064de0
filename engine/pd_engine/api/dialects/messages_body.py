"""The bodies of Anthropic's `/v1/messages` and its token count, and the request that they make."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from msgspec.structs import replace
from pydantic import FailFast, Field, model_validator

from pd_engine.api.dialects import sampling
from pd_engine.api.dialects.body import Body, ModelBody, at_most, only, require, shorthand
from pd_engine.api.dialects.conversation import FunctionNameText, text_parts, tool_use
from pd_engine.api.dialects.sampling import SamplingBody, Stops
from pd_engine.api.errors import invalid
from pd_engine.api.http import limits
from pd_engine.api.request import (
    ChatMessage,
    ChatTool,
    ChatToolCall,
    Conversation,
    GenerationRequest,
    ToolUse,
)

Text = Annotated[str, text_parts("text")]

_BLOCK_FIELDS = {
    "text": ("text",),
    "thinking": ("thinking",),
    "redacted_thinking": (),
    "tool_use": ("id", "name"),
    "tool_result": ("tool_use_id",),
}


class InputBlock(Body):
    """Its `type` says which fields it has."""

    type: Annotated[
        Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"],
        only("blocks", *_BLOCK_FIELDS),
    ]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: FunctionNameText = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Text = ""
    is_error: bool = False

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        return require(self, *_BLOCK_FIELDS[self.type])


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[InputBlock],
        FailFast(),
        shorthand(lambda text: [{"type": "text", "text": text}], list[InputBlock]),
    ]

    @model_validator(mode="after")
    def _blocks_suit_the_role(self) -> Self:
        for block in self.content:
            role = "user" if block.type == "tool_result" else "assistant"
            if block.type != "text" and self.role != role:
                raise ValueError(f"a {block.type} block needs the role {role}")
        return self


class ClientTool(Body):
    type: Annotated[
        Literal["custom"], only("tools", "custom", why="This server hosts and defines no tools")
    ] = "custom"
    name: FunctionNameText
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False


class MessagesToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: FunctionNameText = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        return require(self, "name") if self.type == "tool" else self


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Body):
    type: Literal["json_schema"] = "json_schema"
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensBody(ModelBody):
    """The parameters that decide the prompt."""

    REFUSED = {"container": (), "mcp_servers": ([],)}
    WHY_REFUSED = dict.fromkeys(REFUSED, "this server hosts no tools; leave it out")

    messages: Annotated[list[InputMessage], FailFast(), at_most(limits.MESSAGES)] = Field(
        min_length=1,
        description="Text, thinking, tool uses and their results. If the last is the assistant's "
        "text, the answer continues it.",
    )
    system: Text = Field("", description="A system message to put first.")
    tools: Annotated[list[ClientTool], FailFast(), at_most(limits.TOOLS)] = Field(
        [], description="Tools that the client runs."
    )
    tool_choice: MessagesToolChoice = Field(
        MessagesToolChoice(),
        description="`auto`, `any`, `none` or one `tool` by name, and `disable_parallel_tool_use`.",
    )
    thinking: ThinkingOptions | None = Field(
        None,
        description="Turns reasoning on or off. If unset, the template decides. "
        "`budget_tokens` is not enforced.",
    )
    output_config: OutputConfig = Field(
        OutputConfig(),
        description="Its `format` is a JSON schema, and its `effort` goes to the chat template.",
    )
    output_format: OutputFormat | None = Field(None, description="The older name of that `format`.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="More variables for the template.")


class MessagesBody(CountTokensBody, SamplingBody):
    max_tokens: int = Field(ge=1, description="The answer ends here or at the end of the context.")
    stop_sequences: Stops = Field(
        [], description="Text that ends the answer, and is left out of it."
    )


def to_request(body: MessagesBody) -> GenerationRequest:
    conversation = to_conversation(body)
    request = sampling.to_request(body, conversation)
    calls = to_tool_use(body.tool_choice, conversation.tools)
    wanted = None if calls and calls.required else body.output_config.format or body.output_format
    if conversation.continue_final_message and (wanted or (calls and calls.required)):
        raise invalid("messages", "must end with the user's when a format or a tool call is forced")
    return replace(
        request,
        # The parameter is required, so clients that do not know the context send a large one.
        default_max_tokens=body.max_tokens,
        tool_use=calls,
        response_schema=wanted.schema_ if wanted else None,
        output=replace(request.output, stop=body.stop_sequences),
    )


def to_conversation(body: CountTokensBody) -> Conversation:
    turns = [turn for message in body.messages for turn in _turns(message)]
    if len(turns) > limits.MESSAGES:
        raise invalid("messages", f"with their tool results, there are over {limits.MESSAGES}")
    last = turns[-1]
    first = [ChatMessage(role="system", content=body.system)] if body.system else []
    return Conversation(
        messages=first + turns,
        tools=[ChatTool(t.name, t.description, t.input_schema, t.strict) for t in body.tools],
        continue_final_message=last.role == "assistant" and not last.tool_calls,
        reasoning_effort=body.output_config.effort,
        thinking=body.thinking.type != "disabled" if body.thinking else None,
        template_variables=body.chat_template_kwargs,
    )


def _turns(message: InputMessage) -> Iterator[ChatMessage]:
    """A tool's result is a block of the user's message here, and a message of its own in a template."""

    def blocks(kind: str) -> list[InputBlock]:
        return [block for block in message.content if block.type == kind]

    results, texts = blocks("tool_result"), blocks("text")
    for result in results:
        content = f"Error: {result.content}" if result.is_error else result.content
        yield ChatMessage(role="tool", content=content, tool_call_id=result.tool_use_id)
    if texts or not results:
        yield ChatMessage(
            role=message.role,
            content="\n".join(block.text for block in texts),
            reasoning_content="\n".join(block.thinking for block in blocks("thinking")) or None,
            tool_calls=[ChatToolCall(use.id, use.name, use.input) for use in blocks("tool_use")],
        )


def to_tool_use(choice: MessagesToolChoice, tools: list[ChatTool]) -> ToolUse | None:
    parallel = not choice.disable_parallel_tool_use
    match choice.type:
        case "tool":
            return tool_use(tools, "required", [choice.name], parallel=False)
        case "any":
            return tool_use(tools, "required", parallel=parallel)
        case mode:
            return tool_use(tools, mode, parallel=parallel)
