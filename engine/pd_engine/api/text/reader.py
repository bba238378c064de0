"""Reads text that arrives in pieces as if it were all there.

A parser is a generator that calls a `Reader`'s methods with `yield from`. Each method pauses until it
has seen enough to decide, so no result depends on where the pieces end. Only text that could be the
start of a mark is looked at twice, so the work for a character is constant.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

BLANK = re.compile(r"\s*")
_JSON_STRUCTURE = re.compile(r'["{}\[\]]')
_JSON_STRING_END = re.compile(r'["\\]')


@lru_cache(maxsize=256)
def _patterns(marks: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One finds a whole mark. The other also finds the beginning of one at the end of the text."""
    whole = "|".join(map(re.escape, marks)) or "(?!)"
    beginnings = {mark[:length] for mark in marks for length in range(1, len(mark))}
    unfinished = "".join(rf"|{re.escape(beginning)}\Z" for beginning in sorted(beginnings))
    return re.compile(whole), re.compile(whole + unfinished)


class Reader:
    __slots__ = ("_at", "_record", "_recorded_to", "_text", "ended")

    def __init__(self) -> None:
        self.ended = False
        """Whether the last piece has arrived. From then on no method pauses."""
        self._text = ""
        self._at = 0
        self._record: list[str] | None = None
        self._recorded_to = 0

    def add(self, piece: str, *, last: bool) -> None:
        if self._record is not None:
            self._record.append(self._text[self._recorded_to : self._at])
            self._recorded_to = 0
        self._text, self._at, self.ended = self._text[self._at :] + piece, 0, last

    @property
    def exhausted(self) -> bool:
        return self.ended and self._at == len(self._text)

    def start_recording(self) -> None:
        self._record, self._recorded_to = [], self._at

    def stop_recording(self) -> str:
        """Returns what was read since the recording started, or nothing if it has stopped before."""
        record, self._record = self._record, None
        return "" if record is None else "".join(record) + self._text[self._recorded_to : self._at]

    def peek(self) -> Reading[str]:
        """Returns the next character, or an empty string at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def accept(self, literal: str, *, or_cut_short: bool = False) -> Reading[bool]:
        """Reads `literal` if it comes next, or with `or_cut_short`, if the text ends within it."""
        while True:
            ahead = self._text[self._at : self._at + len(literal)]
            if not literal.startswith(ahead):
                return False
            if ahead == literal or (self.ended and or_cut_short):
                self._at += len(ahead)
                return True
            if self.ended:
                return False
            yield

    def accept_words(self, words: Iterable[str]) -> Reading[bool]:
        """Reads the words, with any blank space before each, as far as they are there."""
        for word in words:
            yield from self.skip()
            if not (yield from self.accept(word)):
                return False
        return True

    def skip(self, run: re.Pattern[str] = BLANK) -> Reading[str]:
        """Reads and returns a run of characters. `run` must match any number of one class."""
        parts = []
        while True:
            found = run.match(self._text, self._at)
            assert found
            parts.append(found[0])
            self._at = found.end()
            if self._at < len(self._text) or self.ended:
                return "".join(parts)
            yield

    def until(self, marks: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Passes on the text before the first mark, and returns that mark without reading it.

        It returns an empty string if the text ends first. No mark may be the beginning of another.
        """
        whole, whole_or_unfinished = _patterns(marks)
        while True:
            found = (whole if self.ended else whole_or_unfinished).search(self._text, self._at)
            self._pass_on(found.start() if found else len(self._text), sink)
            if found and found[0] in marks:
                return found[0]
            if self.ended:
                return ""
            yield

    def rest(self, sink: Sink) -> Reading[None]:
        while True:
            self._pass_on(len(self._text), sink)
            if self.ended:
                return
            yield

    def json(self, sink: Sink, depth: int = 0) -> Reading[bool]:
        """Passes on a JSON string, array or object, and returns whether it was whole.

        It only follows quotes and brackets. `depth` is the number of brackets that are open already.
        """
        if not depth and (yield from self.peek()) not in ('"', "[", "{"):
            return False
        quoted = False
        while True:
            pattern = _JSON_STRING_END if quoted else _JSON_STRUCTURE
            found = pattern.search(self._text, self._at)
            self._pass_on(found.end() if found else len(self._text), sink)
            if not found:
                if self.ended:
                    return False
                yield
            elif found[0] == "\\":
                escaped = yield from self.peek()
                self._pass_on(self._at + len(escaped), sink)
            else:
                quoted ^= found[0] == '"'
                depth += (found[0] in "[{") - (found[0] in "]}")
                if not (depth or quoted):
                    return True

    def _pass_on(self, end: int, sink: Sink) -> None:
        if end > self._at:
            sink(self._text[self._at : end])
            self._at = end


class Trimmer:
    """Passes text on, but holds blank space back until more text follows it."""

    __slots__ = ("_blank", "_sink")

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._blank: list[str] = []

    def add(self, text: str) -> None:
        shown = text.rstrip()
        if shown:
            self._sink(self.take_blank() + shown if self._blank else shown)
        if len(shown) < len(text):
            self._blank.append(text[len(shown) :])

    def take_blank(self) -> str:
        blank, self._blank = self._blank, []
        return "".join(blank)
