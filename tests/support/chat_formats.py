"""Small chat templates in each format, and a turn in each as its models write one.

The turns are spelt out here, so that they check the table in `api/text/formats.py` and do not repeat
it. Each template has the habits of its family's published ones, such as what it refuses.
"""

import functools
import json

import tokenizers

from pd_engine.api.text.model_info import ModelInfo
from pd_engine.api.text.template import ChatSettings
from pd_engine.protocol.assets import Assets
from tests.support.scripted_api import tiny_assets

TIDE = {
    "type": "object",
    "properties": {
        "port": {"enum": ["Brest", "Cork"], "description": "Where."},
        "note": {"type": "string", "description": "Why."},
        "days": {"type": "array", "items": {"type": "integer"}, "description": "When."},
    },
    "required": ["port"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": TIDE}},
    {"type": "function", "function": {"name": "time"}},
]
THOUGHT = 'Maybe {"name": "time"}?\n\nNo, <b>tides</b>.'
CALLS = [("tide", {"port": "Cork", "note": '7\n"é" <b>}', "days": [1, 2]}), ("time", {})]


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


_ARGUMENTS = json.dumps(CALLS[0][1], ensure_ascii=False)
_OBJECTS = (
    '{"name": "tide", "arguments": ' + _ARGUMENTS + "}",
    '{"name": "time", "arguments": {}}',
)
_TAGGED = "<tool_call>\n{}\n</tool_call>\n<tool_call>\n{}\n</tool_call>".format(*_OBJECTS)
WRITTEN_CALLS = {
    "Hermes": _TAGGED,
    "Qwen3Coder": "<tool_call>\n<function=tide>\n<parameter=port>\nCork\n</parameter>\n"
    '<parameter=note>\n7\n"é" <b>}\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n'
    "</function>\n</tool_call>\n<tool_call>\n<function=time>\n</function>\n</tool_call>",
    "Glm": "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Cork</arg_value>\n"
    '<arg_key>note</arg_key>\n<arg_value>7\n"é" <b>}</arg_value>\n<arg_key>days</arg_key>\n'
    "<arg_value>[1, 2]</arg_value>\n</tool_call>\n<tool_call>time\n</tool_call>",
    "Llama": "; ".join(_OBJECTS).replace('"arguments"', '"parameters"'),
    "Functionary": f"<function=tide>{_ARGUMENTS}</function><function=time>{{}}</function>",
    "Mistral": f"[TOOL_CALLS]tide[CALL_ID]a1B2c3D4e[ARGS]{_ARGUMENTS}[TOOL_CALLS]time[ARGS]{{}}",
    "MistralNemo": "[TOOL_CALLS][{}, {}]".format(*_OBJECTS),
    "Granite": "<|tool_call|>[{}, {}]".format(*_OBJECTS),
    "DeepSeekV3": deepseek(
        "<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>tide\n```json\n%s\n```"
        "<|tool_call_end|>\n<|tool_call_begin|>function<|tool_sep|>time\n```json\n{}\n```"
        "<|tool_call_end|><|tool_calls_end|>"
    )
    % _ARGUMENTS,
    "DeepSeekV31": deepseek(
        "<|tool_calls_begin|><|tool_call_begin|>tide<|tool_sep|>%s<|tool_call_end|>"
        "<|tool_call_begin|>time<|tool_sep|>{}<|tool_call_end|><|tool_calls_end|>"
    )
    % _ARGUMENTS,
    "Kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:0"
    f"<|tool_call_argument_begin|>{_ARGUMENTS}<|tool_call_end|><|tool_call_begin|>functions.time:1"
    "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    "Harmony": f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{_ARGUMENTS}",
}
"""`CALLS` in each format. In Harmony a turn ends with its first call."""

WRITTEN_THOUGHTS = {
    "Think": ("<think>\n", "\n</think>\n\n"),
    "Granite": ("<think>", "</think>"),
    "Mistral": ("[THINK]", "[/THINK]"),
    "Harmony": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
}

_LISTS_TOOLS = "{% if tools %}(tools){{ tools | tojson }}{% endif %}"
_ARGS = "{{ c.function.arguments | tojson }}"
_NAME = "{{ c.function.name }}"
_OBJECT = '{"name": "' + _NAME + '", "arguments": ' + _ARGS + " }"
_VALUE = "{{ v if v is string else v | tojson }}"
_THINKS = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_SHORT_IDS = "{% if c.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
_ALTERNATES = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('must alternate') }}"
    "{% endif %}{% endfor %}"
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}"
)


def _each(call, separator=""):
    between = "{{ '' if loop.last else " + json.dumps(separator) + " }}"
    return "{% for c in m.tool_calls %}" + call + between + "{% endfor %}"


def _template(calls="", *, start=_LISTS_TOOLS, before_text="", opens="", checks=""):
    return (
        f"{checks}{start}{{% for m in messages %}}({{{{ m.role }}}}){before_text}"
        "{{ m.tool_call_id ~ ': ' if m.tool_call_id }}{{ m.content }}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}(end){{% endfor %}}"
        f"{{% if add_generation_prompt %}}(assistant){opens}{{% endif %}}"
    )


TEMPLATES = {
    "Hermes": _template(
        _each(f"<tool_call>\n{_OBJECT}\n</tool_call>"),
        before_text=_THINKS,
        opens="{{ '<think></think>' if enable_thinking is false }}",
    ),
    "Qwen3Coder": _template(
        _each(
            f"<tool_call>\n<function={_NAME}>\n{{% for k, v in c.function.arguments | items %}}"
            f"<parameter={{{{ k }}}}>\n{_VALUE}\n</parameter>\n{{% endfor %}}</function></tool_call>"
        )
    ),
    "Glm": _template(
        _each(
            f"<tool_call>{_NAME}{{% for k, v in c.function.arguments.items() %}}<arg_key>{{{{ k }}}}"
            f"</arg_key><arg_value>{_VALUE}</arg_value>{{% endfor %}}</tool_call>"
        ),
        before_text=_THINKS,
        opens="<think>",
    ),
    "Llama": _template(
        "{% if m.tool_calls[1:] %}{{ raise_exception('one call a turn') }}{% endif %}"
        + "<|python_start|><|python_end|>"
        + _each(_OBJECT.replace('"arguments"', '"parameters"')),
        start="<|start_header_id|>" + _LISTS_TOOLS,
    ),
    "Functionary": _template(
        _each(f"<function={_NAME}>{_ARGS}</function>"),
        start="<|start_header_id|>{% for t in tools %}{{ t.function.name + t.function.description }}"
        '{% endfor %}"parameters"',
    ),
    "Mistral": _template(
        _each(f"{_SHORT_IDS}[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{_ARGS}"),
        checks=_ALTERNATES + "{# [THINK] #}",
    ),
    "MistralNemo": _template(
        "[TOOL_CALLS][" + _each(_SHORT_IDS + _OBJECT[:-1] + ', "id": "{{ c.id }}"}', ", ") + "]",
        checks=_ALTERNATES + "{% if messages[0].role == 'system' and messages[-1].role != 'user' %}"
        "{% set messages = messages[1:] %}{% endif %}",
    ),
    "Granite": _template(
        start="<|start_of_role|>Call with <|tool_call|>. Use <think></think><response>."
        + _LISTS_TOOLS
    ),
    "DeepSeekV3": _template(
        deepseek("<|tool_calls_begin|>") + _each("```json{{ '' + c.function.arguments }}"),
        start="",
        opens="<think>\n",
    ),
    "DeepSeekV31": _template(
        deepseek("<|tool_calls_begin|>") + _each("{{ '' + c.function.arguments }}"),
        start="",
        opens="{{ '<think>' if thinking else '</think>' }}",
    ),
    "Kimi": _template(
        "<|tool_calls_section_begin|>"
        + _each(
            f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{_ARGS}<|tool_call_end|>"
        )
        + "<|tool_calls_section_end|>",
        start="tool_declare<|im_middle|>" + _LISTS_TOOLS,
        before_text=_THINKS,
    ),
    "Harmony": _template(
        "{% if m.content and m.thinking %}{{ raise_exception('one or the other') }}{% endif %}"
        "{% set c = m.tool_calls[0] %}<|message|><|end|><|start|>assistant "
        f"to=functions.{_NAME}<|channel|>commentary json<|message|>{_ARGS}<|call|>",
        before_text="{% if '<|message|>' in m.content %}{{ raise_exception('marks') }}{% endif %}"
        "{{ m.thinking }}",
    ),
    "no tools": _template(start=""),
    "no system": "{% for m in messages %}{% if (m.role == 'user') != loop.index is odd "
    "or m.role not in ('user', 'assistant') %}{{ raise_exception('must alternate') }}{% endif %}"
    "({{ m.role }}){{ m.content }}(end){% endfor %}(assistant)",
}
UNKNOWN_FORMAT = _template(
    "<calls>" + _each(_OBJECT.replace('"arguments"', '"parameters"')) + "</calls>",
    start="<|start_header_id|>" + _LISTS_TOOLS,
)
"""It has the signs of Llama's format, but its calls stand in tags."""

_SPECIAL_MARKS = [
    *["<|python_tag|>", "<|python_start|>", "<|python_end|>"],
    *["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]", "<|tool_call|>"],
    *["<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>", "<|call|>"],
    *["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>"],
    *["<|tool_call_argument_begin|>", "<|tool_call_end|>"],
]
_PLAIN_MARKS = [
    *["<think>", "</think>", "<tool_call>", "</tool_call>", "<code>"],
    *["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
    *deepseek("<|tool_calls_begin|> <|tool_calls_end|> <|tool_sep|>").split(),
    *deepseek("<|tool_call_begin|> <|tool_call_end|>").split(),
]


@functools.cache
def assets_with(template, marks_are_tokens=True):
    """The tiny model's files. In real tokenizers most marks are added tokens, and some are special."""
    assets = tiny_assets(chat_template=template)
    if not marks_are_tokens:
        return assets
    tokenizer = tokenizers.Tokenizer.from_buffer(assets.files["tokenizer.json"])
    tokenizer.add_special_tokens(_SPECIAL_MARKS)
    tokenizer.add_tokens(_PLAIN_MARKS)
    files = assets.files | {"tokenizer.json": tokenizer.to_str().encode()}
    return Assets(max(assets.vocab_size, tokenizer.get_vocab_size()), files)


@functools.cache
def model_with(template, marks_are_tokens=True, **settings):
    return ModelInfo(assets_with(template, marks_are_tokens), ChatSettings(**settings))
