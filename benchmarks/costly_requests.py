"""The costliest request that each limit allows. Every one is valid, and should be answered with 200.

They are meant for a model with at least 512 tokens in its vocabulary, and a chat template. Encode them
with `json.dumps(body, separators=(",", ":"))`, which keeps them within the limits.
"""

from collections.abc import Iterator
from typing import Any

from pd_engine.api.answer_memory import logprobs_bytes
from pd_engine.api.http import limits

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_USER = {"role": "user", "content": "a"}
_TOP = limits.TOP_LOGPROBS

Body = dict[str, Any]


def bodies(context_tokens: int, space_token: int) -> Iterator[tuple[str, str, Body]]:
    """Yields a name, a path and a body, one at a time, since together they are large.

    `space_token` is the id of a token that is nothing but spaces.
    """
    yield from _large_bodies(context_tokens)
    yield from _large_answers(context_tokens)
    yield from _costly_tokens(context_tokens, space_token)
    yield from _schemas()


def _prompt(length: int, mark: int = 0) -> list[int]:
    """No two marks below 65,536 share a block in the prefix cache."""
    return [256 + mark % 256, 256 + mark // 256, *[300] * (length - 2)][:length]


def _large_bodies(context_tokens: int) -> Iterator[tuple[str, str, Body]]:
    one = {"prompt": "a", "max_tokens": 1}
    yield "body bytes", COMPLETIONS, one | {"user": "a" * (limits.BODY_BYTES - 100)}
    yield "half characters", COMPLETIONS, one | {"user": "\ud83d" * (limits.BODY_BYTES // 6 - 100)}
    yield "JSON values", COMPLETIONS, one | {"user": [0.5] * (limits.JSON_VALUES - 100)}
    yield "JSON nodes", COMPLETIONS, one | {"user": [{}] * (limits.JSON_NODES - 100)}
    length = min(context_tokens - 1, (limits.JSON_VALUES - 1000) // limits.TOTAL_CHOICES)
    # The prompts differ only at their ends, so that with a prefix cache the model has little to do.
    batch = [[*_prompt(length - 2), *_prompt(2, mark)] for mark in range(limits.TOTAL_CHOICES)]
    yield "prompts", COMPLETIONS, {"prompt": batch, "max_tokens": 1}
    text = "a ~" * (limits.TOKENIZE_CHARACTERS // 3)
    yield "tokenize", "/tokenize", {"prompt": text, "return_token_strs": True}
    yield "messages", "/tokenize", {"messages": [_USER] * limits.MESSAGES}
    yield "detokenize", "/detokenize", {"tokens": [300] * (limits.JSON_VALUES - 100)}


def _large_answers(context_tokens: int) -> Iterator[tuple[str, str, Body]]:
    rows = int(0.9 * limits.ANSWER_BYTES) // logprobs_bytes(_TOP)
    scored = {"echo": True, "logprobs": _TOP, "max_tokens": 1}
    length = min(context_tokens - 1, rows)
    longest = {"prompt": _prompt(length, 1), "n": min(limits.CHOICES, rows // length)}
    yield "prompt logprobs", COMPLETIONS, scored | longest
    yield "prompt logprobs, streamed", COMPLETIONS, scored | longest | {"stream": True}
    tokens = min(context_tokens - 100, rows // limits.CHOICES)
    many = {"n": limits.CHOICES, "max_tokens": tokens, "ignore_eos": True}
    yield "logprobs", CHAT, many | {"messages": [_USER], "logprobs": True, "top_logprobs": _TOP}
    length = min(context_tokens - 2, 100_000)
    repeated = {"echo": True, "return_token_ids": True, "max_tokens": 2, "n": limits.CHOICES}
    yield "echo", COMPLETIONS, repeated | {"prompt": _prompt(length // 2, 2)}


def _costly_tokens(context_tokens: int, space_token: int) -> Iterator[tuple[str, str, Body]]:
    half = " " * (limits.STOP_CHARACTERS // 2 - 1)
    stops = [f"{half}{number:02}{half}" for number in range(limits.STOP_STRINGS)]
    tokens = min(context_tokens - 100, limits.STOP_CHARACTERS)
    spaces = {"logit_bias": {space_token: 100}, "max_tokens": tokens, "stream": True}
    yield "stop strings", COMPLETIONS, spaces | {"prompt": "a", "stop": stops, "n": 16}
    prompts = [_prompt(8, mark) for mark in range(limits.TOTAL_CHOICES // limits.CHOICES)]
    sampling = {
        "logit_bias": dict.fromkeys(range(512), 1),
        "stop_token_ids": list(range(limits.STOP_TOKENS)),
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.1,
        "top_p": 0.9,
        "min_tokens": 16,
        "logprobs": _TOP,
        "stream": True,
        "stream_options": {"continuous_usage_stats": True},
    }
    yield "choices", COMPLETIONS, sampling | {"prompt": prompts, "n": limits.CHOICES}


def _answer(schema: Body) -> Body:
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    return {"messages": [_USER], "max_tokens": 16, "response_format": response_format}


def slow_schema(ranges: int, mark: int) -> Body:
    """Each range of numbers takes about half a millisecond to compile. Each mark gives a new schema."""
    properties = {
        f"p{mark}_{n}": {"type": "number", "minimum": -1234.567 * n, "maximum": 98765.4321 * n + 1}
        for n in range(ranges)
    }
    return _answer({"type": "object", "properties": properties, "required": list(properties)})


def _schemas() -> Iterator[tuple[str, str, Body]]:
    words = [f"{number * 7919:016x}" for number in range((limits.SCHEMA_BYTES - 1000) // 20)]
    yield "schema bytes", CHAT, _answer({"enum": words}) | {"n": limits.CHOICES}
    optional = {f"p{number}": {"type": "integer"} for number in range(200)}
    schema = {"type": "object", "properties": optional, "additionalProperties": False}
    yield "optional properties", CHAT, _answer(schema) | {"n": limits.CHOICES}
    choices = [f"{number:x}" for number in range(limits.ANSWER_CHOICES)]
    one_of = {"prompt": "a", "n": limits.CHOICES, "structured_outputs": {"choice": choices}}
    yield "answer choices", COMPLETIONS, one_of
    tools = [{"function": {"name": f"f{number}"}} for number in range(limits.TOOLS)]
    yield "tools", "/tokenize", {"messages": [_USER], "tools": tools}
