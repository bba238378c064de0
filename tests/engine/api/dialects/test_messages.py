"""`/v1/messages`, as the anthropic package sees it."""

import json

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, MessageTokensCount

from pd_engine.api.errors import STATUS
from pd_engine.api.http import limits
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.sampling import Sample
from tests.support.agent_api import CITY, call_text, last_prompt, typed_events
from tests.support.checkpoints import CONTEXT_TOKENS, EOS
from tests.support.scripted_api import ScriptedApi

PATH = "/v1/messages"
HELLO = {"role": "user", "content": "Hello"}
LEAST = {"model": "tiny", "messages": [HELLO], "max_tokens": 500}
TOOLS = [{"name": name, "input_schema": CITY} for name in ("weather", "time")]
CALLS = call_text("weather", {"city": "北京"}) + "\n" + call_text("time", {"city": "Oslo"})
TURN = f"<think>Two tools.</think>Let me look.\n{CALLS}"


def client_of(api, key="-"):
    http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    return anthropic.Anthropic(base_url=api.url, api_key=key, max_retries=0, http_client=http)


@pytest.fixture
def client(agent):
    with client_of(agent) as client:
        yield client


def post(api, **body):
    return api.client.post(PATH, json=LEAST | body)


def whole(agent, **body):
    return Message.model_validate(post(agent, **body).raise_for_status().json(), strict=True)


def streamed(client, **body):
    with client.messages.stream(**LEAST | body) as stream:
        return stream.get_final_message()


def contents(message):
    return [
        (block.name, block.input)
        if block.type == "tool_use"
        else (block.type, getattr(block, block.type).strip())
        for block in message.content
    ]


def error_of(response):
    return ErrorResponse.model_validate_json(response.text, strict=True).error


def test_thinking_text_and_calls_are_blocks_in_order_streamed_or_not(agent, client):
    agent.coordinator.says(TURN)
    messages = whole(agent, tools=TOOLS), streamed(client, tools=TOOLS)
    for message in messages:
        assert contents(message) == [
            ("thinking", "Two tools."),
            ("text", "Let me look."),
            ("weather", {"city": "北京"}),
            ("time", {"city": "Oslo"}),
        ]
        assert message.stop_reason == "tool_use" and message.content[0].signature
        assert message.content[2].id != message.content[3].id
        assert 0 < message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens
    assert messages[0].usage.to_dict() == messages[1].usage.to_dict()


def test_a_stream_closes_each_block_before_it_opens_the_next(agent):
    agent.coordinator.says(TURN)
    start, *inner, delta, stop = typed_events(PATH, post(agent, tools=TOOLS, stream=True).text)
    assert [start.type, delta.type, stop.type] == ["message_start", "message_delta", "message_stop"]
    steps = [(event.index, event.type.removeprefix("content_block_")) for event in inner]
    distinct = [step for step, before in zip(steps, [None, *steps], strict=False) if step != before]
    assert distinct == [(index, step) for index in range(4) for step in ("start", "delta", "stop")]


def test_the_clients_own_blocks_go_back_as_the_same_prompt_as_in_a_chat(agent, client):
    agent.coordinator.says(TURN)
    content = streamed(client, tools=TOOLS).content
    weather, time = uses = content[2:]
    results = [
        {
            "type": "tool_result",
            "tool_use_id": weather.id,
            "content": [{"type": "text", "text": "9"}],
        },
        {"type": "tool_result", "tool_use_id": time.id, "content": "late", "is_error": True},
        {"type": "text", "text": "Go on.", "cache_control": {"type": "ephemeral"}},
    ]
    history = [
        HELLO,
        {"role": "assistant", "content": content},
        {"role": "user", "content": results},
    ]
    asked = {"model": "tiny", "messages": history, "tools": TOOLS}
    asked["system"] = [{"type": "text", "text": "Be brief."}]
    client.messages.create(**asked, max_tokens=9)
    prompt = last_prompt(agent)
    counted = client.messages.count_tokens(**asked).to_dict()
    assert MessageTokensCount(**counted).input_tokens == len(agent.coordinator.requests[-1].prompt)

    turn = {"role": "assistant", "content": content[1].text, "reasoning": "Two tools."}
    turn["tool_calls"] = [
        {"id": u.id, "function": {"name": u.name, "arguments": u.input}} for u in uses
    ]
    messages = [
        *({"role": "system", "content": "Be brief."}, HELLO, turn),
        {"role": "tool", "tool_call_id": weather.id, "content": "9"},
        {"role": "tool", "tool_call_id": time.id, "content": "Error: late"},
        {"role": "user", "content": "Go on."},
    ]
    tools = [{"function": {"name": tool["name"], "parameters": CITY}} for tool in TOOLS]
    agent.chat(messages=messages, tools=tools).raise_for_status()
    assert prompt == last_prompt(agent) and "Two tools." in prompt


def test_a_last_message_of_the_assistants_is_continued(agent):
    agent.coordinator.says(" Oslo")
    message = whole(agent, messages=[HELLO, {"role": "assistant", "content": "It is"}])
    assert last_prompt(agent).endswith("assistant\nIt is") and message.content[0].text == " Oslo"


def test_thinking_is_switched_only_when_the_request_says_so(agent):
    agent.coordinator.says("")
    for kind, switched_off in [("disabled", True), ("enabled", False), (None, False)]:
        whole(agent, thinking=kind and {"type": kind, "budget_tokens": 1024})
        assert last_prompt(agent).endswith("</think>") == switched_off


@pytest.mark.parametrize(
    ("body", "present", "absent"),
    [
        ({"tool_choice": {"type": "tool", "name": "time"}}, "time", "weather"),
        ({"tool_choice": {"type": "any"}}, "weather", "planet"),
        ({"output_config": {"format": {"schema": {"const": "planet"}}}}, "planet", "weather"),
        ({"output_format": {"schema": {"const": "planet"}}}, "planet", "weather"),
    ],
)
def test_a_tool_choice_or_a_format_becomes_the_grammar(agent, body, present, absent):
    agent.coordinator.says("")
    whole(agent, **{"tools": TOOLS, "tool_choice": {"type": "none"}} | body)
    grammar = agent.coordinator.requests[0].sampling.grammar
    assert (present in grammar, absent in grammar) == (True, False)


def test_parallel_calls_can_be_turned_off(agent):
    agent.coordinator.says(CALLS)
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    blocks = whole(agent, tools=TOOLS, tool_choice=choice).content
    assert [block.name for block in blocks if block.type == "tool_use"] == ["weather"]


@pytest.mark.parametrize(
    ("body", "ending"),
    [
        ({}, ("end_turn", None)),
        ({"stop_sequences": ["never", "tw"]}, ("stop_sequence", "tw")),
        ({"max_tokens": 2}, ("max_tokens", None)),
    ],
)
def test_the_stop_reason_says_what_ended_the_answer(agent, client, body, ending):
    agent.coordinator.says("one two three")
    for message in whole(agent, **body), streamed(client, **body):
        assert (message.stop_reason, message.stop_sequence) == ending


def test_more_tokens_than_fit_end_at_the_context_and_say_so(agent):
    agent.coordinator.emits([3] * CONTEXT_TOKENS)
    message = whole(agent, max_tokens=64_000)
    assert message.stop_reason == "model_context_window_exceeded"
    assert message.usage.input_tokens + message.usage.output_tokens == CONTEXT_TOKENS


def test_a_call_that_is_cut_short_has_the_same_input_streamed_or_not(agent, client):
    agent.coordinator.says(call_text("time", {"city": "Oslo", "more": "and more " * 99}))
    for message in (
        whole(agent, tools=TOOLS, max_tokens=99),
        streamed(client, tools=TOOLS, max_tokens=99),
    ):
        assert (contents(message), message.stop_reason) == (
            [("time", {"city": "Oslo"})],
            "max_tokens",
        )


def test_arguments_that_are_not_json_never_pass_for_none(agent):
    agent.coordinator.says(
        '<tool_call>\n{"name": "time", "arguments": {"city": Oslo}}\n</tool_call>'
    )
    assert contents(whole(agent, tools=TOOLS)) == [("time", {"INVALID_JSON": '{"city": Oslo}'})]


def test_cached_tokens_are_counted_apart_from_the_first_event_on(agent):
    agent.coordinator.script = lambda _, sink: sink.token(Sample(EOS), 4)
    start, *_, delta, _ = typed_events(PATH, post(agent, stream=True).text)
    fresh = len(agent.coordinator.requests[0].prompt) - 4
    for usage in start.message.usage, delta.usage, whole(agent).usage:
        assert (usage.input_tokens, usage.cache_read_input_tokens) == (fresh, 4)


def test_every_failure_has_anthropics_shape_and_our_status_and_code(agent):
    kinds = {}
    for code in Code:
        agent.coordinator.script = lambda _, sink, code=code: sink.end(Failure(code, "why"))
        response = post(agent, stream=True)
        assert (response.status_code, error_of(response).code) == (STATUS[code], code)
        kinds[response.status_code] = error_of(response).type
    assert kinds.items() >= {401: "authentication_error", 404: "not_found_error"}.items()
    assert kinds.items() >= {429: "rate_limit_error", 500: "api_error"}.items()


def test_a_stream_that_fails_makes_the_client_raise(agent, client):
    agent.coordinator.emits([3, 4], then=Failure(Code.NO_CAPACITY, "gone"))
    with pytest.raises(anthropic.APIStatusError) as caught:
        streamed(client)
    error = ErrorResponse.model_validate(caught.value.body).error
    assert (error.type, error.message) == ("overloaded_error", "gone")
    assert caught.value.request_id == agent.coordinator.requests[0].request_id


@pytest.mark.parametrize("path", [PATH, f"{PATH}/count_tokens?beta=true"])
def test_refusals_that_come_before_the_body_is_read_have_anthropics_shape_too(path):
    with ScriptedApi(api_key="key") as api:
        assert error_of(api.client.post(path, json=LEAST)).type == "authentication_error"
        api.client.headers["authorization"] = "Bearer key"
        api.coordinator.says("")
        assert api.client.post(path, json=LEAST).is_success
        assert error_of(api.client.get(path)).code == "invalid_request"
        assert error_of(api.client.post(path, content=b"{")).code == "invalid_request"
        for header in (b"x: ".ljust(limits.HEAD_BYTES, b"a"), b"content-length: 99999999\r\n\r\n"):
            with api.connect() as client:
                head = (
                    b"POST %b HTTP/1.1\r\nauthorization: Bearer key\r\nconnection: close\r\n"
                    % path.encode()
                )
                client.sendall((head + header)[: limits.HEAD_BYTES])
                body = client.makefile("rb").read().partition(b"\r\n\r\n")[2]
            assert ErrorResponse(**json.loads(body)).error.code == "request_too_large"


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
RESULT = {"type": "tool_result", "tool_use_id": "1"}


def says(*blocks, role="user"):
    return {"messages": [{"role": role, "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (says(IMAGE), "messages[0].content[0].type: 'image' blocks are not supported"),
        (says(RESULT | {"content": [IMAGE]}), "messages[0].content[0].content: 'image' parts"),
        (says({"type": "tool_result"}), "messages[0].content[0]: needs `tool_use_id`"),
        (says(RESULT, role="assistant"), "messages[0]: a tool_result block needs the role user"),
        (says(*[RESULT] * (limits.MESSAGES + 1)), "messages: with their tool results"),
        ({"tools": [{"type": "web_search_20250305", "name": "w"}]}, "tools[0].type: 'web_search_"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers: this server hosts no tools"),
        ({"max_tokens": None}, "max_tokens: is required"),
        (
            {"stop_sequences": ["a"] * (limits.STOP_STRINGS + 1)},
            "stop_sequences: should have at most",
        ),
        ({"system": "a " * CONTEXT_TOKENS * 2}, "prompt is too long"),
        (
            {"output_config": {"format": {"schema": {"type": "?"}}}},
            "output_config.format: the schema",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_parameter_as_this_api_does(agent, body, words):
    error = error_of(post(agent, **body))
    assert (error.type, error.message[: len(words)]) == ("invalid_request_error", words)
    assert agent.coordinator.requests == []
