"""`structured_outputs` and the `guided_*` parameters, judged by what their grammars accept."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.support.checkpoints import EOS, VOCAB_SIZE, tiny_llama

CASES = {
    "json": ("json", {"enum": [[1, 2]]}, "[1, 2]", "[1]"),
    "json as text": ("json", json.dumps({"enum": [[1, 2]]}), "[1, 2]", "[1]"),
    "regex": ("regex", r"\d+/[a-z]+", "12/ab", "12/"),
    "choice": ("choice", ["yes", 'a "b" | c'], 'a "b" | c', "a"),
    "Lark": ("grammar", 'start: "(" start ")" | "::="', "((::=))", "((::=)"),
    "GBNF": ("grammar", 'root ::= "(" root ")" | my-name\nmy-name ::= [a-z]+', "((ab))", "((ab)"),
}


@pytest.fixture(scope="module")
def accepts():
    tokenizer = LLTokenizer((tiny_llama() / "tokenizer.json").read_text(), VOCAB_SIZE, [EOS])

    def check(grammar, text):
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        return matcher.consume_tokens(tokenizer.tokenize_str(text)) and matcher.is_accepting()

    return check


@pytest.mark.parametrize("case", CASES)
def test_each_kind_allows_its_own_text_and_no_other_under_either_name(agent, accepts, case):
    kind, value, good, bad = CASES[case]
    agent.coordinator.says(good)
    agent.complete(structured_outputs={kind: value}).raise_for_status()
    agent.complete(**{f"guided_{kind}": value}).raise_for_status()
    agent.chat(structured_outputs={kind: value}).raise_for_status()
    for request in agent.coordinator.requests:
        assert accepts(request.sampling.grammar, good) and not accepts(
            request.sampling.grammar, bad
        )


SLOW_GBNF = "root ::= a0\n" + "".join(f"a{n} ::= a{n + 1}\n" for n in range(9000)) + 'a9000 ::= "a"'


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"structured_outputs": {}}, "structured_outputs", "exactly one"),
        (
            {"structured_outputs": {"regex": "a", "choice": ["a"]}},
            "structured_outputs",
            "exactly one",
        ),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice", "at least 1"),
        ({"structured_outputs": {"json": {"type": "?"}}}, "structured_outputs", "cannot be used"),
        ({"guided_json": "{"}, "guided_json", "cannot be read as JSON"),
        ({"guided_regex": "("}, "guided_regex", "cannot be used"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar", "'missing' not found"),
        ({"guided_grammar": SLOW_GBNF}, "guided_grammar", "takes more than"),
        (
            {"guided_regex": "a", "response_format": {"type": "json_object"}},
            "guided_regex",
            "cannot be set with response_format",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_parameter_that_was_sent(agent, body, param, words):
    response = agent.complete(**body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and words in error["message"]
    assert agent.coordinator.requests == []
