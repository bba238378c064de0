import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pd_engine.api.text.tool_calls import ExpectedCalls, ToolCallParser

NAMES = frozenset({"weather", "time", "météo"})


def parse(pieces, *, tagged, parallel=True):
    parser, content, calls = ToolCallParser(ExpectedCalls(NAMES, tagged, parallel)), "", []
    for count, piece in enumerate([*pieces, ""]):
        text, parts = parser.feed(piece, last=count == len(pieces))
        content += text
        for part in parts:
            if part.name:
                calls.append((part.name, ""))
            calls[part.index] = calls[part.index][0], calls[part.index][1] + part.arguments
    return content, calls


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


WEATHER = '{"name": "weather", "arguments": {"city": "Paris"}}'
PARIS = ("weather", '{"city": "Paris"}')
TIME = ("time", "{}")


@pytest.mark.parametrize(
    ("is_tagged", "text", "content", "calls"),
    [
        (True, tagged(WEATHER), "", [PARIS]),
        (True, f"Let me see.\n\n{tagged(WEATHER)}\n", "Let me see.", [PARIS]),
        (True, f"{tagged(WEATHER)}\n{tagged(WEATHER)} Done.", " Done.", [PARIS, PARIS]),
        (True, f"<tool_call>{WEATHER}<tool_call>{WEATHER}\n</tool_", "", [PARIS, PARIS]),
        (True, tagged('{"arguments": {"city": "Paris"}, "name": "weather"}'), "", [PARIS]),
        (True, tagged('{"name": "time"}'), "", [TIME]),
        (True, tagged('{"name": "time", "arguments": "{}"}'), "", [TIME]),
        (True, '<tool_call>{"name": "weather", "arguments": {"ci', "", [("weather", '{"ci')]),
        (False, '{"name": "time", "parameters": {}}', "", [TIME]),
        (False, '{"type": "function", "name": "time", "parameters": {}}', "", [TIME]),
        (False, f' {WEATHER}; {{"name": "time", "parameters": {{}}}}\n', "", [PARIS, TIME]),
    ],
)
def test_calls_are_found_as_models_write_them(is_tagged, text, content, calls):
    assert parse([text], tagged=is_tagged) == parse(text, tagged=is_tagged) == (content, calls)


@pytest.mark.parametrize(
    ("is_tagged", "text"),
    [
        (True, "a < b and <tool> too \n"),
        (True, "Ends in <tool_ca"),
        (True, WEATHER),
        (True, tagged("not JSON")),
        (True, tagged('{"name": "unknown", "arguments": {}}')),
        (True, tagged('{"name": "weather", oops}')),
        (True, '<tool_call>{"name": "wea'),
        (False, f"Try {WEATHER}"),
        (False, ' {"answer": {"name": "weather"}} and more'),
        (False, '{"name": "time", "zone": "UTC"}'),
        (False, "{]"),
    ],
)
def test_what_is_not_a_call_stays_content(is_tagged, text):
    assert parse([text], tagged=is_tagged) == parse(text, tagged=is_tagged) == (text, [])


def test_only_the_first_call_is_kept_unless_they_may_be_parallel():
    assert parse([tagged(WEATHER) * 2], tagged=True, parallel=False) == ("", [PARIS])


def test_arguments_are_passed_on_before_the_call_is_complete():
    parser = ToolCallParser(ExpectedCalls(NAMES, tagged=True, parallel=True))
    _, [part] = parser.feed('<tool_call>\n{"name": "weather", "arguments": {"ci', last=False)
    assert (part.name, part.arguments) == ("weather", '{"ci')


AWKWARD = st.lists(st.sampled_from([*'"\\{}[]é🙂\n', "</tool_call>", "<tool_call>"])).map("".join)
VALUES = st.recursive(
    st.none() | st.integers() | AWKWARD,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(AWKWARD, inner, max_size=3),
    max_leaves=5,
)
CALLS = st.lists(
    st.tuples(st.sampled_from(sorted(NAMES)), st.dictionaries(AWKWARD, VALUES, max_size=3)),
    min_size=1,
    max_size=3,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(CALLS, st.booleans(), st.integers(1, 9))
def test_any_calls_survive_any_split(calls, is_tagged, step):
    written = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
    text = "\n".join(map(tagged, written) if is_tagged else written)
    content, found = parse(
        [text[at : at + step] for at in range(0, len(text), step)], tagged=is_tagged
    )
    assert (content, [(name, json.loads(arguments)) for name, arguments in found]) == ("", calls)


@settings(derandomize=True, deadline=None)
@given(AWKWARD, st.booleans())
def test_text_without_a_call_loses_nothing(text, is_tagged):
    assert parse(text, tagged=is_tagged) == (text, [])
