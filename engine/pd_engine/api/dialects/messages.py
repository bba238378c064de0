"""Anthropic's `/v1/messages`. messages_body.py reads the request."""

from typing import Any, Literal

from msgspec import Struct
from pydantic_core import from_json

from pd_engine.api.dialects import tokenize
from pd_engine.api.dialects.blocks import Block, BlockEncoder, encode, named_event
from pd_engine.api.dialects.interface import Dialect
from pd_engine.api.dialects.messages_body import (
    CountTokensBody,
    MessagesBody,
    to_conversation,
    to_request,
    to_tool_use,
)
from pd_engine.api.errors import STATUS, renamed
from pd_engine.api.events import StartEvent, UsageEvent
from pd_engine.api.text.model_info import ModelInfo
from pd_engine.api.text.tokenizer import Tokenizer
from pd_engine.protocol.errors import Code, Failure

StopReason = Literal[
    "end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"
]

_ID_PREFIX = "msg_"
_SIGNATURE = "unsigned"
"""Clients leave thinking that has no signature out of the history. We never check it."""
_PARAMS = {"response_format": "output_config.format", "continue_final_message": "messages"}
_ERROR_TYPES = {
    Code.INVALID_API_KEY: "authentication_error",
    Code.MODEL_NOT_FOUND: "not_found_error",
    Code.OVERLOADED: "rate_limit_error",
    Code.NO_CAPACITY: "overloaded_error",
    Code.KV_TRANSFER_TIMEOUT: "timeout_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class ThinkingBlock(Struct, tag_field="type", tag="thinking"):
    thinking: str
    signature: str


class TextBlock(Struct, tag_field="type", tag="text"):
    text: str


class ToolUseBlock(Struct, tag_field="type", tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


ContentBlock = ThinkingBlock | TextBlock | ToolUseBlock


class ThinkingTokens(Struct):
    thinking_tokens: int


class MessageUsage(Struct):
    input_tokens: int
    """Unlike OpenAI's count, this leaves out what came from a cache."""
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class MessageAnswer(Struct, tag_field="type", tag="message"):
    id: str
    model: str
    content: list[ContentBlock]
    usage: MessageUsage
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    role: Literal["assistant"] = "assistant"


class TokenCount(Struct):
    input_tokens: int


class MessageError(Struct):
    type: str
    message: str
    code: Code
    """Anthropic's errors have none. It is the same as on our other routes."""


class MessageErrorAnswer(Struct, tag_field="type", tag="error"):
    error: MessageError


def encode_error(failure: Failure) -> bytes:
    code, message = failure.code, renamed(failure, _PARAMS).message
    if code == Code.CONTEXT_LENGTH_EXCEEDED:
        message = f"prompt is too long: {message}"  # Clients shorten their history on these words.
    kind = _ERROR_TYPES.get(code, "invalid_request_error" if STATUS[code] < 500 else "api_error")
    return encode(MessageErrorAnswer(MessageError(kind, message, code)))


def count_tokens(body: CountTokensBody, model: ModelInfo) -> TokenCount:
    conversation = to_conversation(body)
    calls = to_tool_use(body.tool_choice, conversation.tools)
    text = model.template_for(conversation).render(conversation, calls.allowed if calls else [])
    return TokenCount(len(tokenize.tokens_of(text, "messages", model, add_special_tokens=False)))


def _usage(usage: UsageEvent) -> MessageUsage:
    cached, thinking = usage.cached_tokens, ThinkingTokens(usage.reasoning_tokens)
    return MessageUsage(usage.prompt_tokens - cached, cached, 0, usage.generated_tokens, thinking)


def _input(call: Block) -> dict[str, Any]:
    """This API needs an object. For a call that was cut short, that is what a streaming client has."""
    try:
        parsed = from_json(call.text or "{}", allow_inf_nan=False, allow_partial=call.cut_short)
    except ValueError:
        parsed = None
    # An empty object would pass for a call with no arguments, and the tool would run.
    return parsed if isinstance(parsed, dict) else {"INVALID_JSON": call.text}


class _MessagesEncoder(BlockEncoder):
    def __init__(self, body: MessagesBody, answer_id: str, model_name: str, _: Tokenizer) -> None:
        super().__init__()
        self._head = answer_id, model_name
        self._max_tokens = body.max_tokens
        self._request_id = answer_id.removeprefix(_ID_PREFIX)

    def fail_stream(self, failure: Failure) -> bytes:
        return b"event: error\ndata: %b\n\n" % encode_error(failure)

    def _start(self, start: StartEvent) -> bytes:
        usage = _usage(UsageEvent(len(start.prompt), start.cached_tokens, generated_tokens=0))
        return named_event(
            {"type": "message_start", "message": MessageAnswer(*self._head, [], usage)}
        )

    def _open(self, block: Block) -> bytes:
        empty = self._content(Block(block.kind, block.index, block.name), signature="")
        return named_event(
            {"type": "content_block_start", "index": block.index, "content_block": empty}
        )

    def _delta(self, block: Block, text: str) -> bytes:
        return self._add_to(block, *_DELTAS[block.kind], text)

    def _close(self, block: Block) -> bytes:
        data = b""
        if block.kind == "reasoning":
            data = self._add_to(block, "signature_delta", "signature", _SIGNATURE)
        return data + named_event({"type": "content_block_stop", "index": block.index})

    def _finish(self, usage: UsageEvent) -> bytes:
        reason, sequence = self._stop(usage)
        delta = {"stop_reason": reason, "stop_sequence": sequence}
        data = named_event({"type": "message_delta", "delta": delta, "usage": _usage(usage)})
        return data + named_event({"type": "message_stop"})

    def _whole(self, usage: UsageEvent) -> MessageAnswer:
        content = [self._content(block, _SIGNATURE) for block in self._blocks]
        return MessageAnswer(*self._head, content, _usage(usage), *self._stop(usage))

    def _add_to(self, block: Block, kind: str, field: str, text: str) -> bytes:
        delta = {"type": kind, field: text}
        return named_event({"type": "content_block_delta", "index": block.index, "delta": delta})

    def _content(self, block: Block, signature: str) -> ContentBlock:
        if block.kind == "reasoning":
            return ThinkingBlock(block.text, signature)
        if block.kind == "text":
            return TextBlock(block.text)
        return ToolUseBlock(f"toolu_{self._request_id}{block.index:x}", block.name, _input(block))

    def _stop(self, usage: UsageEvent) -> tuple[StopReason, str | None]:
        end = self._end
        if end.reason == "tool_calls":
            return "tool_use", None
        if end.reason == "length":
            asked = usage.generated_tokens >= self._max_tokens
            return "max_tokens" if asked else "model_context_window_exceeded", None
        return "end_turn" if end.stop is None else "stop_sequence", end.stop


DIALECT = Dialect(
    body_type=MessagesBody,
    to_request=to_request,
    encoder=_MessagesEncoder,
    encode_error=encode_error,
    id_prefix=_ID_PREFIX,
    answer_type=MessageAnswer,
    error_type=MessageErrorAnswer,
)
