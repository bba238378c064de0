"""Whole turns and histories, on a small template in each format."""

import json
from typing import get_args

import pytest

from pd_engine.api.text.formats import REASONING_FORMATS, TOOL_FORMATS
from pd_engine.api.text.template import ChatSettings
from pd_engine.protocol.errors import FatalError, RequestError
from pd_operator.api.spec import Model
from tests.support.chat_formats import (
    CALLS,
    TEMPLATES,
    TOOLS,
    UNKNOWN_FORMAT,
    WRITTEN_CALLS,
    model_with,
)
from tests.support.round_trip import (
    HISTORIES,
    QUESTION,
    answer,
    assert_in_order,
    check_histories,
    past_call,
    prepared,
    prompt_of,
    result,
    round_trip,
    tokens_of,
)
from tests.support.scripted_api import ScriptedApi

REASONING = {
    "Hermes": "Think",
    "Glm": "Think",
    "Kimi": "Think",
    "DeepSeekV3": "Think",
    "DeepSeekV31": "Think",
    "Granite": "Granite",
    "Mistral": "Mistral",
    "Harmony": "Harmony",
}


def test_the_spec_names_every_format_and_each_has_a_template_here():
    for field, formats in (("tool_format", TOOL_FORMATS), ("reasoning_format", REASONING_FORMATS)):
        assert set(get_args(Model.model_fields[field].annotation)) == {"Auto", "None", *formats}
    assert set(TOOL_FORMATS) <= set(TEMPLATES)
    assert set(REASONING_FORMATS) == set(REASONING.values())


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_turn_parses_wherever_it_is_cut_and_renders_as_history(name):
    formats, shows_reasoning = round_trip(TEMPLATES[name])
    assert formats == (REASONING.get(name), name if name in TOOL_FORMATS else "Hermes")
    # That of DeepSeek V3.1 closes the reasoning itself, unless it is asked not to.
    assert shows_reasoning == (name in REASONING and name != "DeepSeekV31")


@pytest.mark.parametrize("name", TEMPLATES)
def test_histories_as_clients_send_them_render_whole_and_in_order(name):
    check_histories(TEMPLATES[name])


@pytest.mark.parametrize("name", ["Hermes", "Mistral", "Kimi", "no tools"])
def test_the_next_turn_keeps_the_prompt_as_its_prefix(name):
    model, (history, _) = model_with(TEMPLATES[name]), HISTORIES["ids of other servers"]
    longer = [*history, *history[1:]]
    first, second = (prompt_of(model, messages=each, tools=TOOLS) for each in (history, longer))
    assert second.startswith(first)


def test_ids_are_those_that_the_model_knows_and_still_join_calls_to_results():
    history, _ = HISTORIES["results out of order"]
    kimi = prompt_of(model_with(TEMPLATES["Kimi"]), messages=history, tools=TOOLS)
    assert_in_order(kimi, "tide:0<", "Brest", "tide:1<", "Cork", "tide:0: Low", "tide:1: High")
    mistral = prompt_of(model_with(TEMPLATES["Mistral"]), messages=history, tools=TOOLS)
    brest, cork = (part[:9] for part in mistral.split("[CALL_ID]")[1:])
    assert brest != cork
    assert_in_order(mistral, f"{brest}: Low", f"{cork}: High")


def test_a_template_for_one_call_a_turn_gets_each_result_after_its_call():
    history, _ = HISTORIES["ids of other servers"]
    prompt = prompt_of(model_with(TEMPLATES["Llama"]), messages=history)
    assert_in_order(prompt, "Brest", "Low water.", "(assistant)", "Cork", "High water.")


def test_reasoning_from_before_the_users_last_message_is_not_written_into_the_text():
    turn = {"role": "assistant", "reasoning": "Hmm.", "tool_calls": [past_call("1")]}
    history, model = [QUESTION, turn, result("1", "7")], model_with(TEMPLATES["Granite"])
    assert "<think>\nHmm.\n</think>" in prompt_of(model, messages=history)
    assert "Hmm." not in prompt_of(model, messages=[*history, QUESTION])


def test_tools_are_described_only_where_the_template_knows_none_and_only_if_they_may_be_called():
    model, described = model_with(TEMPLATES["no tools"]), json.dumps(TOOLS[0]["function"])
    system = {"role": "system", "content": "Be brief."}
    prompt = prompt_of(model, messages=[system, QUESTION], tools=TOOLS)
    assert_in_order(prompt, "(system)Be brief.", described, "<tool_call>", "(end)", "Tide in Cork?")
    assert prompt_of(model, tools=TOOLS, tool_choice="none") == prompt_of(model)
    assert "You can call" not in prompt_of(model_with(TEMPLATES["Hermes"]), tools=TOOLS)


def test_functionary_may_also_call_as_its_base_model_does():
    model = model_with(TEMPLATES["Functionary"])
    turn = answer(prepared(model, tools=TOOLS), tokens_of(model, WRITTEN_CALLS["Llama"]))
    assert (turn.text, turn.calls) == ("", CALLS)


def test_an_unknown_format_is_refused_until_it_is_named_or_turned_off():
    with pytest.raises(RequestError, match="unknown format for tool calls"):
        prepared(model_with(UNKNOWN_FORMAT), tools=TOOLS)
    assert prepared(model_with(UNKNOWN_FORMAT), tools=TOOLS, tool_choice="required")
    for format, calls in (("Granite", CALLS), ("None", [])):
        model = model_with(UNKNOWN_FORMAT, tool_format=format)
        turn = answer(prepared(model, tools=TOOLS), tokens_of(model, WRITTEN_CALLS["Granite"]))
        assert (turn.calls, bool(turn.text)) == (calls, not calls)


def test_the_settings_reach_the_api():
    settings = {"chat_template": "{{ tools }}!", "tool_format": "Glm", "reasoning_format": "Think"}
    with ScriptedApi(**settings) as api:
        api.coordinator.says("<think>So.</think><tool_call>time</tool_call>")
        message = api.chat(tools=TOOLS).json()["choices"][0]["message"]
        tokens = api.client.post("/tokenize", json={"messages": [QUESTION]}).json()["tokens"]
        assert api.client.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "None!"
    assert (message["reasoning"], message["tool_calls"][0]["function"]["name"]) == ("So.", "time")


@pytest.mark.parametrize(
    ("settings", "field"),
    [({"template": "{% if %}"}, "chatTemplate"), ({"tool_format": "Newer"}, "toolFormat")],
)
def test_settings_that_cannot_work_stop_the_coordinator(settings, field):
    with pytest.raises(FatalError, match=f"spec.model.{field}"):
        ChatSettings(**settings).check()


def test_half_an_emoji_becomes_a_replacement_character():
    content = "cut \ud83d, \ude42, whole 🙂, spelt \\ud83d, \\\ud83d\ud83d\ude42"
    prompt = prompt_of(
        model_with("{{ messages[0].content }}"), messages=[QUESTION | {"content": content}]
    )
    assert prompt == "cut \ufffd, \ufffd, whole 🙂, spelt \\ud83d, \\\ufffd🙂"
