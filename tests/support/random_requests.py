"""Seeded requests that are valid, with values from the whole permitted range of every parameter.

A value is at either end of its range one time in five, and else as likely to be small as large.
"""

import json
import math
import random

from pd_engine.api.dialects.sampling import SamplingBody
from pd_engine.api.http import limits
from tests.support.checkpoints import CONTEXT_TOKENS, VOCAB_SIZE
from tests.support.random_schemas import random_schema
from tests.support.scripted_api import events

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
_LETTERS = 'abt he\n"\\\0é你🙂<|>'
_TEMPLATE_TOKENS = 32
"""More than the tiny model's template adds for each message."""


class Draws(random.Random):
    def count(self, low, high):
        spread = math.floor(math.exp(self.uniform(0, math.log(high - low + 2)))) - 1
        return self.choice([low, high, *[min(low + spread, high)] * 3])

    def number(self, low, high):
        near = [math.nextafter(low, high), math.nextafter(high, low)]
        return self.choice([low, high, self.choice(near), *[self.uniform(low, high)] * 2])

    def flag(self):
        return self.random() < 0.5

    def text(self, shortest, longest):
        return "".join(self.choices(_LETTERS, k=self.count(shortest, longest)))

    def tokens(self, fewest, most):
        return self.choices(range(VOCAB_SIZE), k=self.count(fewest, most))

    def some(self, parameters):
        share = self.choice([0.1, 0.5, 1])
        return {name: draw(self) for name, draw in parameters.items() if self.random() < share}


_SAMPLING = {
    "temperature": lambda d: d.number(0, d.choice([2, 100])),
    "top_p": lambda d: d.number(0, 1),
    "top_k": lambda d: d.count(-1, d.choice([VOCAB_SIZE, 2**70])),
    "min_p": lambda d: d.number(0, 1),
    "seed": lambda d: d.choice([-1, 1]) * d.count(0, 2**70),
    "presence_penalty": lambda d: d.number(-2, 2),
    "frequency_penalty": lambda d: d.number(-2, 2),
    "repetition_penalty": lambda d: d.number(0.01, 100),
    "logit_bias": lambda d: {
        str(t): d.number(-100, 100) for t in d.tokens(0, limits.BIASED_TOKENS)
    },
    "stop": lambda d: (
        [d.text(1, limits.STOP_CHARACTERS) for _ in range(d.count(0, limits.STOP_STRINGS))]
        if d.flag()
        else d.text(0, limits.STOP_CHARACTERS)
    ),
    "stop_token_ids": lambda d: d.tokens(0, limits.STOP_TOKENS),
    "include_stop_str_in_output": Draws.flag,
    "ignore_eos": Draws.flag,
    "skip_special_tokens": Draws.flag,
    "add_special_tokens": Draws.flag,
    "return_token_ids": Draws.flag,
    "stream": Draws.flag,
    "stream_options": lambda d: {"include_usage": d.flag(), "continuous_usage_stats": d.flag()},
    "cache_salt": lambda d: d.text(0, 1024),
    "priority": lambda d: d.choice([-1, 1]) * d.count(0, limits.PRIORITY),
}
_CHAT = {
    "reasoning_effort": lambda d: d.choice(["none", "high", d.text(0, 100)]),
    "chat_template_kwargs": lambda d: {d.text(0, 9): d.text(0, 9), "enable_thinking": d.flag()},
    "parallel_tool_calls": Draws.flag,
}


def random_request(seed, most_tokens, grammar_share=0.2):
    """Returns a path and a body, whose prompts and answers each add up to at most `most_tokens`."""
    d = Draws(seed)
    path, body = d.choice([COMPLETIONS, CHAT]), d.some(_SAMPLING)
    n = body["n"] = d.count(1, min(limits.CHOICES, most_tokens))
    prompts = 1 if path == CHAT else d.count(1, min(limits.TOTAL_CHOICES, most_tokens) // n)
    room = min(CONTEXT_TOKENS - 4 * _TEMPLATE_TOKENS, most_tokens // (n * prompts))
    max_tokens = body["max_tokens"] = d.count(1, room)
    longest = min(CONTEXT_TOKENS - max_tokens, most_tokens // prompts)
    if d.flag():
        body["min_tokens"] = d.count(0, max_tokens)
    body |= _completion(d, prompts, longest) if path == COMPLETIONS else _chat(d, longest)
    if path == CHAT and d.flag():
        body["max_completion_tokens"] = body.pop("max_tokens")
    if d.random() < grammar_share:
        body |= _grammar(d, path) | {"ignore_eos": False, "min_tokens": 0}
    if "tools" in body:  # They are described in the prompt, and take most of the context.
        body["messages"] = [{"role": "user", "content": "a"}]
        for name in body.keys() & {"max_tokens", "max_completion_tokens"}:
            body[name] = min(body[name], 64)
    if path == CHAT and d.random() < 0.4:
        return d.choice([_as_response, _as_message])(d, body)
    return path, body


def _shared_part(chat):
    """The parameters that every dialect takes, the length of the answer, and its schema."""
    shared = {*SamplingBody.model_fields, "chat_template_kwargs"}
    schema = chat.get("response_format", {}).get("json_schema")
    most = chat.get("max_completion_tokens") or chat["max_tokens"]
    answer_format = schema and {"type": "json_schema"} | schema
    return {name: chat[name] for name in shared & chat.keys()}, most, answer_format


def _as_response(d, chat):
    body, most, answer_format = _shared_part(chat)
    body |= {
        "input": chat["messages"],
        "max_output_tokens": most,
        "text": {"format": answer_format},
    }
    body |= {"instructions": d.text(0, 4), "reasoning": {"effort": chat.get("reasoning_effort")}}
    body["metadata"] = {str(key): d.text(0, 512) for key in range(d.count(0, limits.METADATA))}
    return RESPONSES, body


def _as_message(d, chat):
    body, most, answer_format = _shared_part(chat)
    roles = {"developer": "system"}
    messages = [
        {
            "role": roles.get(each["role"], each["role"]),
            "content": [{"type": "text", "text": each["content"]}],
        }
        for each in chat["messages"]
    ]
    body |= {"messages": messages, "max_tokens": most, "stop_sequences": chat.get("stop")}
    body |= {"system": d.text(0, 4), "thinking": {"type": d.choice(["enabled", "disabled"])}}
    return MESSAGES, body | {"output_config": {"format": answer_format}}


def _completion(d, prompts, longest):
    def prompt():
        # A character takes up to four tokens, and the tokenizer may add one.
        return d.text(1, (longest - 1) // 4) if as_text else d.tokens(1, longest)

    as_text = longest > 4 and d.flag()
    batch = [prompt() for _ in range(prompts)]
    body = {"prompt": batch[0] if prompts == 1 and d.flag() else batch, "echo": d.flag()}
    return body | d.some({"logprobs": lambda d: d.count(0, limits.TOP_LOGPROBS)})


def _chat(d, longest):
    count = d.count(1, max(1, longest // (4 * _TEMPLATE_TOKENS)))
    characters = max(0, longest // count - 2 * _TEMPLATE_TOKENS) // 4
    roles = [*d.choices(["system", "developer", "user", "assistant"], k=count - 1), "user"]
    body = {"messages": [{"role": role, "content": d.text(0, characters)} for role in roles]}
    body |= d.some(_CHAT)
    body[d.choice(["add_generation_prompt", "continue_final_message"])] = d.flag()
    if d.flag():
        body |= {"logprobs": True, "top_logprobs": d.count(0, limits.TOP_LOGPROBS)}
    return body


def _grammar(d, path):
    schema = random_schema(d)
    formats = [
        {"type": "text"},
        {"type": "json_object"},
        {"type": "json_schema", "json_schema": {"schema": schema}},
    ]
    ways = [{"response_format": d.choice(formats)}]
    kind, value = d.choice(
        [
            ("json", schema),
            ("regex", f"[a-f]{{{d.count(1, 200)}}}(é|你)?"),
            ("choice", [f"{n}{d.text(0, 4)}" for n in range(d.count(1, limits.ANSWER_CHOICES))]),
            ("grammar", 'start: "(" start ")" | /[0-9]+/'),
        ]
    )
    ways.append(d.choice([{"structured_outputs": {kind: value}}, {f"guided_{kind}": value}]))
    if path == CHAT:
        parameters = {"type": "object", "properties": {"a": schema}, "$defs": schema["$defs"]}
        tools = [{"function": {"name": f"f{n}"}} for n in range(d.count(1, limits.TOOLS))]
        tools[0]["function"] |= {"parameters": parameters, "strict": d.flag()}
        choice = d.choice(["none", "required", {"function": {"name": "f0"}}])
        tools = tools[:64] if choice == "required" else tools  # All would fill the context.
        ways.append({"tools": tools, "tool_choice": choice})
    return d.choice(ways)


def assert_answers(body, response):
    """Checks what must be true of the answer to a random request, whatever the model says."""
    if response.status_code == 413 and body.get("echo") and "logprobs" in body:
        assert "the answer would take" in response.text  # Its prompts' logprobs, `n` times.
        return
    assert response.status_code == 200, response.text
    if "n" not in body:
        _check_other_dialect(body, response)
        return
    documents = events(response) if body.get("stream") else [response.json()]
    assert [document for document in documents if "error" in document] == []
    prompt = body.get("prompt", "")
    prompts = len(prompt) if isinstance(prompt, list) and not isinstance(prompt[0], int) else 1
    choices = [[] for _ in range(prompts * body["n"])]
    for document in documents:
        for part in document["choices"]:
            choices[part["index"]].append(part)
    generated = [_check_choice(body, parts) for parts in choices]
    has_total = not body.get("stream") or body.get("stream_options", {}).get("include_usage")
    if has_total and body.get("return_token_ids"):
        assert documents[-1]["usage"]["completion_tokens"] == sum(generated)


def _check_other_dialect(body, response):
    if body.get("stream"):
        lines = response.text.split("\n")
        documents = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        assert documents[-1]["type"] in (
            "message_stop",
            "response.completed",
            "response.incomplete",
        )
        last = documents[-1].get("response") or documents[-2]
    else:
        last = response.json()
    most = body.get("max_tokens") or body["max_output_tokens"]
    assert max(1, body.get("min_tokens", 0)) <= last["usage"]["output_tokens"] <= most


def _check_choice(body, parts):
    """Returns the number of its token ids."""
    *earlier, finish = [part["finish_reason"] for part in parts]
    assert finish in ("stop", "length", "tool_calls") and not any(earlier)
    most = body.get("max_completion_tokens") or body["max_tokens"]
    tokens = [token for part in parts for token in part.get("token_ids") or ()]
    if body.get("return_token_ids"):
        assert max(1, body.get("min_tokens", 0)) <= len(tokens) <= most
        assert finish != "length" or len(tokens) == most
        assert set(tokens[:-1]).isdisjoint(body.get("stop_token_ids", ()))
    if not any(map(body.get, ("min_tokens", "include_stop_str_in_output", "echo", "tools"))):
        said = (part.get("message") or part.get("delta") or part for part in parts)
        text = "".join(each.get("content") or each.get("text") or "" for each in said)
        stops = body.get("stop", [])
        assert not any(
            stop in text for stop in ([stops] if isinstance(stops, str) else stops) if stop
        )
    for table in filter(None, (part["logprobs"] for part in parts)):
        assert all(
            len(row["top_logprobs"]) == body["top_logprobs"] for row in table.get("content", ())
        )
        assert all(logprob is None or logprob <= 0 for logprob in table.get("token_logprobs", ()))
    return len(tokens)
