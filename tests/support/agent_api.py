"""Reads the answers of the Responses and Messages APIs strictly, with their clients' own types."""

import json

import anthropic.types
import openai.types.responses
from pydantic import TypeAdapter
from tokenizers import Tokenizer

from tests.support.scripted_api import tiny_assets

EVENT_TYPES = {
    "/v1/responses": TypeAdapter(openai.types.responses.ResponseStreamEvent),
    "/v1/messages": TypeAdapter(anthropic.types.RawMessageStreamEvent),
}
LEAST_BODIES = {
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 500},
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}

_TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\n' ~ tools | tojson }}
  {{- '\nCall as <tool_call>\n{"name": NAME, "arguments": {}}\n</tool_call><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}{{ '<|im_start|>' ~ message.role ~ '\n' }}
  {%- if message.reasoning_content %}{{ '<think>' ~ message.reasoning_content ~ '</think>' }}{% endif %}
  {{- message.content }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>\n{"name": "' ~ call.function.name ~ '", "arguments": ' }}
    {{- call.function.arguments | tojson ~ '}\n</tool_call>' }}
  {%- endfor %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}
  {%- if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""


def agent_assets():
    """The tiny model, with a template that has reasoning and Hermes's calls."""
    return tiny_assets(chat_template=_TEMPLATE)


def call_text(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def named_events(text):
    """The JSON of each event of a stream, which must be named for its type."""
    *blocks, nothing = text.split("\n\n")
    assert nothing == ""
    events = []
    for block in blocks:
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def typed_events(path, text):
    """Unlike the clients, which build their objects unchecked, this validates every field."""
    return [EVENT_TYPES[path].validate_python(event, strict=True) for event in named_events(text)]


def last_prompt(api):
    tokenizer = Tokenizer.from_buffer(api.coordinator.served.assets.files["tokenizer.json"])
    return tokenizer.decode(api.coordinator.requests[-1].prompt, skip_special_tokens=False)
