import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pd_engine.api.dialects.body import check_structure, decode, parse, validate
from pd_engine.api.dialects.chat import ChatBody
from pd_engine.api.dialects.completions import CompletionBody
from pd_engine.api.http import limits
from pd_engine.protocol.errors import Code, RequestError

MINIMAL = {CompletionBody: {"prompt": "a"}, ChatBody: {"messages": [{"role": "user"}]}}


def refusal(kind, raw):
    with pytest.raises(RequestError) as caught:
        parse(kind, raw if isinstance(raw, bytes) else json.dumps(MINIMAL[kind] | raw).encode())
    return caught.value.failure


@pytest.mark.parametrize("kind", MINIMAL)
def test_null_means_unset_and_the_unknown_is_ignored(kind):
    nulls = dict.fromkeys([*kind.model_fields, *kind.REFUSED]) | {"user": "u", "novelty": {"a": 1}}
    assert validate(kind, nulls | MINIMAL[kind]) == validate(kind, MINIMAL[kind])


@pytest.mark.parametrize("kind", MINIMAL)
def test_what_cannot_be_honoured_is_refused_by_name_unless_it_asks_for_nothing(kind):
    for name, harmless in kind.REFUSED.items():
        assert refusal(kind, {name: 3}).param == name
        for value in harmless:
            validate(kind, MINIMAL[kind] | {name: value})


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("", [""]), ([1, 2], [[1, 2]]), (["a", "b"], ["a", "b"]), ([[1], [2, 3]], [[1], [2, 3]])],
)
def test_every_form_of_prompt_is_a_batch(prompt, prompts):
    assert validate(CompletionBody, {"prompt": prompt}).prompt == prompts


@pytest.mark.parametrize(
    ("kind", "body", "message"),
    [
        (CompletionBody, {"prompt": None}, "prompt: is required"),
        (CompletionBody, {"prompt": [1, "a"]}, "prompt: should be a string, a list of token ids"),
        (CompletionBody, {"prompt": [True]}, "prompt: should be a string"),
        (CompletionBody, {"top_p": 1.5}, "top_p: should be less than or equal to 1 (got 1.5)"),
        (CompletionBody, {"temperature": "nan"}, "temperature: should be a finite number"),
        (CompletionBody, {"logit_bias": {"7": 101}}, "logit_bias.7: should be less than"),
        (CompletionBody, {"stream_options": 1}, "stream_options: should be an object"),
        (ChatBody, {"messages": [{"role": "robot"}]}, "messages[0].role: should be 'system'"),
        (
            ChatBody,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content: 'image_url' parts are not supported",
        ),
        (ChatBody, {"tool_choice": "any"}, 'tool_choice: should be "none", "auto"'),
        (ChatBody, {"tool_choice": {"function": {"name": ""}}}, "tool_choice"),
        (ChatBody, b"", "the body is not valid JSON"),
        (ChatBody, b'{"a": "\xff"}', "the body is not valid JSON"),
        (ChatBody, b'{"a": NaN}', "the body is not valid JSON"),
        (ChatBody, b'{"a": 1' + b"0" * 9999 + b"}", "the body is not valid JSON"),
        (ChatBody, b"[]", "the body should be a JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_gets_one_message_that_names_the_cause(kind, body, message):
    failure = refusal(kind, body)
    assert failure.code == Code.INVALID_REQUEST
    assert failure.message.startswith(message)


def test_an_error_does_not_repeat_much_of_the_input():
    assert len(refusal(CompletionBody, {"n": "x" * 100_000}).message) < 200


def test_a_byte_order_mark_is_skipped():
    assert decode(b'\xef\xbb\xbf{"a": 1}') == {"a": 1}


@settings(derandomize=True, deadline=None)
@given(st.text('"\\[]{},a'))
def test_nesting_is_measured_exactly_whatever_the_strings_hold(text):
    value = text
    for level in range(limits.NESTING):
        value = {text: value} if level % 2 else [text, value]
    check_structure(json.dumps(value).encode())
    with pytest.raises(RequestError, match="nested"):
        check_structure(json.dumps([value]).encode())


def test_a_million_token_ids_are_within_the_limits():
    raw = json.dumps({"prompt": [123_456] * 2**20}, separators=(",", ":")).encode()
    assert len(raw) < limits.BODY_BYTES
    assert len(parse(CompletionBody, raw).prompt[0]) == 2**20
