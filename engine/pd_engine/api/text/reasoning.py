"""Parts a model's reasoning from its answer as the text arrives."""

import re
from dataclasses import dataclass
from typing import Literal

from pd_engine.api.text.formats import HARMONY, HARMONY_REASONING, ReasoningFormat, words
from pd_engine.api.text.reader import Reader, Reading, Sink, Trimmer

_NEWLINES = re.compile(r"\n*")
_RECIPIENT = re.compile(r"(.*?\S)(?=\s*(?:<\||$)| json| code)")
"""It is tried at one place and skips each run of blanks once, so its time is linear."""
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>", "<|start|>")
HARMONY_MARKS = HARMONY_REASONING.marks | HARMONY.marks | set(_MESSAGE_ENDS)

Start = Literal["before", "inside", "after"]


@dataclass(frozen=True, slots=True)
class ExpectedReasoning:
    format: ReasoningFormat
    start: Start = "before"
    """Where the prompt ends. A template may open the reasoning itself, or even close it."""
    as_text: bool = False
    """Whether the reasoning stays in the answer's text, as the model wrote it."""
    functions: frozenset[str] = frozenset()
    """The names that may be called, since in Harmony a call is a message like the reasoning."""

    @property
    def marks(self) -> frozenset[str]:
        return HARMONY_MARKS if self.format is HARMONY_REASONING else self.format.marks


class ReasoningParser:
    """Reasoning can only begin the text. Later marks are part of the answer, which may quote them."""

    def __init__(self, expected: ExpectedReasoning) -> None:
        self.has_begun = expected.start == "inside"
        self.has_ended = False
        self._expected = expected
        self._reader = Reader()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._parser = self._messages() if expected.format is HARMONY_REASONING else self._tags()

    def feed(self, text: str, *, last: bool) -> tuple[str, str]:
        """Returns the reasoning and the answer that are now certain. `last` ends the text."""
        self._reader.add(text, last=last)
        next(self._parser, None)
        reasoning, answer = "".join(self._reasoning), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return reasoning, answer

    def _tags(self) -> Reading[None]:
        reader, tags, as_text = self._reader, self._expected.format, self._expected.as_text
        markup: Sink = self._reasoning.append if as_text else _drop
        if self._expected.start != "after":
            blank = yield from reader.skip()
            # A model may open its reasoning although the template has already done so.
            if (yield from reader.accept(tags.opening)):
                self.has_begun = True
                blank += tags.opening + (yield from reader.skip())
            (markup if self.has_begun else self._answer.append)(blank)
        if self.has_begun:
            thought = markup if as_text else Trimmer(self._reasoning.append).add
            closing = yield from reader.until((tags.closing,), thought)
            yield from reader.accept(closing)
            self.has_ended = True
            markup(closing + (yield from reader.skip(_NEWLINES)))
            if (
                tags.answer_opening
                and not as_text
                and (yield from reader.accept(tags.answer_opening))
            ):
                yield from reader.skip(_NEWLINES)
                closing = yield from reader.until((tags.answer_closing,), self._answer.append)
                yield from reader.accept(closing)
        yield from reader.rest(self._answer.append)

    def _messages(self) -> Reading[None]:
        """Harmony's answer is a series of messages, each with a header that says what it is."""
        reader = self._reader
        first = {"before": None, "inside": "analysis", "after": "final"}[self._expected.start]
        if first is None:
            blank = yield from reader.skip()
            if (yield from reader.peek()) not in ("<", "t"):
                self._answer.append(blank)
                first = "final"
        if first:
            yield from self._message(first)
        while not reader.exhausted:
            parts: list[str] = []
            mark = yield from reader.until(("<|message|>",), parts.append)
            header = "".join(parts)
            if (yield from reader.accept(mark)) and mark:
                yield from self._message(header)
            elif not (self.has_ended or "<|" in header or "to=" in header):
                self._answer.append(header)

    def _message(self, header: str) -> Reading[None]:
        sink: Sink = self._answer.append
        recipient = _RECIPIENT.match(header.partition("to=functions.")[2])
        if recipient and recipient[1] in self._expected.functions:
            # A header has many spellings. The parser of tool calls is given just one of them.
            sink(HARMONY.head + recipient[1] + HARMONY.neck)
        elif any(word.startswith("analysis") for word in words(header)):
            # Reasoning that follows a part of the answer has no place in any dialect.
            sink = _drop if self.has_ended else self._reasoning.append
            self.has_begun |= not self.has_ended
        if sink != self._reasoning.append:
            self.has_ended = True
        yield from self._reader.accept((yield from self._reader.until(_MESSAGE_ENDS, sink)))


def _drop(text: str) -> None:
    pass
