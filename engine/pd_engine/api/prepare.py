"""From a validated body to orders: the one place where a request is tokenized. Runs off the loop."""

import secrets
from dataclasses import dataclass

from msgspec.structs import replace

from pd_engine.api.dialects.openai import ChatBody, CompletionBody, Generation, Prompt
from pd_engine.api.errors import invalid
from pd_engine.api.grammar import rules as constraints
from pd_engine.api.grammar.rules import Constraint
from pd_engine.api.http import limits
from pd_engine.api.interface import ServedModel
from pd_engine.api.text.model_info import Model
from pd_engine.api.text.tokenizer import Vocabulary
from pd_engine.api.text.tool_calls import CLOSING_TAG, OPENING_TAG
from pd_engine.protocol.errors import Code, RequestError
from pd_engine.protocol.request import EngineRequest
from pd_engine.protocol.sampling import Sampling

_COMPLETION_TOKENS = 16
_SEEDS = 2**63


@dataclass(frozen=True, slots=True)
class Job:
    body: CompletionBody | ChatBody
    orders: list[EngineRequest]
    """The `n` choices of the first prompt, then those of the next."""
    constraint: Constraint
    vocabulary: Vocabulary
    hidden: frozenset[int]
    """Tokens that add nothing to the text."""
    echoes: list[str]
    """Each prompt's text, if the answer should begin with it."""


def prepare(
    body: CompletionBody | ChatBody, request_id: str, served: ServedModel, model: Model
) -> Job:
    vocabulary = model.vocabulary
    prompts: list[Prompt]
    if isinstance(body, ChatBody):
        template = model.template_for(body)
        constraint = constraints.for_chat(body, template)
        prompts, param = [template.render(body)], "messages"
        wanted, otherwise = body.max_completion_tokens or body.max_tokens, served.context_tokens
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        logprobs, echo = body.top_logprobs if body.logprobs else None, False
    else:
        constraint = constraints.for_format(body.response_format)
        prompts, param = body.prompt, "prompt"
        if body.max_tokens == 0 and not body.echo:
            raise invalid("max_tokens", "should be at least 1, unless echo is true")
        # Scoring a prompt still samples one token, which the answer leaves out.
        wanted, otherwise = 1 if body.max_tokens == 0 else body.max_tokens, _COMPLETION_TOKENS
        logprobs, echo = body.logprobs, body.echo
    if len(prompts) * body.n > limits.TOTAL_CHOICES:
        asked = f"{len(prompts)} prompts with n = {body.n}"
        raise invalid("prompt", f"{asked} make more than {limits.TOTAL_CHOICES} choices")

    common = replace(
        _sampling(body, model, constraint),
        logprobs=logprobs,
        prompt_logprobs=logprobs if echo else None,
    )
    orders: list[EngineRequest] = []
    echoes = []
    for prompt in prompts:
        tokens = _tokens(prompt, param, body.add_special_tokens, model, served.context_tokens)
        room = _room(len(tokens), wanted, served.context_tokens, param)
        max_tokens = wanted or min(room, max(otherwise, body.min_tokens))
        if body.min_tokens > max_tokens:
            raise invalid("min_tokens", f"the answer can have at most {max_tokens} tokens")
        seed = secrets.randbelow(_SEEDS) if body.seed is None else body.seed % _SEEDS
        for choice in range(body.n):
            sampling = replace(common, max_tokens=max_tokens, seed=seed, choice=choice)
            index = len(orders)
            orders.append(
                EngineRequest(
                    request_id, index, served.fingerprint, tokens, sampling, body.cache_salt
                )
            )
        if echo:
            echoes.append(prompt if isinstance(prompt, str) else vocabulary.decode(prompt))

    hidden = vocabulary.special if body.skip_special_tokens else frozenset()
    if constraint.calling:
        hidden = vocabulary.special - {vocabulary.find(OPENING_TAG), vocabulary.find(CLOSING_TAG)}
    return Job(body, orders, constraint, vocabulary, hidden, echoes)


def _sampling(body: Generation, model: Model, constraint: Constraint) -> Sampling:
    """What all of a request's orders share."""
    model.check_tokens(body.stop_token_ids, "stop_token_ids")
    model.check_tokens(list(body.logit_bias), "logit_bias")
    for name in ("ignore_eos", "min_tokens"):
        if constraint.grammar and getattr(body, name):
            raise invalid(name, f"cannot be set with {constraint.param}, whose schema sets the end")
    given = body.model_dump(include=set(model.defaults), exclude_none=True)
    chosen = model.defaults | given
    if not 0 < chosen["top_k"] < model.vocab_size:
        chosen["top_k"] = 0
    if chosen["top_p"] == 0 or chosen["temperature"] < 1e-5:
        chosen |= {"temperature": 0.0, "top_p": 1.0}
    stop_tokens = {*body.stop_token_ids, *(() if body.ignore_eos else model.stop_tokens)}
    return Sampling(
        max_tokens=1,
        min_tokens=body.min_tokens,
        stop_tokens=tuple(sorted(stop_tokens)),
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=tuple(body.logit_bias.items()),
        grammar=constraint.grammar,
        **chosen,
    )


def _tokens(prompt: Prompt, param: str, add_special: bool, model: Model, context: int) -> list[int]:
    if isinstance(prompt, str):
        if model.vocabulary.surely_exceeds(prompt, context):
            raise _exceeded(param, context, f"the prompt has {len(prompt)} characters")
        prompt = model.vocabulary.encode(prompt, add_special_tokens=add_special)
    if not prompt:
        raise invalid(param, "has no tokens, and the model needs at least one")
    model.check_tokens(prompt, param)
    return prompt


def _room(prompt_tokens: int, wanted: int | None, context: int, param: str) -> int:
    room = context - prompt_tokens
    if room < (wanted or 1):
        asked = f"the prompt has {prompt_tokens} and the answer needs {wanted or 'at least 1'}"
        raise _exceeded(param, context, asked)
    return room


def _exceeded(param: str, context: int, asked: str) -> RequestError:
    # Clients such as LangChain and LiteLLM recognize this error by "maximum context length".
    message = f"This model's maximum context length is {context} tokens, but {asked}"
    return RequestError(Code.CONTEXT_LENGTH_EXCEEDED, message, param)
