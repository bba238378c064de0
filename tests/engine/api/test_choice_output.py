"""The events that every dialect's encoder is given, with no HTTP and no dialect."""

from pd_engine.api.choice_output import ChoiceOutput
from pd_engine.api.events import (
    EndEvent,
    StartEvent,
    TextEvent,
    TokenEvent,
    ToolCallEvent,
    UsageEvent,
)
from pd_engine.api.interface import ServedModel
from pd_engine.api.prepare import prepare
from pd_engine.api.request import (
    ChatMessage,
    ChatTool,
    Conversation,
    GenerationRequest,
    OutputOptions,
    ToolUse,
)
from pd_engine.api.text.model_info import ModelInfo
from pd_engine.protocol.sampling import Logprobs, Sample
from tests.support.checkpoints import CONTEXT_TOKENS, EOS
from tests.support.scripted_api import tiny_assets

ASSETS = tiny_assets()
MODEL = ModelInfo(ASSETS)
EXCLAMATION, QUOTE = 3, 4


def output_for(**fields):
    served = ServedModel("first", ASSETS, CONTEXT_TOKENS)
    request = prepare(GenerationRequest(**fields), "id", served, MODEL)
    return ChoiceOutput(request, request.choices[0])


def test_a_token_gives_its_events_in_order():
    output, scores = OutputOptions(running_usage=True), Logprobs(-1, [])
    output = output_for(prompt=[[5, 6]], max_tokens=1, logprobs=0, prompt_logprobs=0, output=output)
    assert output.token(Sample(EXCLAMATION, scores, [scores]), cached_tokens=1) == [
        StartEvent([5, 6], [scores], cached_tokens=1),
        TokenEvent(EXCLAMATION, scores, offset=0),
        TextEvent("!"),
        UsageEvent(prompt_tokens=2, cached_tokens=1, generated_tokens=1),
        EndEvent("length"),
    ]


def test_text_that_was_held_back_comes_with_an_ending_between_tokens():
    output = output_for(prompt=[[5]], output=OutputOptions(stop=['"?']))
    output.token(Sample(EXCLAMATION), 0)
    assert output.token(Sample(QUOTE), 0) == []
    assert output.end("stop") == [TextEvent('"'), EndEvent("stop")]


def test_a_choice_that_ends_without_a_token_still_starts():
    assert output_for(prompt=[[5]]).end("length") == [StartEvent([5], None), EndEvent("length")]


def test_a_tool_call_is_named_once_and_gives_no_text():
    output = output_for(
        prompt=Conversation(messages=[ChatMessage(role="user", content="?")]),
        tool_use=ToolUse(allowed=[ChatTool("f", None, None)], required=True, parallel=False),
    )
    said = '<tool_call>\n{"name": "f", "arguments": {"city": "Paris"}}\n</tool_call>'
    tokens = [*MODEL.tokenizer.encode(said, add_special_tokens=False), EOS]
    _, first, *more, end = (event for token in tokens for event in output.token(Sample(token), 0))
    assert (first.index, first.name, end) == (0, "f", EndEvent("tool_calls"))
    assert {(type(event), event.index, event.name) for event in more} == {(ToolCallEvent, 0, None)}
    assert "".join(event.arguments for event in [first, *more]) == '{"city": "Paris"}'
