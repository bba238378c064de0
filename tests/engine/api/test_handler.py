"""Requests over real HTTP, with the model's tokens scripted."""

import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pd_engine.api.errors import STATUS
from pd_engine.api.text.tokenizer import Tokenizer
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.sampling import Logprobs, Sample
from tests.support.checkpoints import BOS, CONTEXT_TOKENS, EOS
from tests.support.fleet_waiting import until
from tests.support.scripted_api import PATIENCE, ScriptedApi, events, raw_post, tiny_assets

LOST = Failure(Code.WORKER_LOST, "gone")
LETTERS = "ab \n🙂你é𒀀"


def text_of(response):
    return "".join(event["choices"][0]["text"] for event in events(response))


@settings(
    derandomize=True,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.text(LETTERS, max_size=20), st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3)
)
def test_streamed_pieces_join_to_the_whole_text_for_any_stops_and_script(api, text, stops):
    api.coordinator.says(text)
    whole = api.complete(stop=stops, max_tokens=200).json()["choices"][0]["text"]
    assert text_of(api.complete(stop=stops, max_tokens=200, stream=True)) == whole
    assert not any(stop in whole for stop in stops)
    assert text.startswith(whole)
    assert whole == text or text[len(whole) :].startswith(tuple(stops))


def test_what_was_held_back_is_shown_when_the_answer_ends_without_a_stop(api):
    api.coordinator.says("a EN")
    assert text_of(api.complete(stop="END", stream=True)) == "a EN"


def test_a_stop_string_cancels_its_own_choice_while_the_others_go_on(api):
    with ThreadPoolExecutor() as threads:
        response = threads.submit(api.complete, n=2, stop="!", max_tokens=2)
        until(lambda: len(api.coordinator.requests) == 2)
        exclamation, quote = 3, 4
        api.on_loop(api.coordinator.sinks[0].token, Sample(exclamation), 0)
        assert until(lambda: api.coordinator.cancelled) == api.coordinator.requests[:1]
        for _ in range(2):
            api.on_loop(api.coordinator.sinks[1].token, Sample(quote), 0)
        choices = response.result().json()["choices"]
    assert [(c["text"], c["finish_reason"]) for c in choices] == [("", "stop"), ('""', "length")]
    assert api.coordinator.codes == ["ok"]


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("encode", "/v1/completions", {"prompt": "a"}),
        ("encode", "/tokenize", {"prompt": "a"}),
        ("decode", "/detokenize", {"tokens": [3]}),
        ("label", "/v1/completions", {"prompt": [3], "logprobs": 1}),
        (
            "label",
            "/v1/completions",
            {"prompt": [3, 4], "logprobs": 1, "echo": True, "stream": True},
        ),
    ],
)
def test_work_that_grows_with_the_text_leaves_the_loop_free(api, monkeypatch, method, path, body):
    api.coordinator.says("")
    api.complete()
    begun, may_end, work = threading.Event(), threading.Event(), getattr(Tokenizer, method)

    def endless(*arguments, **options):
        begun.set()
        may_end.wait(2 * PATIENCE)
        return work(*arguments, **options)

    monkeypatch.setattr(Tokenizer, method, endless)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(api.client.post, path, json=body)
        assert begun.wait(PATIENCE)
        assert api.complete(prompt=[3], stream=True).status_code == 200
        may_end.set()
        assert slow.result().status_code == 200


def test_special_tokens_are_hidden_unless_asked_for(api):
    api.coordinator.emits([BOS, 3, EOS])
    assert api.complete().json()["choices"][0]["text"] == "!"
    shown = api.complete(skip_special_tokens=False, include_stop_str_in_output=True)
    assert shown.json()["choices"][0]["text"] == "<|endoftext|>!<|im_end|>"


@pytest.mark.parametrize("stream", [False, True])
def test_every_failure_before_the_first_token_is_an_http_status(api, stream):
    for code in Code:
        api.coordinator.script = lambda _, sink, code=code: sink.end(Failure(code, "why", "what"))
        response = api.complete(stream=stream, n=3)
        error = response.json()["error"]
        assert response.status_code == STATUS[code]
        assert (error["code"], error["message"], error["param"]) == (code, "why", "what")
        assert ("retry-after" in response.headers) == (code == Code.OVERLOADED)
        assert response.headers["x-request-id"] == api.coordinator.requests[-1].request_id
    assert api.coordinator.codes == list(Code)
    assert len(api.coordinator.requests) == len(Code)


def test_a_later_failure_is_the_last_event_of_a_stream_and_the_status_of_a_whole_answer(api):
    api.coordinator.emits([3, 4], then=LOST)
    *tokens, last = events(api.complete(stream=True, stream_options={"include_usage": True}))
    assert [event["choices"][0]["text"] for event in tokens] == ["!", '"']
    assert last["error"]["code"] == "worker_lost"
    assert api.complete().status_code == 503
    assert api.coordinator.codes == ["worker_lost"] * 2


def test_a_bug_while_streaming_fails_that_request_and_not_the_caller(api):
    with ThreadPoolExecutor() as threads:
        response = threads.submit(api.complete, stream=True, logprobs=1)
        [sink] = until(lambda: api.coordinator.sinks)
        api.on_loop(sink.token, Sample(3, Logprobs(-1, [])), 0)
        api.on_loop(sink.token, Sample(3, Logprobs("no number", [])), 0)
        result = response.result()
    assert "internal_error" in result.text
    assert api.coordinator.codes == ["internal_error"]


@pytest.mark.parametrize(("stream", "tokens"), [(False, 0), (False, 2), (True, 0), (True, 2)])
def test_a_client_that_leaves_cancels_its_choices(api, stream, tokens):
    api.coordinator.emits([3] * tokens)
    with api.connect() as client:
        client.sendall(raw_post("/v1/completions", {"prompt": "a", "n": 2, "stream": stream}))
        until(lambda: len(api.coordinator.requests) == 2)
        if stream and tokens:
            assert client.recv(12) == b"HTTP/1.1 200"
    assert until(lambda: api.coordinator.codes) == ["cancelled"]
    assert api.coordinator.cancelled == api.coordinator.requests[::-1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_superseded_request_is_tokenized_again_for_the_new_model(api, stream):
    coordinator = api.coordinator

    def roll_out(request, sink):
        coordinator.served = replace(
            coordinator.served, fingerprint="next", assets=tiny_assets(chat_template="!")
        )
        coordinator.says("new")
        sink.end("superseded")

    coordinator.script = roll_out
    assert api.chat(stream=stream).status_code == 200
    assert [request.fingerprint for request in coordinator.requests] == ["first", "next"]
    assert coordinator.requests[1].prompt == [3]
    assert coordinator.codes == ["ok"]


def test_a_stream_that_has_had_a_token_never_changes_model(api):
    api.coordinator.script = lambda request, sink: (
        sink.end("superseded") if request.index else sink.token(Sample(3), 0)
    )
    assert '"code":"no_capacity"' in api.complete(n=2, stream=True).text
    assert len(api.coordinator.requests) == 2


def test_an_unstreamed_request_begins_again_even_if_one_choice_had_tokens(api):
    def roll_out(request, sink):
        if request.index:
            api.coordinator.says("new")
            sink.end("superseded")
        else:
            sink.token(Sample(3), 0)

    api.coordinator.script = roll_out
    choices = api.complete(n=2).json()["choices"]
    assert [choice["text"] for choice in choices] == ["new", "new"]


def test_a_request_that_is_always_superseded_ends(api):
    api.coordinator.script = lambda _, sink: sink.end("superseded")
    assert api.complete().json()["error"]["code"] == "no_capacity"


def test_unset_lengths_default_to_what_the_context_leaves(api):
    api.coordinator.says("")
    api.chat(), api.complete(), api.complete(prompt=[3] * (CONTEXT_TOKENS - 5))
    api.chat(max_tokens=9, max_completion_tokens=7)
    lengths = [request.sampling.max_tokens for request in api.coordinator.requests]
    assert lengths == [CONTEXT_TOKENS - len(api.coordinator.requests[0].prompt), 16, 5, 7]


def test_choices_share_a_seed_and_unseeded_prompts_do_not(api):
    api.coordinator.says("")
    api.complete(prompt=["a", "a"], n=2), api.complete(seed=-1)
    seeds, choices = zip(
        *((r.sampling.seed, r.sampling.choice) for r in api.coordinator.requests), strict=True
    )
    assert seeds[0] == seeds[1] != seeds[2] == seeds[3]
    assert (seeds[4], choices) == (2**63 - 1, (0, 1, 0, 1, 0))


def test_the_request_overrides_the_models_defaults():
    with ScriptedApi(tiny_assets(generation_config={"temperature": 0.6, "top_k": 20})) as api:
        api.coordinator.says("")
        api.complete(), api.complete(temperature=0.1, top_k=-1, ignore_eos=True, max_tokens=1)
    samplings = [request.sampling for request in api.coordinator.requests]
    assert [(s.temperature, s.top_k, s.stop_tokens) for s in samplings] == [
        (0.6, 20, (EOS,)),
        (0.1, 0, ()),
    ]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": [512]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": "", "add_special_tokens": False}, "prompt"),
        ({"stop_token_ids": [2**70]}, "stop_token_ids"),
        ({"logit_bias": {"512": 1}}, "logit_bias"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2**70}, "prompt"),
        ({"ignore_eos": True, "response_format": {"type": "json_object"}}, "ignore_eos"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ],
)
def test_what_no_worker_could_run_never_reaches_the_coordinator(api, body, param):
    response = api.complete(**body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert (api.coordinator.requests, len(api.coordinator.codes)) == ([], 1)


def test_echoed_logprobs_line_up_with_the_text_streamed_or_not(api):
    api.coordinator.says(" 你好 the user")
    body = {"prompt": ["Hello, 🙂 world", "Le café"], "echo": True, "logprobs": 2}
    streamed = [event["choices"][0] for event in events(api.complete(stream=True, **body))]
    for choice in api.complete(**body).json()["choices"]:
        table = choice["logprobs"]
        assert choice["text"] == body["prompt"][choice["index"]] + " 你好 the user"
        assert table["token_logprobs"][0] is table["top_logprobs"][0] is None
        for token, offset in zip(table["tokens"][1:-1], table["text_offset"][1:-1], strict=True):
            assert token.startswith("bytes:") or choice["text"].startswith(token, offset)
        parts = [part["logprobs"] for part in streamed if part["index"] == choice["index"]]
        assert {key: [x for part in parts for x in part[key]] for key in table} == table


def test_a_prompt_can_be_scored_without_an_answer(api):
    api.coordinator.says("more")
    answer = api.complete(prompt=[3, 4], max_tokens=0, echo=True, logprobs=0).json()
    assert answer["choices"][0]["text"] == '!"'
    assert answer["choices"][0]["logprobs"]["token_logprobs"] == [None, -1.5]
    assert answer["usage"]["completion_tokens"] == 0


def test_an_impossible_token_has_a_number_for_its_logprob(api):
    api.coordinator.script = lambda _, sink: sink.token(Sample(EOS, Logprobs(-math.inf, [])), 0)
    assert (
        api.chat(logprobs=True).json()["choices"][0]["logprobs"]["content"][0]["logprob"] == -9999
    )


def test_usage_counts_each_prompt_once_and_every_choice(api):
    api.coordinator.script = lambda _, sink: sink.token(Sample(EOS), 2)
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": [[3] * 5, [3] * 7], "n": 3}
    first, *_, last = events(api.complete(stream=True, stream_options=options, **body))
    assert (first["usage"]["total_tokens"], last["choices"]) == (6, [])
    assert last["usage"] == api.complete(**body).json()["usage"]
    assert json.dumps(last["usage"]) == json.dumps(
        {
            "prompt_tokens": 12,
            "completion_tokens": 6,
            "total_tokens": 18,
            "prompt_tokens_details": {"cached_tokens": 4},
            "completion_tokens_details": {
                "reasoning_tokens": 0,
                "accepted_prediction_tokens": 0,
                "rejected_prediction_tokens": 0,
            },
        }
    )
