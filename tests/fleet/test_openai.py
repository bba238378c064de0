"""OpenAI's API through a real prefill and decode worker, as its clients use it."""

import asyncio
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx
import jsonschema
import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer

from tests.support import reference
from tests.support.agent_api import LEAST_BODIES, typed_events
from tests.support.checkpoints import BOS, CONTEXT_TOKENS, EOS, tiny_llama
from tests.support.fleet import MODEL_NAME, Fleet
from tests.support.fleet_faults import assert_sound
from tests.support.fleet_waiting import DEADLINE_SECONDS, until
from tests.support.random_schemas import random_schema
from tests.support.reference import assert_greedy, random_prompt
from tests.support.relay import Relay

KEY = "a test's key"
TOKENIZER = Tokenizer.from_file(str(tiny_llama() / "tokenizer.json"))
HELLO = [{"role": "user", "content": "Hello, world!"}]
LOGPROB_TOLERANCE = 1e-3
PENALTIES = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "repetition_penalty": 1.6}


class Weather(pydantic.BaseModel):
    """The weather in a city."""

    city: Literal["Paris", "北京"]
    days: int = pydantic.Field(ge=1, le=9)
    metric: bool


@pytest.fixture(scope="module")
def fleet():
    """Decode talks to the coordinator through `fleet.relay`, so that a test can break their link."""
    settings = {"api_key": KEY, "max_retries": 1, "kv_cache_tokens": CONTEXT_TOKENS}
    with Fleet(**settings) as fleet, Relay(fleet.link_port) as fleet.relay:
        fleet.start_worker("prefill")
        fleet.start_worker("decode", coordinators=fleet.relay.address)
        fleet.wait_ready()
        yield fleet


@pytest.fixture(scope="module")
def options(fleet):
    return {"base_url": f"{fleet.url}/v1", "api_key": KEY, "max_retries": 0}


@pytest.fixture(scope="module")
def client(options):
    with openai.OpenAI(**options, http_client=openai.DefaultHttpxClient(trust_env=False)) as client:
        yield client


@pytest.fixture(scope="module")
def http(fleet):
    settings = {"headers": {"authorization": f"Bearer {KEY}"}, "timeout": 2 * DEADLINE_SECONDS}
    with httpx.Client(base_url=fleet.url, trust_env=False, **settings) as http:
        yield http


@pytest.fixture(autouse=True)
def settles(fleet):
    yield
    fleet.assert_settled()


def streamed_choices(http, body, progress=None):
    """Each choice of a streamed completion, put together. `progress` fills as events arrive."""
    choices = {} if progress is None else progress
    body = body | {"stream": True, "return_token_ids": True}
    with http.stream("POST", "/v1/completions", json=body) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                [part] = json.loads(line.removeprefix("data: "))["choices"]
                choice = choices.setdefault(part["index"], {"text": "", "tokens": [], "top": []})
                assert not choice.get("finish")
                choice["text"] += part["text"]
                choice["tokens"] += part["token_ids"]
                choice["finish"] = part["finish_reason"]
                if table := part["logprobs"]:
                    choice["top"] += zip(
                        table["token_logprobs"], table["top_logprobs"], strict=True
                    )
    return [choice for _, choice in sorted(choices.items())]


def assert_logprobs(tokens, scores, top):
    """`scores` has the logprob, and the likeliest, of each of the last of `tokens`."""
    rows = reference.logprobs(tiny_llama(), tokens[:-1])[-len(scores) :]
    for row, token, (chosen, likeliest) in zip(rows, tokens[-len(scores) :], scores, strict=True):
        assert chosen == pytest.approx(float(row[token]), abs=LOGPROB_TOLERANCE)
        expected = pytest.approx(row.topk(top).values.tolist(), abs=LOGPROB_TOLERANCE)
        assert sorted(likeliest.values(), reverse=True)[:top] == expected


def assert_greedy_under_penalties(prompt, tokens):
    """Returns how many of `tokens` the penalties changed."""
    rows, changed = reference.logits(tiny_llama(), prompt + tokens[:-1], last=len(tokens)), 0
    for position, (plain, token) in enumerate(zip(rows, tokens, strict=True)):
        row, generated = plain.tolist(), tokens[:position]
        for seen in {*prompt, *generated}:
            row[seen] *= PENALTIES["repetition_penalty"] ** (-1 if row[seen] > 0 else 1)
        for seen in set(generated):
            row[seen] -= PENALTIES["presence_penalty"]
            row[seen] -= PENALTIES["frequency_penalty"] * generated.count(seen)
        assert max(row) - row[token] <= 2 * reference.TIE, f"token {position + 1}"
        changed += token != int(plain.argmax())
    return changed


@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word on /v1/completions
def test_every_kind_of_answer_has_the_types_of_the_openai_package(client):
    chat = {"model": MODEL_NAME, "messages": HELLO, "max_completion_tokens": 6, "seed": 1, "n": 2}
    chat |= {"logprobs": True, "top_logprobs": 3}
    whole = ChatCompletion.model_validate(client.chat.completions.create(**chat).to_dict())
    *chunks, last = (
        ChatCompletionChunk.model_validate(chunk.to_dict())
        for chunk in client.chat.completions.create(
            **chat, stream=True, stream_options={"include_usage": True}
        )
    )
    assert last.usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [3] * len(parts)

    text = client.completions.create(model=MODEL_NAME, prompt=["One", "Two"], logprobs=2, seed=1)
    assert [choice.index for choice in Completion.model_validate(text.to_dict()).choices] == [0, 1]
    assert [model.id for model in client.models.list()] == [MODEL_NAME]
    assert client.models.retrieve(MODEL_NAME).object == "model"


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_is_the_openai_packages_own_error_and_costs_no_worker_anything(
    fleet, client, stream
):
    computed = fleet.metric("computed_prompt_tokens_total")
    for caller, request, kind, code in [
        (client, {"model": "other"}, openai.NotFoundError, "model_not_found"),
        (client, {"temperature": -1}, openai.BadRequestError, "invalid_request"),
        (client, {"max_tokens": CONTEXT_TOKENS}, openai.BadRequestError, "context_length_exceeded"),
        (client.with_options(api_key="wrong"), {}, openai.AuthenticationError, "invalid_api_key"),
    ]:
        counted = fleet.metric("requests_total", code=code)
        with pytest.raises(kind) as caught:
            caller.chat.completions.create(
                **{"model": MODEL_NAME, "messages": HELLO, "stream": stream} | request
            )
        assert (caught.value.code, bool(caught.value.request_id)) == (code, True)
        assert fleet.metric("requests_total", code=code) == counted + 1
    assert fleet.metric("computed_prompt_tokens_total") == computed


def test_the_async_client_streams_parses_and_raises(options):
    async def use():
        transport = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(**options, http_client=transport) as client:
            request = {"model": MODEL_NAME, "messages": HELLO, "seed": 2}
            async with client.chat.completions.stream(**request, response_format=Weather) as stream:
                streamed = await stream.get_final_completion()
            whole = await client.chat.completions.parse(**request, response_format=Weather)
            with pytest.raises(openai.BadRequestError, match="top_logprobs"):
                await client.chat.completions.create(**request, top_logprobs=21)
        return streamed.choices[0].message.parsed, whole.choices[0].message.parsed

    streamed, whole = asyncio.run(use())
    assert isinstance(whole, Weather)
    assert streamed == whole


def test_the_structured_output_helper_returns_valid_objects_and_calls(client):
    request = {"model": MODEL_NAME, "messages": HELLO, "seed": 3}
    answer = client.chat.completions.parse(**request, response_format=Weather)
    assert isinstance(answer.choices[0].message.parsed, Weather)
    tools = [openai.pydantic_function_tool(Weather)]
    with client.chat.completions.stream(
        **request, tools=tools, tool_choice="required", parallel_tool_calls=False
    ) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)


def test_langchain_works_unchanged(options):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL_NAME, temperature=0, max_tokens=80, **options)
    whole = model.invoke("Hello")
    assert "".join(chunk.content for chunk in model.stream("Hello")) == whole.content != ""
    assert whole.usage_metadata["output_tokens"] > 0
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Weather, method=method).invoke("?"), Weather)


@pytest.mark.parametrize("add_special_tokens", [True, False])
def test_text_and_its_token_ids_give_the_same_answer(fleet, http, add_special_tokens):
    text = "Once upon a time, 你好. " * 5
    body = {"add_special_tokens": add_special_tokens}
    tokens = http.post("/tokenize", json={"prompt": text} | body).json()["tokens"]
    assert tokens == TOKENIZER.encode(text, **body).ids
    assert (tokens[0] == BOS) == add_special_tokens
    from_text, from_ids = (fleet.complete(prompt, 8, **body) for prompt in (text, tokens))
    assert_greedy(fleet.model, tokens, from_text.tokens)
    assert (from_ids.tokens, from_ids.text) == (
        from_text.tokens,
        TOKENIZER.decode(from_text.tokens),
    )
    assert from_ids.usage["prompt_tokens_details"]["cached_tokens"] == (len(tokens) - 1) // 16 * 16
    assert http.post("/detokenize", json={"tokens": tokens}).json()["prompt"].endswith(text)
    assert_sound(fleet)


def test_tokenize_shows_the_prompt_that_a_chat_gets(http):
    body = {"messages": HELLO, "max_tokens": 1, "return_token_ids": True}
    chat = http.post("/v1/chat/completions", json=body).json()
    assert http.post("/tokenize", json=body).json()["tokens"] == chat["prompt_token_ids"]
    assert TOKENIZER.decode(chat["prompt_token_ids"], skip_special_tokens=False) == (
        "<|im_start|>user\nHello, world!<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [1, 2])
def test_the_shortest_answers_are_whole(fleet, stream, max_tokens):
    prompt = random_prompt(20, seed=f"short {stream} {max_tokens}")
    answer = fleet.complete(prompt, max_tokens, stream=stream)
    assert_greedy(fleet.model, prompt, answer.tokens)
    assert (answer.finish_reason, answer.usage["completion_tokens"]) == ("length", max_tokens)
    events = [event["event"] for event in fleet.timeline(answer)["events"]]
    assert ("committed" in events) == (max_tokens == 2)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ending", ["end of sequence", "stop token", "stop string"])
def test_the_first_token_can_end_the_answer(fleet, stream, ending):
    word = TOKENIZER.token_to_id("Hello")
    token, text, body = {
        "end of sequence": (EOS, "", {"ignore_eos": False}),
        "stop token": (word, "", {"stop_token_ids": [word]}),
        "stop string": (word, "He", {"stop": ["ll"]}),
    }[ending]
    prompt = random_prompt(40, seed=f"{ending} {stream}")
    answer = fleet.complete(prompt, 50, stream=stream, logit_bias={token: 100}, **body)
    assert (answer.tokens, answer.text, answer.finish_reason) == ([token], text, "stop")
    assert answer.usage["completion_tokens"] == 1


def test_a_stop_string_can_span_the_handoff(fleet):
    bias = {TOKENIZER.token_to_id("Hello"): 100}
    answer = fleet.complete(random_prompt(9), 50, stream=True, logit_bias=bias, stop="loHe")
    assert [event["choices"][0]["text"] for event in answer.events[:-1]] == ["Hel", ""]


def test_min_tokens_holds_off_the_end_on_both_workers(fleet):
    answer = fleet.complete(
        random_prompt(9), 50, logit_bias={EOS: 100}, ignore_eos=False, min_tokens=3
    )
    assert (len(answer.tokens), answer.tokens.index(EOS)) == (4, 3)


def test_logprobs_of_the_prompt_and_the_answer_match_transformers(http):
    prompt = random_prompt(600, seed="longer than a chunk")
    body = {"prompt": prompt, "max_tokens": 6, "echo": True, "logprobs": 5, "ignore_eos": True}
    for _cached in (False, True):
        [choice] = streamed_choices(http, body | {"seed": 4})
        assert choice["top"][0] == (None, None)
        assert len(choice["top"]) == len(prompt) + 6
        assert_logprobs(prompt + choice["tokens"], choice["top"][1:], 5)


def test_penalties_carry_across_the_handoff(fleet, http):
    prompt = random_prompt(200, seed="penalties")
    body = {"prompt": prompt, "max_tokens": 40, "temperature": 0, "ignore_eos": True, "logprobs": 3}
    [choice] = streamed_choices(http, body | PENALTIES)
    assert assert_greedy_under_penalties(prompt, choice["tokens"]) > 0
    assert_logprobs(prompt + choice["tokens"], choice["top"], 3)
    assert_sound(fleet)


def test_the_second_token_pays_the_penalty_for_the_first(fleet):
    prompt, favourite = random_prompt(20, seed="seam"), 7
    first, second = reference.logits(fleet.model, [*prompt, favourite], last=2)
    rival = int((second - first).argmax())
    lead_of_one = 1 + float(second[rival] - second[favourite])
    bias = {favourite: 50 + lead_of_one, rival: 50}
    assert fleet.complete(prompt, 2, logit_bias=bias).tokens == [favourite, favourite]
    assert fleet.complete(prompt, 2, logit_bias=bias, presence_penalty=2).tokens == [
        favourite,
        rival,
    ]
    assert_sound(fleet)


def test_several_requests_for_three_choices_each_get_their_own(fleet, http):
    bodies = [
        {"prompt": random_prompt(30 + count), "n": 3, "seed": 5, "max_tokens": 12, "logprobs": 1}
        for count in range(4)
    ]
    with ThreadPoolExecutor(len(bodies)) as threads:
        answers = list(threads.map(lambda body: streamed_choices(http, body), bodies))
    for body, choices in zip(bodies, answers, strict=True):
        assert len({tuple(choice["tokens"]) for choice in choices}) == 3
        assert streamed_choices(http, body | {"n": 1})[0]["tokens"] == choices[0]["tokens"]
        for choice in choices:
            assert_logprobs(body["prompt"] + choice["tokens"], choice["top"], 1)


def test_two_hundred_samples_under_random_schemas_are_valid(http):
    def sample(seed):
        schema = random_schema(random.Random(seed))
        answer_format = {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}
        body = {"messages": HELLO, "response_format": answer_format, "n": 10, "seed": seed}
        response = http.post("/v1/chat/completions", json=body | {"max_tokens": 1000})
        assert response.status_code == 200, (schema, response.text)
        for choice in response.json()["choices"]:
            assert choice["finish_reason"] == "stop", schema
            jsonschema.validate(json.loads(choice["message"]["content"]), schema)
        return len(response.json()["choices"])

    with ThreadPoolExecutor(5) as threads:
        assert sum(threads.map(sample, range(20))) == 200


DIGITS = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 30, "maxItems": 30}
RESUMED = {
    "penalties and logprobs": {"temperature": 0, "logprobs": 3} | PENALTIES,
    "three seeded choices": {"n": 3},
    "min_tokens": {"ignore_eos": False, "logit_bias": {EOS: 100}, "min_tokens": 50},
    "a stop string begun before": {
        "logit_bias": {TOKENIZER.token_to_id("Hello"): 100},
        "stop": "lo" + "Hello" * 50,
    },
    "a schema": {
        "ignore_eos": False,
        "max_tokens": 200,
        "response_format": {"type": "json_schema", "json_schema": {"schema": DIGITS}},
    },
}


def across_a_resume(fleet, ask, has_enough):
    """Returns what `ask` does, with decode's link broken once the client has enough."""
    retries = fleet.metric("retries_total")

    def trickle():
        """Lets decode's messages through a few bytes at a time, so it cannot finish first."""
        fleet.relay.up.hold(after=32)
        fleet.status()
        return has_enough()

    fleet.relay.up.hold()
    with ThreadPoolExecutor(1) as threads:
        answer = threads.submit(ask)
        try:
            until(trickle, every=0.002)
            fleet.relay.reset()
        finally:
            fleet.relay.heal()
        resumed = answer.result()
    assert fleet.metric("retries_total") > retries
    return resumed


@pytest.mark.parametrize("received", [1, 4])
@pytest.mark.parametrize("case", RESUMED)
def test_a_resume_does_not_show_in_the_answer(fleet, http, case, received):
    prompt = random_prompt(50, seed=case)
    body = {"prompt": prompt, "max_tokens": 80, "ignore_eos": True, "seed": 6} | RESUMED[case]
    progress = {}
    resumed = across_a_resume(
        fleet,
        lambda: streamed_choices(http, body, progress),
        lambda: any(len(choice["tokens"]) >= received for choice in list(progress.values())),
    )
    for after, before in zip(resumed, streamed_choices(http, body), strict=True):
        assert after | {"top": None} == before | {"top": None}
    if "logprobs" in body:
        assert assert_greedy_under_penalties(prompt, resumed[0]["tokens"]) > 0
        assert_logprobs(prompt + resumed[0]["tokens"], resumed[0]["top"], 3)
    if "response_format" in body:
        jsonschema.validate(json.loads(resumed[0]["text"]), DIGITS)


@pytest.mark.parametrize("path", LEAST_BODIES)
def test_a_resume_does_not_show_in_the_events_of_the_other_apis(fleet, http, path):
    answer_format = {"format": {"type": "json_schema", "schema": DIGITS}}
    body = LEAST_BODIES[path] | {"text": answer_format, "output_config": answer_format}
    parts = []

    def pieces():
        with http.stream("POST", path, json=body | {"stream": True, "seed": 6}) as response:
            parts.clear()
            for part in response.iter_text():
                parts.append(part)
        events = typed_events(path, "".join(parts))
        assert events[-1].type in ("response.completed", "message_stop")
        deltas = [e.delta for e in events if e.type.endswith(("text.delta", "block_delta"))]
        return [getattr(delta, "text", delta) for delta in deltas]

    resumed = across_a_resume(fleet, pieces, lambda: "".join(parts).count('"delta"') >= 4)
    assert resumed == pieces()
    jsonschema.validate(json.loads("".join(resumed)), DIGITS)


@pytest.mark.parametrize(
    "wanted",
    [
        {"regex": "(yes|no)!"},
        {"choice": ["yes!", "no!"]},
        {"grammar": 'root ::= word "!"\nword ::= "yes" | "no"'},
    ],
    ids=lambda wanted: next(iter(wanted)),
)
def test_structured_outputs_hold_across_the_handoff(http, wanted):
    body = {"prompt": "Well?", "n": 4, "structured_outputs": wanted}
    for choice in http.post("/v1/completions", json=body).json()["choices"]:
        assert re.fullmatch("(yes|no)!", choice["text"]) and choice["finish_reason"] == "stop"
