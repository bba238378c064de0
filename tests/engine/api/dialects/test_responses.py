"""`/v1/responses`, as the openai package sees it."""

import openai
import pytest
from openai.types.responses import Response

from pd_engine.protocol.errors import Code, Failure
from tests.support.agent_api import CITY, call_text, last_prompt, typed_events
from tests.support.checkpoints import CONTEXT_TOKENS

PATH = "/v1/responses"
TOOLS = [{"type": "function", "name": name, "parameters": CITY} for name in ("weather", "time")]
CALLS = call_text("weather", {"city": "北京"}) + "\n" + call_text("time", {"city": "Oslo"})
TURN = f"<think>Two tools.</think>Let me look.\n{CALLS}"


@pytest.fixture
def client(agent):
    http = openai.DefaultHttpxClient(trust_env=False, verify=False)
    with openai.OpenAI(base_url=f"{agent.url}/v1", api_key="-", http_client=http) as client:
        yield client.with_options(max_retries=0)


def post(agent, **body):
    return agent.client.post(PATH, json={"input": "Hello"} | body)


def whole(agent, **body):
    return Response.model_validate(post(agent, **body).raise_for_status().json(), strict=True)


def contents(response):
    return [
        (item.name, item.arguments)
        if item.type == "function_call"
        else (item.type, item.content[0].text.strip())
        for item in response.output
    ]


def test_reasoning_text_and_calls_are_items_in_order(agent):
    agent.coordinator.says(TURN)
    response = whole(agent, tools=TOOLS)
    assert contents(response) == [
        ("reasoning", "Two tools."),
        ("message", "Let me look."),
        ("weather", '{"city": "\\u5317\\u4eac"}'),
        ("time", '{"city": "Oslo"}'),
    ]
    assert {response.status, *(item.status for item in response.output)} == {"completed"}
    assert len({item.id for item in response.output}) == 4
    assert response.output[2].call_id != response.output[3].call_id
    usage, [request] = response.usage, agent.coordinator.requests
    assert (response.id, usage.input_tokens) == (f"resp_{request.request_id}", len(request.prompt))
    assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens


def test_a_stream_opens_fills_and_closes_each_item_and_ends_with_the_whole_response(agent):
    agent.coordinator.says(TURN)
    events = typed_events(PATH, post(agent, tools=TOOLS, stream=True).text)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    created, _, *inner, completed = events
    assert (created.type, created.response.output) == ("response.created", [])
    assert completed.type == "response.completed"
    expected = whole(agent, tools=TOOLS)
    assert contents(completed.response) == contents(expected)
    assert completed.response.usage == expected.usage
    assert [e.output_index for e in inner] == sorted(e.output_index for e in inner)
    for index, item in enumerate(completed.response.output):
        added, *own, done = (event for event in inner if event.output_index == index)
        assert (added.item.id, added.item.status, done.item) == (item.id, "in_progress", item)
        assert {event.item_id for event in own} == {item.id}
        text = item.arguments if item.type == "function_call" else item.content[0].text
        pieces = [event.delta for event in own if event.type.endswith(".delta")]
        assert "".join(pieces) == text and len(pieces) > 1


def test_the_clients_own_output_goes_back_as_the_same_prompt_as_in_a_chat(agent, client):
    agent.coordinator.says(TURN)
    question = {"role": "user", "content": [{"type": "input_text", "text": "And?"}]}
    request = {"model": "tiny", "instructions": "Be brief.", "tools": TOOLS}
    with client.responses.stream(**request, input=[question]) as stream:
        output = stream.get_final_response().output
    calls = output[2:]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"<{call.name}>"}
        for call in calls
    ]
    client.responses.create(**request, input=[question, *output, *results])
    prompt = last_prompt(agent)

    turn = {"role": "assistant", "content": output[1].content[0].text, "reasoning": "Two tools."}
    turn["tool_calls"] = [{"id": call.call_id, "function": call.to_dict()} for call in calls]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "And?"},
        turn,
    ]
    messages += [
        {"role": "tool", "tool_call_id": c.call_id, "content": f"<{c.name}>"} for c in calls
    ]
    agent.chat(messages=messages, tools=[{"function": tool} for tool in TOOLS]).raise_for_status()
    assert prompt == last_prompt(agent)
    assert all(
        words in prompt for words in ("Be brief.", "Two tools.", "北京", "<weather>", "<time>")
    )


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "time"},
        {"type": "allowed_tools", "mode": "required", "tools": [TOOLS[1]]},
    ],
    ids=lambda choice: choice["type"],
)
def test_a_tool_choice_narrows_the_grammar_but_not_the_prompt(agent, choice):
    agent.coordinator.says(call_text("time", {"city": "Oslo"}))
    response = whole(agent, tools=TOOLS, tool_choice=choice)
    grammar = agent.coordinator.requests[0].sampling.grammar
    assert ("time" in grammar, "weather" in grammar) == (True, False)
    assert "weather" in last_prompt(agent)
    assert (response.tool_choice.type, response.output[0].name) == (choice["type"], "time")


def test_a_response_repeats_what_was_asked_and_its_format_is_enforced(agent):
    agent.coordinator.says('{"city": "Oslo"}')
    asked = {
        "instructions": "Hm",
        "temperature": 0.5,
        "max_output_tokens": 99,
        "metadata": {"a": "b"},
    }
    asked |= {"tool_choice": "none", "tools": [TOOLS[0] | {"strict": True}]}
    asked |= {"text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}}}
    shown = whole(agent, **asked, store=True).to_dict()
    assert {name: shown[name] for name in asked} == asked and shown["store"] is False
    sampling = agent.coordinator.requests[0].sampling
    assert (sampling.temperature, sampling.max_tokens, "city" in sampling.grammar) == (
        0.5,
        99,
        True,
    )


def test_no_effort_turns_reasoning_off(agent):
    agent.coordinator.says("")
    for effort, switched_off in [("none", True), ("high", False)]:
        assert contents(whole(agent, reasoning={"effort": effort})) == [("message", "")]
        assert last_prompt(agent).endswith("</think>") == switched_off


def test_an_answer_that_runs_out_of_tokens_is_incomplete(agent):
    agent.coordinator.says("<think>" + "Hm, well. " * 20)
    last = typed_events(PATH, post(agent, max_output_tokens=20, stream=True).text)[-1]
    assert last.type == "response.incomplete"
    for response in (last.response, whole(agent, max_output_tokens=20)):
        assert response.incomplete_details.reason == "max_output_tokens"
        assert [(item.type, item.status) for item in response.output] == [
            ("reasoning", "incomplete")
        ]


def test_more_output_tokens_than_fit_are_no_error(agent):
    agent.coordinator.says("")
    whole(agent, max_output_tokens=10 * CONTEXT_TOKENS)
    [request] = agent.coordinator.requests
    assert len(request.prompt) + request.sampling.max_tokens == CONTEXT_TOKENS


def test_a_stream_that_fails_says_so_in_its_own_events_and_the_client_raises(agent, client):
    agent.coordinator.emits([3, 4], then=Failure(Code.WORKER_LOST, "gone"))
    *_, error, failed = typed_events(PATH, post(agent, stream=True).text)
    assert (error.type, error.code, error.message) == ("error", "worker_lost", "gone")
    assert (failed.response.status, failed.response.error.code) == ("failed", "server_error")
    assert (failed.response.output_text, failed.response.output[0].status) == ('!"', "incomplete")
    with pytest.raises(openai.APIError, match="gone"):
        list(client.responses.create(model="tiny", input="Hello", stream=True))


IMAGE = [{"type": "input_image", "image_url": "data:,"}]


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0].type", "stores nothing"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "'web_search'.*hosts no tools"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "'file_search'"),
        ({"input": [{"role": "user", "content": IMAGE}]}, "input[0].content", "'input_image'"),
        (
            {"input": [{"type": "function_call_output", "call_id": "1", "output": IMAGE}]},
            "input[0].output",
            "'input_image'",
        ),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0]", "needs `call_id`"),
        ({"input": []}, "input", "is required"),
        ({"input": "a " * CONTEXT_TOKENS * 2}, "input", "maximum context length"),
        ({"tools": TOOLS, "tool_choice": TOOLS[0] | {"name": "x"}}, "tool_choice", "not among"),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "needs `schema`"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": "?"}}}},
            "text.format",
            "text.format: the schema cannot be used",
        ),
        ({"include": ["message.output_text.logprobs"]}, "include", "only by /v1/chat"),
    ],
)
def test_a_refusal_names_the_parameter_as_this_api_does(agent, client, body, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        client.responses.create(model="tiny", input="Hello", extra_body=body)
    assert (caught.value.param, agent.coordinator.requests) == (param, [])
