"""The grammar of a whole turn in each format, judged by llguidance, the parsers and a validator.

Marks are single tokens in most tokenizers and spelt out in others, and the grammars differ.
"""

import functools
import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer
from msgspec.structs import replace

from pd_engine.api.dialects import chat
from pd_engine.api.dialects.body import validate
from pd_engine.api.interface import ServedModel
from pd_engine.api.prepare import prepare
from pd_engine.api.request import AnswerChoice, AnswerGrammar, AnswerRegex
from pd_engine.api.text.formats import TOOL_FORMATS
from pd_engine.protocol.errors import RequestError
from pd_engine.rank.sampling.grammar import Grammars
from tests.support.chat_formats import TEMPLATES, TOOLS, WRITTEN_THOUGHTS, assets_with, model_with
from tests.support.checkpoints import EOS
from tests.support.round_trip import (
    QUESTION,
    answer,
    format_names,
    prepared,
    tokens_of,
    written_turn,
)

NUMBER = {"type": "object", "properties": {"n": {"enum": [11]}}, "required": ["n"]}
AS_NUMBER = {"type": "json_schema", "json_schema": {"schema": NUMBER}}
EVERY_KIND = {
    "type": "object",
    "properties": {
        "choice": {"anyOf": [{"enum": ["7", "null", "a b"]}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "count": {"$ref": "#/$defs/small"},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["code", "count"],
    "additionalProperties": False,
    "$defs": {"small": {"type": "integer", "minimum": 1, "maximum": 20}},
}

every_format = pytest.mark.parametrize("name", [*TOOL_FORMATS, "no tools"])
both_tokenizers = pytest.mark.parametrize("as_tokens", [True, False], ids=["tokens", "spelt"])


def strict(tools):
    return [{"function": tool["function"] | {"strict": True}} for tool in tools]


@functools.cache
def guide(as_tokens):
    return LLTokenizer(assets_with("", as_tokens).files["tokenizer.json"].decode(), eos_token=EOS)


def matcher(request, as_tokens):
    started = LLMatcher(guide(as_tokens), request.constraint.grammar, log_level=0)
    assert not started.is_error(), started.get_error()
    return started


def allows(model, request, text, as_tokens=True):
    """No mask is computed on the way, as when a worker resumes a request."""
    resumed = matcher(request, as_tokens)
    return resumed.consume_tokens(tokens_of(model, text)[:-1]) and resumed.is_accepting()


def draw(request, as_tokens, draws, beginning=()):
    """Goes on at random among the tokens that the grammar allows."""
    state, tokens = matcher(request, as_tokens), list(beginning)
    assert state.consume_tokens(tokens)
    while EOS not in tokens:
        tokens.append(
            draws.choice([at for at, bias in enumerate(state.compute_logit_bias()) if bias])
        )
        assert state.consume_token(tokens[-1])
    return tokens


def before_answer(model):
    """What a model writes before an answer in plain text, with the reasoning that this holds."""
    constraint = prepared(model, tools=TOOLS).constraint
    name, _ = format_names(constraint)
    if name is None or constraint.expected_reasoning.start == "after":
        return "", ""
    opening, closing = WRITTEN_THOUGHTS[name]
    opening *= constraint.expected_reasoning.start == "before"
    return f"{opening}So.{closing}" + "<|channel|>final<|message|>" * (name == "Harmony"), "So."


@every_format
@both_tokenizers
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_model_may_think_and_call_in_its_own_way_but_not_break_a_strict_schema(
    name, as_tokens, tool_choice
):
    model = model_with(TEMPLATES[name], as_tokens)
    request = prepared(model, tools=strict(TOOLS), tool_choice=tool_choice)
    turn, _, _ = written_turn(request.constraint)
    assert allows(model, request, turn, as_tokens)
    assert not allows(model, request, "Rome".join(turn.rsplit("Cork", 1)), as_tokens)
    thinking, _ = before_answer(model)
    assert allows(model, request, thinking + "Use <code>.", as_tokens) == (tool_choice == "auto")


@every_format
@both_tokenizers
def test_whatever_the_grammar_allows_parses_as_valid_calls(name, as_tokens):
    model, draws = model_with(TEMPLATES[name], as_tokens), random.Random(0)
    tools = strict(
        [{"function": {"name": "f", "parameters": EVERY_KIND}}, {"function": {"name": "f2"}}]
    )
    request = prepared(model, tools=tools, tool_choice="required")
    thinking = before_answer(model)[0].removesuffix("<|channel|>final<|message|>")
    called = set()
    for _ in range(6):
        turn = answer(request, draw(request, as_tokens, draws, tokens_of(model, thinking)[:-1]))
        assert (turn.text, turn.end.reason) == ("", "tool_calls")
        for function, arguments in turn.calls:
            jsonschema.validate(arguments, EVERY_KIND if function == "f" else {"const": {}})
            called.add(function)
    assert "f" in called


@every_format
@both_tokenizers
@pytest.mark.parametrize("tools", [[], TOOLS], ids=["alone", "beside tools"])
def test_a_schema_applies_after_the_reasoning(name, as_tokens, tools):
    model = model_with(TEMPLATES[name], as_tokens)
    request = prepared(model, response_format=AS_NUMBER, tools=tools)
    thinking, thought = before_answer(model)
    assert allows(model, request, thinking + '{"n": 11}', as_tokens)
    assert not allows(model, request, thinking + "Eleven.", as_tokens)
    turn = answer(request, tokens_of(model, thinking + '{"n": 11}'))
    assert (turn.reasoning, json.loads(turn.text)) == (thought, {"n": 11})


def test_a_rank_that_resumes_at_any_token_allows_what_the_first_one_did():
    model = model_with(TEMPLATES["Hermes"])
    request = prepared(model, tools=strict(TOOLS), tool_choice="required")
    tokens = tokens_of(model, written_turn(request.constraint)[0])
    grammars = Grammars(assets_with("").files["tokenizer.json"], model.vocab_size, [EOS])
    first = grammars.start(request.constraint.grammar)
    for count, token in enumerate(tokens):
        resumed = grammars.start(request.constraint.grammar)
        for earlier in tokens[:count]:
            resumed.advance(earlier)
        allowed = first.allowed()
        assert resumed.allowed() == allowed
        assert allowed[token // 8] >> token % 8 & 1
        first.advance(token)


def test_a_mark_that_the_model_spells_out_counts_as_its_token_does():
    model, spelling = model_with(TEMPLATES["Glm"]), model_with(TEMPLATES["Glm"], False)
    request = prepared(model, response_format=AS_NUMBER)
    assert allows(spelling, request, 'So.</think>{"n": 11}')
    assert not allows(spelling, request, 'So.</think>No.</think>{"n": 11}')
    request = prepared(model, tools=strict(TOOLS))
    assert not allows(spelling, request, "So.</think><tool_call>other")


@pytest.mark.parametrize("around", ["<|python_tag|>%s", "<|python_start|>%s<|python_end|>"])
def test_llama_may_put_its_special_tokens_around_a_call(around):
    model, written = model_with(TEMPLATES["Llama"]), around % '{"name": "time", "parameters": {}}'
    request = prepared(model, tools=strict(TOOLS))
    assert allows(model, request, written)
    turn = answer(request, tokens_of(model, written))
    assert (turn.text, turn.calls) == ("", [("time", {})])


@both_tokenizers
def test_granite_may_begin_its_calls_with_the_tag_of_hermes(as_tokens):
    model = model_with(TEMPLATES["Granite"], as_tokens)
    request = prepared(model, tools=strict(TOOLS))
    written = '<tool_call>[{"name": "time", "arguments": {}}]'
    assert allows(model, request, written, as_tokens)
    assert not allows(model, request, written.replace("{}", '{"a": 1}'), as_tokens)
    turn = answer(request, tokens_of(model, written))
    assert (turn.text, turn.calls) == ("", [("time", {})])


def test_only_allowed_tools_can_be_called_although_all_are_described():
    model = model_with(TEMPLATES["Hermes"])
    subset = {"allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    request = prepared(model, tools=TOOLS, tool_choice=subset)
    assert request.choices[0].prompt == prepared(model, tools=TOOLS).choices[0].prompt
    call = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
    assert allows(model, request, "No call.")
    assert allows(model, request, call % ("time", "{}"))
    assert not allows(model, request, call % ("tide", '{"port": "Cork"}'))


def test_a_trained_model_has_no_grammar_unless_something_is_promised():
    assert prepared(model_with(TEMPLATES["Hermes"]), tools=TOOLS).constraint.grammar is None


def test_a_schema_that_tags_cannot_follow_is_refused_only_if_it_is_strict():
    model = model_with(TEMPLATES["Qwen3Coder"])
    tools = [{"function": {"name": "f", "parameters": {"anyOf": [NUMBER]}}}]
    call = "<tool_call>\n<function=f>\n<parameter=n>\n11\n</parameter>\n</function>\n</tool_call>"
    assert allows(model, prepared(model, tools=tools, tool_choice="required"), call)
    with pytest.raises(RequestError, match="can be strict only if"):
        prepared(model, tools=strict(tools))


@pytest.mark.parametrize(
    "pattern",
    [
        AnswerRegex("a/[0-9]\n"),
        AnswerChoice(["b", "a/7\n"]),
        AnswerGrammar('start: r0 "7\\n"\nr0: "a/" // A comment.'),
    ],
    ids=lambda pattern: type(pattern).__name__,
)
def test_a_pattern_applies_after_the_reasoning(pattern):
    model = model_with(TEMPLATES["Hermes"])
    request = chat.DIALECT.to_request(validate(chat.ChatBody, {"messages": [QUESTION]}))
    request = prepare(
        replace(request, response_pattern=pattern), "id", ServedModel("", None, 99), model
    )
    assert allows(model, request, "<think>So.</think>\n\na/7\n")
    assert not allows(model, request, "<think>So.</think>\n\na/x\n")
