"""Grammars and tool calls, judged by llguidance and by a JSON Schema validator."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from llguidance import LLMatcher, LLTokenizer

from pd_engine.api.http import limits
from tests.support.checkpoints import EOS
from tests.support.scripted_api import ScriptedApi, tiny_assets

TOKENIZER = LLTokenizer(tiny_assets().files["tokenizer.json"].decode(), eos_token=EOS)
HERMES = '{{ tools }} Call like this: <tool_call>{"name": ..., "arguments": ...}</tool_call>'
LLAMA = '<|start_header_id|>{{ tools }} Call like this: {"name": ..., "parameters": ...}'
PARAMETERS = {
    "weather": {
        "type": "object",
        "properties": {"city": {"$ref": "#/$defs/place"}},
        "required": ["city"],
        "additionalProperties": False,
        "$defs": {"place": {"enum": ["Paris", "北京"]}},
    },
    'a "quoted" météo\n': {
        "properties": {"days": {"$ref": "#/$defs/place"}},
        "required": ["days"],
        "additionalProperties": False,
        "$defs": {"place": {"type": "integer", "minimum": 1, "maximum": 9}},
    },
    "time": None,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": parameters}}
    for name, parameters in PARAMETERS.items()
]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def follow_grammars(coordinator):
    """Makes the coordinator a model that picks at random among the tokens that a grammar allows."""
    draws = random.Random(0)

    def script(request, sink):
        matcher, tokens = LLMatcher(TOKENIZER, request.sampling.grammar), []
        while EOS not in tokens:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            tokens.append(draws.choice(allowed))
            assert matcher.consume_token(tokens[-1])
        coordinator.emits(tokens)
        emit, coordinator.script = coordinator.script, script
        emit(request, sink)

    coordinator.script = script


def called(choice):
    calls = [call["function"] for call in choice["message"].get("tool_calls", [])]
    for call in calls:
        jsonschema.validate(
            json.loads(call["arguments"]), PARAMETERS[call["name"]] or {"const": {}}
        )
    assert choice["finish_reason"] == ("tool_calls" if calls else "stop")
    return [call["name"] for call in calls]


@pytest.mark.parametrize("template", ["no word of them", LLAMA])
def test_required_and_named_calls_are_valid_on_any_model(template):
    with ScriptedApi(tiny_assets(chat_template=template)) as api:
        follow_grammars(api.coordinator)

        def calls(**body):
            return [
                called(choice) for choice in api.chat(tools=TOOLS, n=20, **body).json()["choices"]
            ]

        several = calls(tool_choice="required")
        assert {name for names in several for name in names} == set(PARAMETERS)
        assert min(map(len, several)) == 1 < max(map(len, several))
        assert set(map(len, calls(tool_choice="required", parallel_tool_calls=False))) == {1}
        assert (
            calls(tool_choice={"type": "function", "function": {"name": "time"}}) == [["time"]] * 20
        )


@pytest.mark.parametrize("answer", [{"answer": 42}, {"name": "Ada"}], ids=str)
def test_auto_with_a_response_format_gives_a_call_or_the_format(answer):
    schema = {"const": answer}
    with ScriptedApi(tiny_assets(chat_template=HERMES)) as api:
        follow_grammars(api.coordinator)
        choices = api.chat(tools=TOOLS, response_format=schema_format(schema), n=30).json()[
            "choices"
        ]
    contents = [
        json.loads(choice["message"]["content"]) for choice in choices if not called(choice)
    ]
    assert 0 < len(contents) < len(choices)
    assert contents == [answer] * len(contents)


@pytest.mark.parametrize(
    ("template", "said", "content"),
    [
        (HERMES, 'Wait.\n<tool_call>\n{"name": "weather", "arguments": %s}\n</tool_call>', "Wait."),
        (LLAMA, '<|im_start|>{"name": "weather", "parameters": %s}', None),
    ],
    ids=["Hermes", "Llama 3"],
)
def test_the_openai_client_reads_automatic_calls_streamed_or_not(template, said, content):
    with ScriptedApi(tiny_assets(chat_template=template)) as api:
        api.coordinator.says(said % '{"city": "北京"}')
        client = openai.OpenAI(base_url=f"{api.url}/v1", api_key="-", http_client=api.client)
        request = {"model": "tiny", "messages": [{"role": "user", "content": "?"}], "tools": TOOLS}
        with client.chat.completions.stream(**request) as stream:
            streamed = stream.get_final_completion()
        whole = client.chat.completions.create(**request)
        plain = client.chat.completions.create(**request, tool_choice="none")
    for choice in (streamed.choices[0], whole.choices[0]):
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", content)
        assert (call.function.name, call.function.arguments) == ("weather", '{"city": "北京"}')
    assert "weather" in plain.choices[0].message.content


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"tools": TOOLS, "tool_choice": allowed("auto", "time", "tide")}, "'tide' is not among"),
        ({"tools": TOOLS, "tool_choice": allowed("none", "time")}, "allowed_tools"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "tide"}}}, "'tide' is not among"),
    ],
)
def test_a_tool_choice_that_cannot_be_honoured_is_refused_by_name(api, body, reason):
    error = api.chat(**body).json()["error"]
    assert error["param"] == "tool_choice"
    assert reason in error["message"]


@pytest.mark.parametrize(
    "tags", [{"type": "array", "uniqueItems": True}, {"type": "string", "pattern": "("}], ids=str
)
def test_a_schema_that_cannot_be_enforced_is_an_error_only_if_it_is_strict(api, tags):
    def tools(strict):
        function = {"name": "tag", "parameters": {"properties": {"tags": tags}}, "strict": strict}
        return [{"function": function}, {"function": TOOLS[0]["function"] | {"strict": True}}]

    api.coordinator.says('<tool_call>{"name": "tag", "arguments": {}}</tool_call>')
    assert api.chat(tools=tools(True)).json()["error"]["param"] == "tools"
    answer = api.chat(tools=tools(False), tool_choice="required").json()
    assert answer["choices"][0]["finish_reason"] == "tool_calls"

    def allows(name, arguments):
        matcher = LLMatcher(TOKENIZER, api.coordinator.requests[0].sampling.grammar, log_level=0)
        call = json.dumps({"name": name, "arguments": arguments})
        return matcher.consume_tokens(TOKENIZER.tokenize_str(f"<tool_call>\n{call}\n</tool_call>"))

    assert allows("tag", {"tags": [1, 1]})
    assert allows("weather", {"city": "Paris"})
    assert not allows("weather", {"city": "Rome"})


def chained(links, link):
    definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(links)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(links): {"type": "null"}}}


def exploding():
    def either(name):
        return {"anyOf": [{"properties": {name + side: {"type": "null"}}} for side in "abcd"]}

    return {"type": "object", "allOf": [either(str(n)) for n in range(40)]}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "text"}, "Invalid type"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "file:///nowhere/schema.json"}, "cannot be used"),
        (exploding(), "cannot be used"),
        (chained(4000, lambda inner: {"allOf": [inner, {"minLength": 1}]}), "cannot be used"),
        ({"description": "x" * limits.SCHEMA_BYTES}, f"more than {limits.SCHEMA_BYTES} bytes"),
    ],
    ids=["type", "pattern", "keyword", "empty", "outside", "exploding", "deep", "large"],
)
def test_a_bad_schema_fails_its_own_request_alone(api, schema, reason):
    api.coordinator.says("{}")
    with ThreadPoolExecutor() as threads:
        bad = threads.submit(api.chat, response_format=schema_format(schema))
        assert api.chat(response_format={"type": "json_object"}).status_code == 200
        error = bad.result().json()["error"]
    assert error["param"] == "response_format"
    assert reason in error["message"]
    assert len(api.coordinator.requests) == 1
