"""What OpenAI's completions and chat APIs share: parameters, errors, usage and stream framing."""

import time
from abc import ABC, abstractmethod
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct
from pydantic import BeforeValidator, Field

from pd_engine.api.dialects.body import Body, QueuedBody, at_most
from pd_engine.api.errors import STATUS, invalid
from pd_engine.api.events import Event, UsageEvent
from pd_engine.api.http import limits
from pd_engine.api.request import (
    Conversation,
    GenerationRequest,
    JsonObject,
    OutputOptions,
    Probability,
    Prompt,
    RepetitionPenalty,
    Temperature,
    ToolUse,
    TopK,
)
from pd_engine.api.text.tokenizer import Tokenizer
from pd_engine.protocol.errors import Code, Failure

Finish = Literal["stop", "length", "tool_calls"]
Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_LEAST_LOGPROB = -9999.0
_EVENT = b"data: %b\n\n"
_DONE = _EVENT % b"[DONE]"
_encode = msgspec.json.Encoder().encode


def _stops(value: object) -> object:
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationBody(QueuedBody):
    """The parameters that completions and chat share."""

    REFUSED = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "best_of": (1,),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "prompt_logprobs": (),
        "return_tokens_as_token_ids": (False,),
        "structured_outputs": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
    }

    n: int = Field(1, ge=1, le=limits.CHOICES, description="Choices for each prompt.")
    stream: bool = Field(False, description="Answer with server-sent events.")
    stream_options: StreamOptions | None = Field(
        None,
        description="`include_usage` adds a last event with the usage. "
        "`continuous_usage_stats` puts the choice's usage so far in every event.",
    )
    temperature: Temperature | None = Field(
        None, description="0 is greedy. If unset, the model's, or 1."
    )
    top_p: Probability | None = Field(None, description="If unset, the model's, or 1.")
    top_k: TopK | None = Field(
        None, description="0 and -1 keep every token. If unset, the model's, or 0."
    )
    min_p: Probability | None = Field(None, description="If unset, the model's, or 0.")
    seed: int | None = Field(None, description="The same seed draws the same tokens.")
    presence_penalty: float = Field(0, ge=-2, le=2, description="On tokens generated so far.")
    frequency_penalty: float = Field(0, ge=-2, le=2, description="For each time one was generated.")
    repetition_penalty: RepetitionPenalty | None = Field(
        None,
        description="On tokens of the prompt and the answer. If unset, the model's, or 1.",
    )
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], at_most(limits.BIASED_TOKENS)
    ] = Field({}, description="Token id to a bias from -100 to 100.")
    stop: Annotated[
        list[Stop],
        at_most(limits.STOP_STRINGS),
        BeforeValidator(_stops, json_schema_input_type=Stop | list[Stop]),
    ] = Field([], description="Text that ends the answer, and is left out of it.")
    stop_token_ids: Annotated[list[int], at_most(limits.STOP_TOKENS)] = Field(
        [], description="Tokens that do the same."
    )
    include_stop_str_in_output: bool = Field(False, description="Keep what ended the answer.")
    ignore_eos: bool = Field(False, description="Go on past the model's own stop tokens.")
    min_tokens: int = Field(0, ge=0, description="Nothing stops the answer before this many.")
    response_format: ResponseFormat | None = Field(
        None, description="`text`, `json_object` or `json_schema`."
    )
    skip_special_tokens: bool = Field(True, description="Leave special tokens out of the text.")
    return_token_ids: bool = Field(
        False, description="Add `token_ids` to each choice, and `prompt_token_ids`."
    )
    cache_salt: str = Field(
        "", max_length=1024, description="Requests share cached prefixes only if their salts agree."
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
    tool_use: ToolUse | None = None,
) -> GenerationRequest:
    """Joins the shared parameters to those that each of the two APIs works out in its own way."""
    options = body.stream_options
    must_call = tool_use and tool_use.required
    return GenerationRequest(
        prompt=prompt,
        add_special_tokens=add_special_tokens,
        n=body.n,
        max_tokens=max_tokens,
        default_max_tokens=default_max_tokens,
        min_tokens=body.min_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        seed=body.seed,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=body.logit_bias,
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        response_schema=None if must_call else _schema(body.response_format),
        tool_use=tool_use,
        cache_salt=body.cache_salt,
        output=OutputOptions(
            stream=body.stream,
            stop=body.stop,
            include_stop=body.include_stop_str_in_output,
            skip_special_tokens=body.skip_special_tokens,
            token_ids=body.return_token_ids,
            running_usage=bool(body.stream and options and options.continuous_usage_stats),
        ),
    )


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


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


def encode_error(failure: Failure) -> bytes:
    status = STATUS[failure.code]
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return _encode(ErrorAnswer(Error(failure.message, kind, failure.param, failure.code)))


def finite(logprob: float) -> float:
    """JSON has no minus infinity, so OpenAI's API gives an impossible token a large negative number."""
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


class OpenAiEncoder(ABC):
    """An `Encoder` that leaves the shape of a chunk and of a whole answer to its subclass."""

    def __init__(
        self, body: GenerationBody, answer_id: str, model_name: str, tokenizer: Tokenizer
    ) -> None:
        self._head = answer_id, int(time.time()), model_name
        self._tokenizer = tokenizer
        self._with_ids = body.return_token_ids
        options = body.stream_options
        self._final_usage = bool(options and options.include_usage)
        self._running_usage = bool(options and options.continuous_usage_stats)

    def chunk(self, choice: int, events: list[Event]) -> bytes:
        usage = None
        if self._running_usage:
            usage = next(self._usage(event) for event in events if isinstance(event, UsageEvent))
        return _EVENT % _encode(self._chunk(choice, events, usage))

    def end_stream(self, usage: UsageEvent) -> bytes:
        if not self._final_usage:
            return _DONE
        return _EVENT % _encode(self._usage_chunk(self._usage(usage))) + _DONE

    def fail_stream(self, failure: Failure) -> bytes:
        return _EVENT % encode_error(failure) + _DONE

    def whole(self, choices: list[list[Event]], usage: UsageEvent) -> bytes:
        return _encode(self._whole(choices, self._usage(usage)))

    def _usage(self, usage: UsageEvent) -> Usage:
        prompt, generated = usage.prompt_tokens, usage.generated_tokens
        return Usage(
            prompt,
            generated,
            prompt + generated,
            PromptTokensDetails(usage.cached_tokens),
            CompletionTokensDetails(usage.reasoning_tokens),
        )

    @abstractmethod
    def _chunk(self, index: int, events: list[Event], usage: Usage | None) -> Struct: ...

    @abstractmethod
    def _usage_chunk(self, usage: Usage) -> Struct: ...

    @abstractmethod
    def _whole(self, choices: list[list[Event]], usage: Usage) -> Struct: ...
