import openai
import pytest

from pd_engine.api.choice_output import ChoiceOutput
from pd_engine.api.events import EndEvent
from pd_engine.api.text.formats import REASONING_FORMATS
from pd_engine.api.text.reasoning import ExpectedReasoning
from pd_engine.protocol.sampling import Sample
from tests.support.chat_formats import TEMPLATES, TOOLS, assets_with, model_with
from tests.support.round_trip import QUESTION, answer, parsed, prepared, prompt_of, tokens_of
from tests.support.scripted_api import ScriptedApi

ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
DRAFT = '<tool_call>{"name": "time", "arguments": {}}</tool_call>'
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Cork"}}</tool_call>'


@pytest.mark.parametrize(
    ("format", "start", "text", "reasoning", "said"),
    [
        ("Think", "before", "\n<think>\nSo.\n\nYes.\n</think>\n\n  Hi. ", "So.\n\nYes.", "  Hi. "),
        ("Think", "before", " <thin> ice", "", " <thin> ice"),
        ("Think", "before", "Write <think>a</think>.", "", "Write <think>a</think>."),
        ("Think", "before", "<think>a</think>b</think>", "a", "b</think>"),
        ("Think", "before", "<think>Cut </thi", "Cut </thi", ""),
        ("Think", "inside", "So.</think>Hi.", "So.", "Hi."),
        ("Think", "inside", "<think>So.</think>Hi.", "So.", "Hi."),
        ("Think", "after", "<think>a</think>", "", "<think>a</think>"),
        ("Granite", "before", "<think>So.</think><response>Hi.</response>", "So.", "Hi."),
        ("Mistral", "before", "[THINK]So.[/THINK]Hi.", "So.", "Hi."),
        ("Harmony", "before", f"{ANALYSIS}So.{NEXT}{FINAL}Hi.<|return|>", "So.", "Hi."),
        ("Harmony", "before", f"<|channel|>commentary<|message|>Wait.{NEXT}", "", "Wait."),
        ("Harmony", "before", f"{ANALYSIS}So.{NEXT}<|channel|>fi", "So.", ""),
        ("Harmony", "before", "the header is missing", "", "the header is missing"),
        ("Harmony", "after", "Hi.", "", "Hi."),
    ],
)
def test_reasoning_is_parted_from_the_answer(format, start, text, reasoning, said):
    for pieces in ([text], text):
        turn = parsed(pieces, ExpectedReasoning(REASONING_FORMATS[format], start))
        assert (turn.reasoning, turn.text) == (reasoning, said)


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.time <|constrain|>json",
        "<|channel|>commentary to=functions.time json",
        "<|channel|>analysis to=functions.time code",
        " to=functions.time<|channel|>commentary json",
    ],
)
def test_harmony_names_the_function_anywhere_in_a_header(header):
    model = model_with(TEMPLATES["Harmony"])
    tokens = tokens_of(model, f"{ANALYSIS}So.{NEXT}{header}<|message|>{{}}<|call|>")
    turn = answer(prepared(model, tools=TOOLS), tokens)
    assert (turn.reasoning, turn.text, turn.calls) == ("So.", "", [("time", {})])


@pytest.mark.parametrize(
    ("template", "body", "start"),
    [
        ("Hermes", {}, "before"),
        ("Hermes", {"chat_template_kwargs": {"enable_thinking": False}}, "after"),
        ("Hermes", {"reasoning_effort": "none"}, "after"),
        ("DeepSeekV3", {}, "inside"),
        ("DeepSeekV31", {"chat_template_kwargs": {"thinking": True}}, "inside"),
        ("Hermes", {"messages": [QUESTION | {"content": "What is <think>"}]}, "before"),
    ],
)
def test_the_prompt_says_whether_the_reasoning_is_open(template, body, start):
    request = prepared(model_with(TEMPLATES[template]), **body)
    assert request.constraint.expected_reasoning.start == start


@pytest.mark.parametrize(("begun", "start"), [("<think>So", "inside"), ("It is", "after")])
def test_a_continued_message_goes_on_where_it_was(begun, start):
    messages = [QUESTION, {"role": "assistant", "content": begun}]
    request = prepared(
        model_with(TEMPLATES["Hermes"]), messages=messages, continue_final_message=True
    )
    assert request.constraint.expected_reasoning.start == start


def test_stop_strings_apply_after_the_reasoning():
    model = model_with(TEMPLATES["Hermes"])
    turn = answer(
        prepared(model, stop=["!", "."]), tokens_of(model, "<think>So. Yes!</think>Hi. No")
    )
    assert (turn.reasoning, turn.text, turn.end) == ("So. Yes!", "Hi", EndEvent("stop", "."))


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize("format", ["Auto", "None"])
def test_a_call_drafted_while_thinking_is_not_made(format, parallel):
    model, thinking = model_with(TEMPLATES["Hermes"], reasoning_format=format), f"Maybe {DRAFT} no."
    written = f"<think>\n{thinking}\n</think>\n\n"
    request = prepared(model, tools=TOOLS, parallel_tool_calls=parallel)
    turn = answer(request, tokens_of(model, written + CALL))
    assert turn.calls == [("tide", {"port": "Cork"})]
    assert (turn.reasoning, turn.text) == ((thinking, "") if format == "Auto" else ("", written))


def test_with_no_reasoning_format_stops_and_schemas_apply_from_the_first_token():
    model = model_with(TEMPLATES["Hermes"], reasoning_format="None")
    turn = answer(prepared(model, stop="</think>"), tokens_of(model, "<think>So.</think>Hi."))
    assert (turn.reasoning, turn.text) == ("", "<think>So.")
    as_json = {"response_format": {"type": "json_object"}}
    plain = prepared(model_with(TEMPLATES["no tools"]), **as_json)
    assert prepared(model, **as_json).constraint == plain.constraint


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_in_the_history_reaches_the_template(key):
    history = [QUESTION, {"role": "assistant", "content": "Hi.", key: "Check the table."}]
    assert "Check the table." in prompt_of(model_with(TEMPLATES["Hermes"]), messages=history)


def test_the_openai_client_reads_reasoning_under_both_names_and_its_tokens():
    thinking, model = "<think>Is it 北京?</think>", model_with(TEMPLATES["Hermes"])
    with ScriptedApi(assets_with(TEMPLATES["Hermes"])) as api:
        api.coordinator.says(thinking + "Yes.")
        client = openai.OpenAI(base_url=f"{api.url}/v1", api_key="-", http_client=api.client)
        request = {"model": "tiny", "messages": [QUESTION], "n": 2}
        usage = {"stream_options": {"include_usage": True}}
        with client.chat.completions.stream(**request, **usage) as stream:
            streamed = stream.get_final_completion()
        whole = client.chat.completions.create(**request)
    for completion in (streamed, whole):
        message = completion.choices[1].message
        assert message.reasoning == message.reasoning_content == "Is it 北京?"
        assert message.content == "Yes."
        counted = completion.usage.completion_tokens_details.reasoning_tokens
        assert counted == 2 * len(model.tokenizer.encode(thinking, add_special_tokens=False))


def test_a_header_of_any_length_is_read_in_one_pass():
    """Searching again from each blank, or from each recipient, would take hours."""
    expected = ExpectedReasoning(REASONING_FORMATS["Harmony"])
    for header in ("to=functions.x" + " " * 2_000_000 + "y", "to=functions." * 200_000 + "\nx"):
        assert parsed([f"{header}<|message|>Hi."], expected).text == "Hi."


@pytest.mark.parametrize(("stop", "reason"), [("Cork", "stop"), ("</tool_call>", "tool_calls")])
def test_a_call_that_a_stop_string_cuts_is_not_reported_as_complete(stop, reason):
    model = model_with(TEMPLATES["Hermes"])
    request = prepared(model, tools=TOOLS, stop=[stop])
    output = ChoiceOutput(request, request.choices[0])
    events = (e for token in tokens_of(model, CALL) for e in output.token(Sample(token), 0))
    assert next(e for e in events if isinstance(e, EndEvent)) == EndEvent(reason, stop)


@pytest.mark.parametrize("length", [{"ignore_eos": True}, {"min_tokens": 3}])
def test_a_request_that_sets_its_own_length_may_still_offer_strict_tools(length):
    tools = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    model = model_with(TEMPLATES["Hermes"])
    assert prepared(model, tools=tools).constraint.grammar
    request = prepared(model, tools=tools, **length)
    assert answer(request, tokens_of(model, CALL)).calls == [("tide", {"port": "Cork"})]
