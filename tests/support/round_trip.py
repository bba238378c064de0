"""Writes a turn as a template's model would, parses it back, and sends it back as history.

The tests do this on small templates of our own. To do it on published ones, give their folder:

    python -m tests.support.round_trip FOLDER
"""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

from pd_engine.api.choice_output import ChoiceOutput
from pd_engine.api.dialects import chat
from pd_engine.api.dialects.body import parse
from pd_engine.api.events import EndEvent, ReasoningEvent, TextEvent, ToolCallEvent
from pd_engine.api.interface import ServedModel
from pd_engine.api.prepare import prepare
from pd_engine.api.text.formats import REASONING_FORMATS, TOOL_FORMATS
from pd_engine.api.text.reasoning import ReasoningParser
from pd_engine.api.text.tool_calls import ToolCallParser
from pd_engine.protocol.errors import RequestError
from pd_engine.protocol.sampling import Sample
from tests.support import chat_formats
from tests.support.chat_formats import CALLS, THOUGHT, TOOLS, WRITTEN_CALLS, WRITTEN_THOUGHTS
from tests.support.checkpoints import EOS

QUESTION = {"role": "user", "content": "Tide in Cork?"}


@dataclass
class Turn:
    reasoning: str = ""
    text: str = ""
    written_calls: list = field(default_factory=list)
    end: EndEvent | None = None

    def add(self, events):
        for event in events:
            if isinstance(event, ReasoningEvent):
                assert not (self.text or self.written_calls)
                self.reasoning += event.text
            elif isinstance(event, TextEvent):
                self.text += event.text
            elif isinstance(event, ToolCallEvent):
                if event.name is not None:
                    self.written_calls.append([event.name, ""])
                assert event.index == len(self.written_calls) - 1
                self.written_calls[-1][1] += event.arguments
            elif isinstance(event, EndEvent):
                self.end = event

    @property
    def calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.written_calls]


def prepared(model, **body):
    body = parse(chat.ChatBody, json.dumps({"messages": [QUESTION]} | body).encode())
    return prepare(chat.DIALECT.to_request(body), "id", ServedModel("first", None, 100_000), model)


def prompt_of(model, **body):
    return model.tokenizer.decode(prepared(model, **body).choices[0].prompt)


def tokens_of(model, text):
    return [*model.tokenizer.encode(text, add_special_tokens=False), EOS]


def answer(request, tokens):
    """What the API makes of these tokens."""
    output, turn = ChoiceOutput(request, request.choices[0]), Turn()
    for token in tokens:
        if not output.finished:
            turn.add(output.token(Sample(token), 0))
    return turn


def parsed(pieces, reasoning=None, calls=None):
    """What the two parsers make of text in these pieces."""
    thoughts, turn = reasoning and ReasoningParser(reasoning), Turn()
    parser = calls and ToolCallParser(calls)
    for count, text in enumerate([*pieces, ""]):
        last = count == len(pieces)
        if thoughts:
            thought, text = thoughts.feed(text, last=last)
            turn.add([ReasoningEvent(thought)] if thought else [])
        turn.add(parser.feed(text, last=last) if parser else [TextEvent(text)])
    return turn


def format_names(constraint):
    """A model without a format for calls is told to use Hermes's."""
    thinking, calls = constraint.expected_reasoning, constraint.expected_calls
    return (
        next((n for n, f in REASONING_FORMATS.items() if thinking and f is thinking.format), None),
        next(name for name, each in TOOL_FORMATS.items() if each is calls.format),
    )


def written_turn(constraint):
    """Returns the text of a turn, and the reasoning and calls that it holds."""
    reasoning_name, calls_name = format_names(constraint)
    text, thought = WRITTEN_CALLS[calls_name], ""
    if reasoning_name and (start := constraint.expected_reasoning.start) != "after":
        opening, closing = WRITTEN_THOUGHTS[reasoning_name]
        # The model drafts the very calls while it thinks. Harmony's marks would end the message.
        thought = THOUGHT if reasoning_name == "Harmony" else f"{THOUGHT} {text} Yes."
        text = opening * (start == "before") + thought + closing + text
    return text, thought, CALLS[: 1 if calls_name == "Harmony" else None]


def round_trip(template):
    """Returns the names of the template's formats, for reasoning and for calls."""
    model = chat_formats.model_with(template)
    request = prepared(model, tools=TOOLS)
    constraint = request.constraint
    text, thought, calls = written_turn(constraint)
    for pieces in [text, *([text[:at], text[at:]] for at in range(len(text)))]:
        turn = parsed(pieces, constraint.expected_reasoning, constraint.expected_calls)
        assert (turn.reasoning, turn.text, turn.calls) == (thought, "", calls), pieces
    turn = answer(request, tokens_of(model, text))
    assert (turn.reasoning, turn.text, turn.calls) == (thought, "", calls)
    assert turn.end.reason == "tool_calls"

    past = [past_call(f"call_{n}f00ba4", *call) for n, call in enumerate(turn.written_calls)]
    history = [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "content": None, "reasoning": turn.reasoning, "tool_calls": past},
        *(result(call["id"], f"Result {n}.") for n, call in enumerate(past)),
    ]
    prompt = prompt_of(model, messages=history, tools=TOOLS)
    results = [each["content"] for each in history[3:]]
    assert_in_order(prompt, QUESTION["content"], "tide", "Cork", "[1, 2]", *results)
    assert "Be brief." in prompt
    return format_names(constraint), THOUGHT in prompt


def past_call(id, name="tide", arguments='{"port": "Cork"}'):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def assert_in_order(prompt, *texts):
    at = 0
    for text in texts:
        assert text in prompt[at:], (text, prompt)
        at = prompt.index(text, at) + len(text)


def _says(role, content, **more):
    return {"role": role, "content": content, **more}


def _calls(*calls, content=None, **more):
    return _says("assistant", content, tool_calls=list(calls), **more)


_BREST = past_call("toolu_01A09q90qw90lq917835lq9", arguments='{"port": "Brest"}')
_CORK = past_call("functions.tide:1")
_RESULTS = result(_BREST["id"], "Low water."), result(_CORK["id"], "High water.")
_ASKED, _AGAIN = _says("user", "First question."), _says("user", "Second question.")
_BOTH = ["First question.", "Brest", "Low water.", "High water."]
_ONE = ["First question.", "Cork", "High water."]

HISTORIES = {
    "ids of other servers": ([_ASKED, _calls(_BREST, _CORK), *_RESULTS], _BOTH),
    "results out of order": ([_ASKED, _calls(_BREST, _CORK), *_RESULTS[::-1]], _BOTH),
    "a message for each call": (
        [_ASKED, _says("assistant", "Wait."), _calls(_BREST), _calls(_CORK), *_RESULTS],
        _BOTH,
    ),
    "no ids": (
        [
            _ASKED,
            _calls(_BREST | {"id": None}, _CORK | {"id": ""}),
            *(each | {"tool_call_id": None} for each in _RESULTS),
        ],
        _BOTH,
    ),
    "a user's message among the results": (
        [_ASKED, _calls(_BREST, _CORK), _RESULTS[0], _AGAIN, _RESULTS[1]],
        [*_BOTH, "Second question."],
    ),
    "a call without a result": (
        [_ASKED, _calls(_BREST, _CORK), _RESULTS[1], _AGAIN],
        ["First question.", "Brest", "no result", "High water.", "Second question."],
    ),
    "a result without its call": ([_RESULTS[1], _AGAIN], ["High water.", "Second question."]),
    "broken arguments": (
        [_ASKED, _calls(past_call(_CORK["id"], arguments='{"port": "Cork')), _RESULTS[1]],
        _ONE,
    ),
    "arguments encoded twice": (
        [
            _ASKED,
            _calls(past_call("1", arguments=json.dumps('{"port": "Cork"}'))),
            result("1", "7"),
        ],
        ["First question.", "port", "Cork", "7"],
    ),
    "text and reasoning beside a call": (
        [_ASKED, _calls(_CORK, content="Wait.", reasoning_content="Hmm."), _RESULTS[1]],
        _ONE,
    ),
    "functions, from before tools": (
        [
            _ASKED,
            _says("assistant", None, function_call=_CORK["function"]),
            _says("function", "High water.", name="tide"),
        ],
        _ONE,
    ),
    "instructions everywhere": (
        [_says("system", "One."), _says("developer", "Two."), _ASKED, _says("system", "Three.")],
        ["One.", "Two.", "First question.", "Three."],
    ),
    "a greeting first, and roles twice": (
        [_says("assistant", "Hello.", tool_calls=[]), _says("assistant", "Well?"), _ASKED, _AGAIN],
        ["Hello.", "Well?", "First question.", "Second question."],
    ),
    "parts": (
        [
            _says("user", [{"type": "input_text", "text": "First question."}]),
            _says("assistant", [{"type": "thinking", "thinking": "?"}, "An answer."]),
            _AGAIN,
        ],
        ["First question.", "An answer.", "Second question."],
    ),
    "reasoning left in the text": (
        [
            _ASKED,
            _says("assistant", "<|channel|>analysis<|message|>Hmm.<|end|><|message|>An answer."),
            _AGAIN,
        ],
        ["First question.", "An answer.", "Second question."],
    ),
}
"""Histories as clients send them, and what the prompt must then hold, in that order."""


def check_histories(template):
    model = chat_formats.model_with(template)
    for name, (messages, shown) in HISTORIES.items():
        for tools in (TOOLS, []):
            try:
                assert_in_order(prompt_of(model, messages=messages, tools=tools), *shown)
            except (AssertionError, RequestError) as error:
                error.add_note(f"The history: {name}, with {len(tools)} tools")
                raise


def main(folder):
    paths = sorted(Path(folder).glob("*.jinja"))
    for path in paths:
        try:
            (reasoning, calls), keeps_thought = round_trip(path.read_text())
        except RequestError as error:
            if error.failure.param != "tool_choice":
                raise
            found = f"refused: {error.failure.message}"
        else:
            found = f"calls: {calls}, reasoning: {reasoning}, shown again: {keeps_thought}"
        check_histories(path.read_text())
        print(f"{path.stem}: {found}")
    return 0 if paths else f"{folder} has no .jinja files"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
