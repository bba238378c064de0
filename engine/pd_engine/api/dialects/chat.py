"""OpenAI's `/v1/chat/completions`."""

import secrets
from typing import Annotated, Literal

from msgspec import Struct
from pydantic import Field, PlainValidator

from pd_engine.api.dialects import openai
from pd_engine.api.dialects.body import Body
from pd_engine.api.dialects.chat_messages import ConversationBody, FunctionName, to_conversation
from pd_engine.api.dialects.conversation import tool_use
from pd_engine.api.dialects.interface import Dialect
from pd_engine.api.dialects.long_arrays import long_array
from pd_engine.api.dialects.openai import Finish, GenerationBody, OpenAiEncoder, Usage, finite
from pd_engine.api.errors import invalid
from pd_engine.api.events import (
    EndEvent,
    Event,
    ReasoningEvent,
    StartEvent,
    TextEvent,
    TokenEvent,
    ToolCallEvent,
)
from pd_engine.api.http import limits
from pd_engine.api.request import ChatTool, GenerationRequest, ToolUse
from pd_engine.api.text.tokenizer import Tokenizer
from pd_engine.protocol.sampling import Logprobs


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ToolSubset(Body):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(max_length=limits.TOOLS)


class AllowedTools(Body):
    type: Literal["allowed_tools"] = "allowed_tools"
    allowed_tools: ToolSubset


ToolChoice = Literal["none", "auto", "required"] | NamedTool | AllowedTools


def _tool_choice(value: object) -> object:
    match value:
        case "none" | "auto" | "required":
            return value
        case {"function": {"name": str(name)}}:
            return NamedTool(function=FunctionName(name=name))
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            named = [_tool_choice(tool) for tool in tools[: limits.TOOLS + 1]]
            if len(named) <= limits.TOOLS and all(isinstance(each, NamedTool) for each in named):
                return AllowedTools.model_validate(
                    {"allowed_tools": {"mode": mode, "tools": named}}
                )
    raise ValueError(
        'should be "none", "auto", "required", {"function": {"name": "..."}}, or {"allowed_tools": '
        f'{{"mode": "auto" or "required", "tools": [up to {limits.TOOLS} such functions]}}}}'
    )


class ChatBody(ConversationBody, GenerationBody):
    REFUSED = GenerationBody.REFUSED | {
        "audio": (),
        "chat_template": (),
        "documents": ([],),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "web_search_options": (),
    }

    max_completion_tokens: int | None = Field(
        None, ge=1, description="If unset, `max_tokens`, or what is left of the context."
    )
    max_tokens: int | None = Field(None, ge=1, description="The older name for the same.")
    logprobs: bool = Field(False, description="Report each token's log-probability.")
    top_logprobs: int = Field(
        0, ge=0, le=limits.TOP_LOGPROBS, description="And this many of the likeliest."
    )
    tool_choice: Annotated[
        ToolChoice, PlainValidator(_tool_choice, json_schema_input_type=ToolChoice)
    ] = Field("auto", description="`none`, `auto`, `required`, one function, or `allowed_tools`.")
    parallel_tool_calls: bool = Field(True, description="Allow more than one call in an answer.")


def _to_request(body: ChatBody) -> GenerationRequest:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    conversation = to_conversation(body)
    return openai.common_request(
        body,
        conversation,
        add_special_tokens=body.add_special_tokens,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        tool_use=_tool_use(body, conversation.tools),
    )


def _tool_use(body: ChatBody, tools: list[ChatTool]) -> ToolUse | None:
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, NamedTool):
        return tool_use(tools, "required", [choice.function.name], parallel=False)
    if isinstance(choice, AllowedTools):
        names = [each.function.name for each in choice.allowed_tools.tools]
        return tool_use(tools, choice.allowed_tools.mode, names, parallel=parallel)
    return tool_use(tools, choice, parallel=parallel)


class TokenLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(Struct):
    content: list[ChosenLogprob]
    refusal: None = None


class Function(Struct):
    name: str
    arguments: str


class ToolCall(Struct, tag_field="type", tag="function"):
    id: str
    function: Function


class AssistantMessage(Struct, omit_defaults=True, tag_field="role", tag="assistant"):
    content: str | None
    refusal: None
    tool_calls: list[ToolCall] = []
    reasoning: str | None = None
    reasoning_content: str | None = None


class ChatChoice(Struct, omit_defaults=True):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None
    token_ids: list[int] | None = None


class ChatCompletion(Struct, omit_defaults=True, tag_field="object", tag="chat.completion"):
    id: str
    created: int
    model: str
    system_fingerprint: str
    choices: list[ChatChoice]
    usage: Usage
    prompt_token_ids: list[int] | None = None


class FunctionDelta(Struct, omit_defaults=True):
    arguments: str
    name: str | None = None


class ToolCallDelta(Struct, omit_defaults=True):
    index: int
    function: FunctionDelta
    id: str | None = None
    type: Literal["function"] | None = None


class Delta(Struct, omit_defaults=True):
    role: Literal["assistant"] | None = None
    content: str | None = None
    tool_calls: list[ToolCallDelta] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class ChunkChoice(Struct, omit_defaults=True):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None
    token_ids: list[int] | None = None


class ChatChunk(Struct, omit_defaults=True, tag_field="object", tag="chat.completion.chunk"):
    id: str
    created: int
    model: str
    system_fingerprint: str
    choices: list[ChunkChoice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None


class _ChatEncoder(OpenAiEncoder):
    def __init__(
        self, body: ChatBody, answer_id: str, model_name: str, tokenizer: Tokenizer
    ) -> None:
        super().__init__(body, answer_id, model_name, tokenizer)
        self._with_logprobs = body.logprobs
        self._may_call = bool(body.tools) and body.tool_choice != "none"

    def _chunk(self, index: int, events: list[Event], usage: Usage | None) -> ChatChunk:
        prompt = _prompt(events) if self._with_ids else None
        return ChatChunk(*self._head, [self._choice(index, events)], usage, prompt)

    def _usage_chunk(self, usage: Usage) -> ChatChunk:
        return ChatChunk(*self._head, [], usage)

    def _whole(self, choices: list[list[Event]], usage: Usage) -> ChatCompletion:
        whole = [_as_whole(self._choice(*each)) for each in enumerate(choices)]
        prompt = _prompt(choices[0]) if self._with_ids else None
        return ChatCompletion(*self._head, whole, usage, prompt)

    def _choice(self, index: int, events: list[Event]) -> ChunkChoice:
        """Lays out some of a choice's events for a chunk, or all of them for a whole answer."""
        delta, text, thought, finish = Delta(), "", "", None
        tokens: list[TokenEvent] = []
        for event in events:
            if isinstance(event, TextEvent):
                text += event.text
            elif isinstance(event, ReasoningEvent):
                thought += event.text
            elif isinstance(event, TokenEvent):
                tokens.append(event)
            elif isinstance(event, ToolCallEvent):
                _add_call(delta, event)
            elif isinstance(event, StartEvent):
                delta.role = "assistant"
            elif isinstance(event, EndEvent):
                finish = event.reason
        # An answer that may turn out to be only calls has no content until it has some text.
        if text or not (self._may_call or thought):
            delta.content = text
        if thought:
            delta.reasoning = delta.reasoning_content = thought  # Clients read one or the other.
        choice = ChunkChoice(index, delta, None, finish)
        if self._with_logprobs:
            choice.logprobs = self._logprobs(tokens)
        if self._with_ids:
            choice.token_ids = [event.token for event in tokens]
        return choice

    def _logprobs(self, tokens: list[TokenEvent]) -> ChatLogprobs:
        tokenizer = self._tokenizer

        def entry(token: int, logprob: float) -> tuple[str, float, list[int]]:
            return tokenizer.label(token), finite(logprob), list(tokenizer.bytes_of(token))

        def row(token: int, logprobs: Logprobs) -> ChosenLogprob:
            others = [TokenLogprob(*entry(*other)) for other in logprobs.top]
            return ChosenLogprob(*entry(token, logprobs.chosen), others)

        rows = (row(each.token, each.logprobs) for each in tokens if each.logprobs)
        return ChatLogprobs(long_array(rows))


def _prompt(events: list[Event]) -> list[int] | None:
    return events[0].prompt if events and isinstance(events[0], StartEvent) else None


def _add_call(delta: Delta, event: ToolCallEvent) -> None:
    calls = delta.tool_calls = delta.tool_calls or []
    function = FunctionDelta(event.arguments, event.name)
    if event.name is not None:
        call_id = "call_" + secrets.token_hex(12)
        calls.append(ToolCallDelta(event.index, function, call_id, "function"))
    elif calls:
        calls[-1].function.arguments += event.arguments
    else:
        calls.append(ToolCallDelta(event.index, function))


def _as_whole(choice: ChunkChoice) -> ChatChoice:
    calls = [
        ToolCall(call.id or "", Function(call.function.name or "", call.function.arguments))
        for call in choice.delta.tool_calls or ()
    ]
    content, thought = choice.delta.content or (None if calls else ""), choice.delta.reasoning
    message = AssistantMessage(content, None, calls, thought, thought)
    return ChatChoice(
        choice.index, message, choice.logprobs, choice.finish_reason, choice.token_ids
    )


DIALECT = Dialect(
    body_type=ChatBody,
    to_request=_to_request,
    encoder=_ChatEncoder,
    encode_error=openai.encode_error,
    id_prefix="chatcmpl-",
    answer_type=ChatCompletion,
    error_type=openai.ErrorAnswer,
)
