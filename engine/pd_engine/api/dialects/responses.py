"""OpenAI's `/v1/responses`, without its stored state. responses_body.py reads the request."""

import time
from typing import Any, Literal

from msgspec import Raw, Struct
from msgspec.structs import asdict

from pd_engine.api.dialects import openai
from pd_engine.api.dialects.blocks import Block, BlockEncoder, encode, named_event
from pd_engine.api.dialects.interface import Dialect
from pd_engine.api.dialects.responses_body import ResponsesBody, to_request
from pd_engine.api.errors import renamed
from pd_engine.api.events import StartEvent, UsageEvent
from pd_engine.api.text.tokenizer import Tokenizer
from pd_engine.protocol.errors import Failure

ItemStatus = Literal["in_progress", "completed", "incomplete"]

_ID_PREFIX = "resp_"
_PARAMS = {"messages": "input", "response_format": "text.format"}
_ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_DELTA_TYPES = {
    "reasoning": "response.reasoning_text.delta",
    "text": "response.output_text.delta",
    "call": "response.function_call_arguments.delta",
}


class ReasoningText(Struct, tag_field="type", tag="reasoning_text"):
    text: str


class OutputText(Struct, tag_field="type", tag="output_text"):
    text: str
    annotations: tuple[()] = ()
    logprobs: tuple[()] = ()


class ReasoningItem(Struct, tag_field="type", tag="reasoning"):
    id: str
    status: ItemStatus
    content: list[ReasoningText]
    summary: tuple[()] = ()


class MessageItem(Struct, tag_field="type", tag="message"):
    id: str
    status: ItemStatus
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class FunctionCallItem(Struct, tag_field="type", tag="function_call"):
    id: str
    status: ItemStatus
    call_id: str
    name: str
    arguments: str


OutputItem = ReasoningItem | MessageItem | FunctionCallItem


class InputTokensDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseError(Struct):
    code: Literal["server_error", "rate_limit_exceeded", "invalid_prompt"]
    message: str


class Response(Struct, tag_field="object", tag="response", kw_only=True):
    id: str
    created_at: int
    model: str
    status: ItemStatus | Literal["failed"] = "in_progress"
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    incomplete_details: IncompleteDetails | None = None
    error: ResponseError | None = None
    store: bool = False
    # The rest repeats the request. It can be large, so it is encoded once, and in a thread.
    instructions: Raw
    max_output_tokens: Raw
    metadata: Raw
    parallel_tool_calls: Raw
    reasoning: Raw
    temperature: Raw
    text: Raw
    tool_choice: Raw
    tools: Raw
    top_p: Raw


_REPEATED = {name for name, kind in Response.__annotations__.items() if kind is Raw}


def _part(block: Block, text: str) -> ReasoningText | OutputText:
    return ReasoningText(text) if block.kind == "reasoning" else OutputText(text)


class _ResponsesEncoder(BlockEncoder):
    def __init__(self, body: ResponsesBody, answer_id: str, model_name: str, _: Tokenizer) -> None:
        super().__init__()
        asked = body.model_dump(include=_REPEATED, by_alias=True, exclude_none=True)
        repeated: dict[str, Any] = {name: Raw(encode(asked.get(name))) for name in _REPEATED}
        self._response = Response(
            id=answer_id, created_at=int(time.time()), model=model_name, **repeated
        )
        self._request_id = answer_id.removeprefix(_ID_PREFIX)
        self._sequence_number = -1
        self._place: dict[str, object] = {}
        """The fields by which an event names the open block."""

    def fail_stream(self, failure: Failure) -> bytes:
        error = openai.error_of(renamed(failure, _PARAMS))
        response = self._response
        if self._blocks:
            self._blocks[-1].cut_short = True
        response.status, response.output = "failed", list(map(self._item, self._blocks))
        response.error = ResponseError("server_error", error.message)
        if error.type == "rate_limit_error":
            response.error.code = "rate_limit_exceeded"
        elif error.type == "invalid_request_error":
            response.error.code = "invalid_prompt"
        # The event's type has these fields at its top, but the client raises only for an `error`.
        data = self._event("error", asdict(error) | {"error": error})
        return data + self._event("response.failed", {"response": response})

    def _start(self, start: StartEvent) -> bytes:
        kinds = "response.created", "response.in_progress"
        return b"".join(self._event(kind, {"response": self._response}) for kind in kinds)

    def _open(self, block: Block) -> bytes:
        item = self._item(block, opening=True)
        self._place = {"item_id": item.id, "output_index": block.index}
        data = self._event(
            "response.output_item.added", {"output_index": block.index, "item": item}
        )
        if block.kind != "call":
            self._place["content_index"] = 0
            part = self._place | {"part": _part(block, "")}
            data += self._event("response.content_part.added", part)
        return data

    def _delta(self, block: Block, text: str) -> bytes:
        fields = {**self._place, "delta": text}
        if block.kind == "text":
            fields["logprobs"] = ()
        return self._event(_DELTA_TYPES[block.kind], fields)

    def _close(self, block: Block) -> bytes:
        place, text = self._place, block.text
        done = _DELTA_TYPES[block.kind].replace(".delta", ".done")
        if block.kind == "call":
            data = self._event(done, place | {"name": block.name, "arguments": text})
        else:
            logprobs = {"logprobs": ()} if block.kind == "text" else {}
            data = self._event(done, {**place, "text": text, **logprobs})
            data += self._event("response.content_part.done", place | {"part": _part(block, text)})
        item = {"output_index": block.index, "item": self._item(block)}
        return data + self._event("response.output_item.done", item)

    def _finish(self, usage: UsageEvent) -> bytes:
        response = self._whole(usage)
        return self._event(f"response.{response.status}", {"response": response})

    def _whole(self, usage: UsageEvent) -> Response:
        response = self._response
        response.status, response.output = "completed", list(map(self._item, self._blocks))
        if self._end.reason == "length":
            response.status, response.incomplete_details = "incomplete", IncompleteDetails()
        response.usage = ResponseUsage(
            usage.prompt_tokens,
            InputTokensDetails(usage.cached_tokens),
            usage.generated_tokens,
            OutputTokensDetails(usage.reasoning_tokens),
            usage.prompt_tokens + usage.generated_tokens,
        )
        return response

    def _item(self, block: Block, opening: bool = False) -> OutputItem:
        own = f"{self._request_id}{block.index:x}"
        item_id = f"{_ITEM_PREFIXES[block.kind]}_{own}"
        status: ItemStatus = "incomplete" if block.cut_short else "completed"
        status, texts = ("in_progress", []) if opening else (status, [block.text])
        if block.kind == "reasoning":
            return ReasoningItem(item_id, status, list(map(ReasoningText, texts)))
        if block.kind == "text":
            return MessageItem(item_id, status, list(map(OutputText, texts)))
        return FunctionCallItem(item_id, status, f"call_{own}", block.name, "".join(texts))

    def _event(self, kind: str, fields: dict[str, Any]) -> bytes:
        self._sequence_number += 1
        return named_event({**fields, "type": kind, "sequence_number": self._sequence_number})


DIALECT = Dialect(
    body_type=ResponsesBody,
    to_request=to_request,
    encoder=_ResponsesEncoder,
    encode_error=lambda failure: openai.encode_error(renamed(failure, _PARAMS)),
    id_prefix=_ID_PREFIX,
    answer_type=Response,
    error_type=openai.ErrorAnswer,
)
