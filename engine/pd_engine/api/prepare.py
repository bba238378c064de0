"""Turns a request into one engine request for each choice.

This is the only place where a request is tokenized. It can be slow, so it runs in a thread.
"""

import secrets
from dataclasses import dataclass

from msgspec.structs import replace

from pd_engine.api.answer_memory import AnswerSize, answer_size, text_bytes
from pd_engine.api.errors import invalid, too_large
from pd_engine.api.grammar import rules
from pd_engine.api.grammar.rules import Constraint
from pd_engine.api.http import limits
from pd_engine.api.interface import ServedModel
from pd_engine.api.request import Conversation, GenerationRequest, OutputOptions, Prompt
from pd_engine.api.text.model_info import ModelInfo
from pd_engine.api.text.tokenizer import Tokenizer
from pd_engine.protocol.errors import Code, RequestError
from pd_engine.protocol.request import EngineRequest
from pd_engine.protocol.sampling import Sampling

_SEEDS = 2**63


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    """A request once it is tokenized for one model: what to submit, and how to decode the answer."""

    choices: list[EngineRequest]
    """The `n` choices of the first prompt, then those of the next."""
    n: int
    constraint: Constraint
    output: OutputOptions
    tokenizer: Tokenizer
    hidden_tokens: frozenset[int]
    """Tokens that add nothing to the text."""
    size: AnswerSize

    def use_grammar(self, grammar: str) -> None:
        """Replaces the constraint's grammar, before the choices are submitted."""
        for choice in self.choices:
            choice.sampling = replace(choice.sampling, grammar=grammar)


def prepare(
    request: GenerationRequest, request_id: str, served: ServedModel, model: ModelInfo
) -> PreparedRequest:
    prompts: list[Prompt]
    if isinstance(request.prompt, Conversation):
        chat, template = request.prompt, model.template_for(request.prompt)
        text = template.render(chat, request.tool_use.allowed if request.tool_use else [])
        constraint = rules.for_chat(request, chat, text, template, model.tokenizer)
        prompts, param = [text], "messages"
    else:
        constraint = rules.for_completion(request, model.tokenizer)
        prompts, param = request.prompt, "prompt"
    if len(prompts) * request.n > limits.TOTAL_CHOICES:
        asked = f"{len(prompts)} prompts with n = {request.n}"
        raise invalid("prompt", f"{asked} make more than {limits.TOTAL_CHOICES} choices")

    common = _common_sampling(request, model, constraint)
    choices: list[EngineRequest] = []
    prompt_tokens = echoed_bytes = certain_tokens = 0
    for prompt in prompts:
        tokens = _tokens(prompt, param, request.add_special_tokens, model, served.context_tokens)
        max_tokens = _max_tokens(request, len(tokens), served.context_tokens, param)
        prompt_tokens += len(tokens)
        if prompt_tokens > limits.PROMPT_TOKENS:
            raise too_large(param, f"the prompts have more than {limits.PROMPT_TOKENS} tokens")
        echoed_bytes += text_bytes(prompt, model.tokenizer) if request.output.echo else 0
        may_stop = common.stop_tokens or request.output.stop
        certain_tokens += request.min_tokens if may_stop else max_tokens
        seed = secrets.randbelow(_SEEDS) if request.seed is None else request.seed % _SEEDS
        for choice in range(request.n):
            sampling = replace(common, max_tokens=max_tokens, seed=seed, choice=choice)
            choices.append(
                EngineRequest(
                    request_id,
                    len(choices),
                    served.fingerprint,
                    tokens,
                    sampling,
                    request.cache_salt,
                )
            )
    hidden = _hidden_tokens(request.output, constraint, model.tokenizer)
    size = answer_size(request, prompt_tokens, echoed_bytes, certain_tokens)
    return PreparedRequest(
        choices, request.n, constraint, request.output, model.tokenizer, hidden, size
    )


def _common_sampling(
    request: GenerationRequest, model: ModelInfo, constraint: Constraint
) -> Sampling:
    """What all choices share. The caller fills in the length, the seed and the choice."""
    model.check_tokens(request.stop_token_ids, "stop_token_ids")
    model.check_tokens(list(request.logit_bias), "logit_bias")
    for name in ("ignore_eos", "min_tokens"):
        if constraint.grammar and getattr(request, name):
            raise invalid(name, f"cannot be set with {constraint.param}, whose schema sets the end")
    chosen = {
        name: default if (given := getattr(request, name)) is None else given
        for name, default in model.defaults.items()
    }
    if not 0 < chosen["top_k"] < model.vocab_size:
        chosen["top_k"] = 0
    if chosen["top_p"] == 0 or chosen["temperature"] < 1e-5:
        chosen |= {"temperature": 0.0, "top_p": 1.0}
    stop_tokens = {*request.stop_token_ids, *(() if request.ignore_eos else model.stop_tokens)}
    return Sampling(
        max_tokens=1,
        min_tokens=request.min_tokens,
        stop_tokens=tuple(sorted(stop_tokens)),
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        logit_bias=tuple(request.logit_bias.items()),
        logprobs=request.logprobs,
        prompt_logprobs=request.prompt_logprobs,
        grammar=constraint.grammar,
        **chosen,
    )


def _tokens(
    prompt: Prompt, param: str, add_special: bool, model: ModelInfo, context: int
) -> list[int]:
    if isinstance(prompt, str):
        if model.tokenizer.surely_exceeds(prompt, context):
            raise _exceeded(param, context, f"the prompt has {len(prompt)} characters")
        prompt = model.tokenizer.encode(prompt, add_special_tokens=add_special)
    if not prompt:
        raise invalid(param, "has no tokens, and the model needs at least one")
    model.check_tokens(prompt, param)
    return prompt


def _max_tokens(request: GenerationRequest, prompt_tokens: int, context: int, param: str) -> int:
    room, wanted = context - prompt_tokens, request.max_tokens
    if room < (wanted or 1):
        asked = f"the prompt has {prompt_tokens} and the answer needs {wanted or 'at least 1'}"
        raise _exceeded(param, context, asked)
    max_tokens = wanted or min(room, max(request.default_max_tokens or room, request.min_tokens))
    if request.min_tokens > max_tokens:
        raise invalid("min_tokens", f"the answer can have at most {max_tokens} tokens")
    return max_tokens


def _exceeded(param: str, context: int, asked: str) -> RequestError:
    # Clients such as LangChain and LiteLLM recognize this error by "maximum context length".
    message = f"This model's maximum context length is {context} tokens, but {asked}"
    return RequestError(Code.CONTEXT_LENGTH_EXCEEDED, message, param)


def _hidden_tokens(
    output: OutputOptions, constraint: Constraint, tokenizer: Tokenizer
) -> frozenset[int]:
    # The parsers must see their own marks, and any other special token would confuse that of calls.
    if output.skip_special_tokens or constraint.expected_calls:
        return tokenizer.special - {tokenizer.added.get(mark) for mark in constraint.marks}
    return frozenset()
