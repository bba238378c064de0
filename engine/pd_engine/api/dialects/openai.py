"""What OpenAI's completions and chat APIs share: parameters, errors, usage and stream framing."""

import time
from abc import ABC, abstractmethod
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace
from pydantic import Field

from pd_engine.api.dialects import sampling
from pd_engine.api.dialects.body import Body
from pd_engine.api.dialects.long_arrays import encode
from pd_engine.api.dialects.sampling import SamplingBody, Stops
from pd_engine.api.dialects.structured_outputs import Choices, Schema, StructuredOutputs
from pd_engine.api.errors import STATUS, invalid
from pd_engine.api.events import Event, UsageEvent
from pd_engine.api.http import limits
from pd_engine.api.request import (
    AnswerPattern,
    Conversation,
    GenerationRequest,
    JsonObject,
    OutputOptions,
    Prompt,
    ToolUse,
)
from pd_engine.api.text.tokenizer import Tokenizer
from pd_engine.protocol.errors import Code, Failure

Finish = Literal["stop", "length", "tool_calls"]

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_LEAST_LOGPROB = -9999.0
_EVENT = b"data: %b\n\n"
_DONE = _EVENT % b"[DONE]"


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationBody(SamplingBody):
    """The parameters that completions and chat share."""

    REFUSED = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "best_of": (1,),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "prompt_logprobs": (),
        "return_tokens_as_token_ids": (False,),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
    }

    n: int = Field(1, ge=1, le=limits.CHOICES, description="Choices for each prompt.")
    stream_options: StreamOptions | None = Field(
        None,
        description="`include_usage` adds a last event with the usage. "
        "`continuous_usage_stats` puts the choice's usage so far in every event.",
    )
    stop: Stops = Field([], description="Text that ends the answer, and is left out of it.")
    include_stop_str_in_output: bool = Field(False, description="Keep what ended the answer.")
    response_format: ResponseFormat | None = Field(
        None, description="`text`, `json_object` or `json_schema`."
    )
    structured_outputs: StructuredOutputs | None = Field(
        None, description="One of `json`, `regex`, `choice` and `grammar`."
    )
    guided_json: Schema | None = Field(None, description="The older name of its `json`.")
    guided_regex: str | None = Field(None, description="The older name of its `regex`.")
    guided_choice: Choices | None = Field(None, description="The older name of its `choice`.")
    guided_grammar: str | None = Field(None, description="The older name of its `grammar`.")
    skip_special_tokens: bool = Field(True, description="Leave special tokens out of the text.")
    return_token_ids: bool = Field(
        False, description="Add `token_ids` to each choice, and `prompt_token_ids`."
    )


def common_request(
    body: GenerationBody,
    prompt: list[Prompt] | Conversation,
    *,
    add_special_tokens: bool,
    max_tokens: int | None,
    logprobs: int | None,
    default_max_tokens: int | None = None,
    prompt_logprobs: int | None = None,
    echo: bool = False,
    tool_use: ToolUse | None = None,
) -> GenerationRequest:
    """Joins the shared parameters to those that each of the two APIs works out in its own way."""
    options = body.stream_options
    param, wanted = _answer_format(body)
    if tool_use and tool_use.required:
        wanted = None
    return replace(
        sampling.to_request(body, prompt),
        add_special_tokens=add_special_tokens,
        n=body.n,
        max_tokens=max_tokens,
        default_max_tokens=default_max_tokens,
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        response_schema=wanted if isinstance(wanted, dict) else None,
        response_pattern=None if isinstance(wanted, dict) else wanted,
        response_param=param,
        tool_use=tool_use,
        output=OutputOptions(
            stream=body.stream,
            stop=body.stop,
            include_stop=body.include_stop_str_in_output,
            skip_special_tokens=body.skip_special_tokens,
            token_ids=body.return_token_ids,
            echo=echo,
            running_usage=bool(body.stream and options and options.continuous_usage_stats),
        ),
    )


def _answer_format(body: GenerationBody) -> tuple[str, JsonObject | AnswerPattern | None]:
    """The one parameter that constrains the answer, and what it asks for."""
    given: dict[str, JsonObject | AnswerPattern] = {}
    if (schema := _schema(body.response_format)) is not None:
        given["response_format"] = schema
    if body.structured_outputs:
        given["structured_outputs"] = body.structured_outputs.constraint()
    for kind in ("json", "regex", "choice", "grammar"):
        if (value := getattr(body, f"guided_{kind}")) is not None:
            given[f"guided_{kind}"] = StructuredOutputs.model_validate({kind: value}).constraint()
    if len(given) > 1:
        first, second, *_ = given
        raise invalid(second, f"cannot be set with {first}")
    return next(iter(given.items()), ("response_format", None))


def _schema(response_format: ResponseFormat | None) -> JsonObject | None:
    if response_format is None or response_format.type == "text":
        return None
    if response_format.type == "json_object":
        return {"type": "object"}
    if response_format.json_schema is None:
        raise invalid("response_format.json_schema", 'is required when type is "json_schema"')
    return response_format.json_schema.schema_


# Answers are msgspec's types rather than pydantic's, because one is built for every token.


class Error(Struct):
    message: str
    type: str
    param: str | None
    code: Code


class ErrorAnswer(Struct):
    error: Error


class PromptTokensDetails(Struct):
    cached_tokens: int


class CompletionTokensDetails(Struct):
    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


def error_of(failure: Failure) -> Error:
    status = STATUS[failure.code]
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return Error(failure.message, kind, failure.param, failure.code)


def encode_error(failure: Failure) -> bytes:
    return encode(ErrorAnswer(error_of(failure)))


def finite(logprob: float) -> float:
    """JSON has no minus infinity, so OpenAI's API gives an impossible token a large negative number."""
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


class OpenAiEncoder(ABC):
    """An `Encoder` that leaves the shape of a chunk and of a whole answer to its subclass."""

    def __init__(
        self, body: GenerationBody, answer_id: str, model_name: str, tokenizer: Tokenizer
    ) -> None:
        self._head = answer_id, int(time.time()), model_name, ""
        self._tokenizer = tokenizer
        self._with_ids = body.return_token_ids
        options = body.stream_options
        self._final_usage = bool(options and options.include_usage)
        self._running_usage = bool(options and options.continuous_usage_stats)

    def set_fingerprint(self, system_fingerprint: str) -> None:
        self._head = *self._head[:3], system_fingerprint

    def chunk(self, choice: int, events: list[Event]) -> bytes:
        usage = None
        if self._running_usage:
            usage = next(self._usage(event) for event in events if isinstance(event, UsageEvent))
        return _EVENT % encode(self._chunk(choice, events, usage))

    def end_stream(self, usage: UsageEvent) -> bytes:
        if not self._final_usage:
            return _DONE
        return _EVENT % encode(self._usage_chunk(self._usage(usage))) + _DONE

    def fail_stream(self, failure: Failure) -> bytes:
        return _EVENT % encode_error(failure) + _DONE

    def whole(self, choices: list[list[Event]], usage: UsageEvent) -> bytes:
        return encode(self._whole(choices, self._usage(usage)))

    def _usage(self, usage: UsageEvent) -> Usage:
        prompt, generated = usage.prompt_tokens, usage.generated_tokens
        return Usage(
            prompt,
            generated,
            prompt + generated,
            PromptTokensDetails(usage.cached_tokens),
            CompletionTokensDetails(
                usage.reasoning_tokens, usage.accepted_tokens, usage.rejected_tokens
            ),
        )

    @abstractmethod
    def _chunk(self, index: int, events: list[Event], usage: Usage | None) -> Struct: ...

    @abstractmethod
    def _usage_chunk(self, usage: Usage) -> Struct: ...

    @abstractmethod
    def _whole(self, choices: list[list[Event]], usage: Usage) -> Struct: ...
