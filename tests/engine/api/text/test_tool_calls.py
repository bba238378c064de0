import itertools
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pd_engine.api.request import ChatToolCall
from pd_engine.api.text.argument_types import argument_types
from pd_engine.api.text.formats import REASONING_FORMATS, TOOL_FORMATS, words
from pd_engine.api.text.reasoning import HARMONY_MARKS, ExpectedReasoning
from pd_engine.api.text.tool_calls import ExpectedCalls, ToolCallParser
from tests.support.round_trip import parsed

NAMES = frozenset({"weather", "time", "météo"})


def expected(format, *, parallel=True, parameters=None):
    functions = dict.fromkeys(NAMES, argument_types(parameters))
    return ExpectedCalls(TOOL_FORMATS[format], functions, parallel)


def parse(pieces, *, tagged, parallel=True):
    turn = parsed(pieces, calls=expected("Hermes" if tagged else "Llama", parallel=parallel))
    return turn.text, list(map(tuple, turn.written_calls))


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
        (True, tagged(WEATHER[:-1]) + tagged(WEATHER), "", [PARIS, PARIS]),
        (True, f"Use <tool_call>, so: {tagged(WEATHER)}", "Use <tool_call>, so:", [PARIS]),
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
    parser = ToolCallParser(expected("Hermes"))
    [part] = parser.feed('<tool_call>\n{"name": "weather", "arguments": {"ci', last=False)
    assert (part.name, part.arguments) == ("weather", '{"ci')


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '"quoted"\n', '"quoted"\n'),
        ({"type": "string", "pattern": "^[0-9]+$"}, "7", "7"),
        ({"type": "string", "pattern": "<"}, '"</parameter>"', "</parameter>"),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"enum": ["null", None]}, "null", "null"),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"$ref": "#/$defs/circle"}, "7", 7),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({}, "[draft", "[draft"),
        ({}, "[1]", [1]),
    ],
    ids=str,
)
def test_an_argument_in_tags_gets_its_type_from_the_schema(schema, written, value):
    definitions = {"code": {"enum": ["7", "8"]}, "circle": {"$ref": "#/$defs/circle"}}
    calls = expected("Qwen3Coder", parameters={"properties": {"a": schema}, "$defs": definitions})
    text = f"<tool_call>\n<function=time>\n<parameter=a>\n{written}\n</parameter>\n</function>"
    assert parsed(text, calls=calls).calls == [("time", {"a": value})]


def test_a_circle_of_long_references_is_left_at_once():
    """A step for each of the schema's bytes, each reading the name, would take hours."""
    name = "n" * 2_000_000
    reference = {"$ref": f"#/$defs/{name}"}
    parameters = {"properties": {"a": reference}, "$defs": {name: reference}}
    assert argument_types(parameters)["a"].to_json("7") == "7"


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


@pytest.mark.parametrize("format", TOOL_FORMATS)
def test_what_a_format_writes_it_parses(format):
    draws = random.Random(format)
    calls = expected(format, parameters={"properties": {"text": {"type": "string"}}})
    for _ in range(40):
        text = "".join(draws.choices([*'"\\{}[]<>é🙂\n 7', "null"], k=draws.randrange(8)))
        made = [
            (name, {"text": text, "more": [{text: None}]})
            for name in draws.sample([*sorted(NAMES)], 2)
        ]
        made = made[: None if calls.format.parallel else 1]
        turn = parsed(calls.format.write([ChatToolCall("", *call) for call in made]), calls=calls)
        assert (turn.text, turn.calls) == ("", made)


@pytest.mark.parametrize("rounds", [60, pytest.param(5000, marks=pytest.mark.soak)])
@pytest.mark.parametrize("format", TOOL_FORMATS)
def test_damaged_turns_parse_alike_however_they_are_cut_and_lose_no_text(format, rounds):
    draws, calls = random.Random(format), expected(format)
    thinking = REASONING_FORMATS["Harmony" if format == "Harmony" else "Granite"]
    whole = calls.format.write([ChatToolCall("", "time", {"a": 'b"', "c": [1]})] * 2)
    marks = sorted(HARMONY_MARKS if format == "Harmony" else thinking.marks)
    noise = [*words(whole), *marks, *'"\\{}[],;: \n\nx', "analysis", "null"]
    outcomes = set()
    for _ in range(rounds):
        text = draws.choice(["", f"{thinking.opening}So.{thinking.closing}"]) + whole
        for _ in range(draws.randrange(6)):
            at = draws.randrange(len(text) + 1)
            text = text[:at] + draws.choice(noise) + text[at + draws.choice([0, 1, 9, 999]) :]
        reasoning = ExpectedReasoning(
            thinking, draws.choice(["before"] * 3 + ["inside"]), functions=NAMES
        )
        cuts = sorted(draws.choices(range(len(text) + 1), k=6))
        pieces = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
        turn = parsed([text], reasoning, calls)
        assert turn == parsed(text, reasoning, calls) == parsed(pieces, reasoning, calls), text
        assert {name for name, _ in turn.written_calls} <= NAMES
        alone = parsed(pieces, calls=calls)
        assert alone.written_calls or alone.text == text
        outcomes.add(bool(turn.written_calls))
    assert outcomes == {True, False}


@pytest.mark.parametrize("format", TOOL_FORMATS)
def test_a_parser_looks_again_at_no_more_than_a_mark(format):
    """That keeps the work for a character constant, whatever the model repeats."""
    calls = expected(format)
    whole = calls.format.write([ChatToolCall("", "time", {"a": "b"})])
    for at, repeated in itertools.product(range(0, len(whole), 3), ' <{"\\a'):
        parser = ToolCallParser(calls)
        for piece in (whole[:at], repeated * 100, ""):
            parser.feed(piece, last=False)
        assert len(parser._reader._text) < 40
