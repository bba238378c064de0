import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from transformers import PreTrainedTokenizerFast

from pd_engine.api.dialects.body import validate
from pd_engine.api.dialects.chat_messages import ConversationBody, to_conversation
from pd_engine.api.http import limits
from pd_engine.api.text.model_info import ModelInfo
from pd_engine.protocol.errors import RequestError
from tests.support import checkpoints
from tests.support.scripted_api import tiny_assets

EVERY_FEATURE = """
{{- bos_token }}{{ strftime_now("%Y")|length }}
{% if tools is not none %}
    {% for tool in tools %}
{{ tool | tojson }}{{ tool.function.parameters | tojson(indent=2) }}
    {% endfor %}
{% endif %}
{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == "system" and not loop.first %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
[{{ message.role }} {{ state.turns }} {{ message.tool_call_id }}]
    {% generation %}{{ message.content | trim }}{% endgeneration %}
    {% if "tool_calls" in message %}
{{ message.tool_calls[0].function.arguments | tojson }}
    {% endif %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% if thinking is false %}no thoughts{% endif %}{% endif %}
"""
DOUBLES = (
    "{%% set n = namespace(s='x') %%}"
    "{%% for _ in range(99) %%}{%% set n.s = n.s %s n.s %%}{%% endfor %%}"
)
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Météo <today> & 'tomorrow'",
            "parameters": {"type": "object", "properties": {"z": {}, "a": {"default": None}}},
        },
    }
]
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " {{ 7 * 7 }} <b>你好</b>\n"},
    {"role": "assistant", "content": "It is"},
]


def render(source, messages=TALK, **fields):
    chat = to_conversation(validate(ConversationBody, {"messages": messages, **fields}))
    return ModelInfo(tiny_assets(chat_template=source)).template_for(chat).render(chat)


def as_transformers(source, messages, **options):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(checkpoints.tiny_llama())
    return tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **options)


def real_template():
    path = Path(hf_hub_download(checkpoints.REAL_MODEL, "tokenizer_config.json"))
    return json.loads(path.read_text())["chat_template"]


@pytest.mark.parametrize("source", [real_template, lambda: EVERY_FEATURE], ids=["real", "made-up"])
@pytest.mark.parametrize("messages", [TALK, TALK[1:2]], ids=["three", "one"])
@pytest.mark.parametrize("opens_turn", [True, False])
def test_a_chat_renders_as_in_transformers(source, messages, opens_turn):
    options = {"add_generation_prompt": opens_turn}
    assert render(source(), messages, **options) == as_transformers(source(), messages, **options)


def test_a_continued_message_is_left_open_as_in_transformers():
    ours = render(real_template(), continue_final_message=True)
    assert ours == as_transformers(real_template(), TALK, continue_final_message=True)
    assert ours.endswith("It is")


def test_tools_and_past_calls_render_as_in_transformers():
    def history(arguments):
        call = {
            "id": "1",
            "type": "function",
            "function": {"name": "weather", "arguments": arguments},
        }
        return [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "sunny", "tool_call_id": "1"},
        ]

    ours = render(
        EVERY_FEATURE, history('{"z":"é"}'), tools=TOOLS, chat_template_kwargs={"thinking": False}
    )
    assert ours == as_transformers(
        EVERY_FEATURE, history({"z": "é"}), tools=TOOLS, thinking=False, add_generation_prompt=True
    )


def test_developer_is_system_unless_the_template_knows_the_role():
    developer, role = [{"role": "developer", "content": ""}], "{{ messages[0].role }}"
    assert render(role, developer) == "system"
    assert render('{% set known = ["developer"] %}' + role, developer) == "developer"


def test_text_parts_are_joined():
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    assert render("{{ messages[0].content }}", [{"role": "user", "content": parts}]) == "one\ntwo"


def test_template_variables_cannot_replace_the_messages():
    assert render("{{ messages | length }}", chat_template_kwargs={"messages": []}) == "3"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{% if %}", "template is broken"),
        (
            "{% for _ in range(99999) %}{{ messages[0].content * 99 }}{% endfor %}",
            f"over {limits.RENDERED_CHARACTERS}",
        ),
        ("{{ ('x' * 10**10)[0] }}", "characters"),
        ("{{ 9 ** (9**9) }}", "too large"),
        (DOUBLES % "~", "characters"),
        (DOUBLES % "+", "characters"),
        (
            "{% set x %}{% for _ in range(99) %}{{ 'x' * 10**6 }}{% endfor %}{% endset %}",
            "characters",
        ),
    ],
)
def test_a_template_that_misbehaves_fails_the_request_with_its_reason(source, reason):
    with pytest.raises(RequestError, match=reason):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% set all = range(99999) | list %}"
        "{% for _ in all %}{% for _ in all %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
    ids=["loops", "calls"],
)
def test_a_template_that_writes_nothing_still_runs_out_of_time(source, monkeypatch):
    monkeypatch.setattr(limits, "TEMPLATE_CPU_SECONDS", 0.01)
    with pytest.raises(RequestError, match=r"take over 0\.01 s"):
        render(source)
