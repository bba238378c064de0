"""The parameters that every generation route takes, whichever API it belongs to."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from pd_engine.api.dialects.body import QueuedBody, at_most
from pd_engine.api.http import limits
from pd_engine.api.request import (
    Conversation,
    GenerationRequest,
    OutputOptions,
    Probability,
    Prompt,
    RepetitionPenalty,
    Temperature,
    TopK,
)


def _stops(value: object) -> object:
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[
    list[Stop],
    at_most(limits.STOP_STRINGS),
    BeforeValidator(_stops, json_schema_input_type=Stop | list[Stop]),
]


class SamplingBody(QueuedBody):
    stream: bool = Field(False, description="Answer with server-sent events.")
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
    stop_token_ids: Annotated[list[int], at_most(limits.STOP_TOKENS)] = Field(
        [], description="Tokens that end the answer."
    )
    ignore_eos: bool = Field(False, description="Go on past the model's own stop tokens.")
    min_tokens: int = Field(0, ge=0, description="Nothing stops the answer before this many.")
    cache_salt: str = Field(
        "", max_length=1024, description="Requests share cached prefixes only if their salts agree."
    )


def to_request(body: SamplingBody, prompt: list[Prompt] | Conversation) -> GenerationRequest:
    """Each dialect then replaces the fields that it has parameters for."""
    return GenerationRequest(
        prompt=prompt,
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
        cache_salt=body.cache_salt,
        output=OutputOptions(stream=body.stream),
    )
