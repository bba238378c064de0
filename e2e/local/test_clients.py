"""Today's clients and agent frameworks, on their defaults, against a fleet of the README's model.

Each client is given only an address, a key and the model's name. The model's folder makes it greedy
by default, because a model this small answers differently each time otherwise.
"""

import asyncio
import json
import os
import socket
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.support.checkpoints import REAL_MODEL
from tests.support.up import Up

MODEL, KEY = "chat", "a-key"
QUESTION = "What is the capital of France?"
TASK = "Use the get_weather tool to find the weather in Paris."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}
QUIET = {
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",  # Otherwise it loads any .env file that it finds.
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "NO_PROXY": "*",
    "no_proxy": "*",
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    (model := folder / "model").mkdir()
    files = Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model.safetensors"]))
    defaults = json.loads((files / "generation_config.json").read_text())
    (model / "generation_config.json").write_text(json.dumps(defaults | {"temperature": 0}))
    for file in files.iterdir():
        if not (model / file.name).exists():
            (model / file.name).symlink_to(file)
    # In float32, the greedy token is the same on every CPU.
    spec = {"model": {"name": str(model), "dtype": "float32", "maxContextTokens": 1024}}
    with Up(folder, spec, env={"PDCLUSTER_API_KEY": KEY}) as up:
        yield up


@pytest.fixture(autouse=True)
def only_the_fleet(fleet, monkeypatch):
    """Points every client at the fleet, and stops and reports any try to reach something else."""
    for name in list(os.environ):  # A developer's own keys and addresses would win over ours.
        if name.startswith(("OPENAI_", "ANTHROPIC_", "LANGCHAIN_", "LANGSMITH_", "LITELLM_")):
            monkeypatch.delenv(name)
    addresses = {"OPENAI_BASE_URL": f"{fleet.url}/v1", "ANTHROPIC_BASE_URL": fleet.url}
    keys = {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY}
    for name, value in (QUIET | addresses | keys).items():
        monkeypatch.setenv(name, value)
    elsewhere, resolve, connect = [], socket.getaddrinfo, socket.socket.connect

    def check(host):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            elsewhere.append(host)
            raise OSError(f"{host} is not the fleet")

    monkeypatch.setattr(socket, "getaddrinfo", lambda h, *a, **k: check(h) or resolve(h, *a, **k))
    monkeypatch.setattr(socket.socket, "connect", lambda s, to: check(to[0]) or connect(s, to))
    yield
    assert elsewhere == []


@pytest.fixture
def get_weather():
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        get_weather.cities.append(city)
        return f"It is snowing in {city}."

    get_weather.cities = []
    return get_weather


def assert_chats(whole, pieces):
    assert "Paris" in whole
    assert "".join(pieces) == whole and len(pieces) > 3


def assert_used(tool, *answers):
    """Only the tool knows of the snow."""
    assert tool.cities == ["Paris"] * len(answers)
    assert all("snow" in answer for answer in answers), answers


def test_openai_responses(get_weather):
    import openai

    with openai.OpenAI() as client:
        whole = client.responses.create(model=MODEL, input=QUESTION).output_text
        events = client.responses.create(model=MODEL, input=QUESTION, stream=True)
        assert_chats(whole, [e.delta for e in events if e.type == "response.output_text.delta"])

        asked = {"model": MODEL, "tools": [{"type": "function", **FUNCTION}]}
        items = [{"role": "user", "content": TASK}]
        with client.responses.stream(**asked, input=items) as stream:
            items += stream.get_final_response().output
        call = items[-1]
        result = get_weather(**json.loads(call.arguments))
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
        assert_used(get_weather, client.responses.create(**asked, input=items).output_text)


def test_anthropic(get_weather):
    import anthropic

    with anthropic.Anthropic() as client:
        asked = {"model": MODEL, "messages": [{"role": "user", "content": QUESTION}]}
        whole = client.messages.create(**asked, max_tokens=1024)
        with client.messages.stream(**asked, max_tokens=1024) as stream:
            assert_chats(whole.content[0].text, list(stream.text_stream))
        prompt_tokens = whole.usage.input_tokens + whole.usage.cache_read_input_tokens
        assert client.messages.count_tokens(**asked).input_tokens == prompt_tokens

        runner = client.beta.messages.tool_runner(
            model=MODEL,
            max_tokens=1024,
            tools=[anthropic.beta_tool(get_weather)],
            messages=[{"role": "user", "content": TASK}],
        )
        assert_used(get_weather, runner.until_done().content[0].text)


def test_openai_agents(get_weather):
    from agents import Agent, Runner, function_tool

    async def run():
        agent = Agent(name="Assistant", model=MODEL)
        whole = (await Runner.run(agent, QUESTION)).final_output
        events = Runner.run_streamed(agent, QUESTION).stream_events()
        raw = [event.data async for event in events if event.type == "raw_response_event"]
        assert_chats(whole, [e.delta for e in raw if e.type == "response.output_text.delta"])

        agent = agent.clone(tools=[function_tool(get_weather)])
        streamed = Runner.run_streamed(agent, TASK)
        async for _ in streamed.stream_events():
            pass
        assert_used(
            get_weather, streamed.final_output, (await Runner.run(agent, TASK)).final_output
        )

    asyncio.run(run())


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(get_weather, provider):
    from pydantic_ai import Agent

    async def run():
        async with Agent(f"{provider}:{MODEL}") as agent:
            whole = (await agent.run(QUESTION)).output
            async with agent.run_stream(QUESTION) as stream:
                pieces = [piece async for piece in stream.stream_text(delta=True, debounce_by=None)]
            assert_chats(whole, pieces)

            agent.tool_plain(get_weather)
            assert_used(get_weather, (await agent.run(TASK)).output)

    asyncio.run(run())


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_langchain(get_weather, api):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = {
        "chat": lambda: ChatOpenAI(model=MODEL),
        "responses": lambda: ChatOpenAI(model=MODEL, use_responses_api=True),
        "messages": lambda: ChatAnthropic(model=MODEL),
    }[api]()
    assert_chats(model.invoke(QUESTION).text, [chunk.text for chunk in model.stream(QUESTION)])

    weather = tool(get_weather)
    model = model.bind_tools([weather])
    first, *rest = model.stream(TASK)
    turn = sum(rest, first)
    assert_used(get_weather, model.invoke([TASK, turn, *map(weather.invoke, turn.tool_calls)]).text)


@pytest.mark.parametrize("provider", ["openai", "openai/responses", "anthropic"])
def test_litellm(get_weather, provider):
    import litellm

    def ask(*messages, **options):
        return litellm.completion(model=f"{provider}/{MODEL}", messages=list(messages), **options)

    question, task = ({"role": "user", "content": text} for text in (QUESTION, TASK))
    pieces = [chunk.choices[0].delta.content or "" for chunk in ask(question, stream=True)]
    assert_chats(ask(question).choices[0].message.content, pieces)

    tools = [{"type": "function", "function": FUNCTION}]
    turn = ask(task, tools=tools).choices[0].message
    [call] = turn.tool_calls
    result = get_weather(**json.loads(call.function.arguments))
    answer = ask(
        task, turn, {"role": "tool", "tool_call_id": call.id, "content": result}, tools=tools
    )
    assert_used(get_weather, answer.choices[0].message.content)
