"""Picks tool calls out of an answer's text as it arrives, in any of the formats of formats.py.

Text that turns out not to be a call of a listed function stays in the answer.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from pd_engine.api.events import TextEvent, ToolCallEvent
from pd_engine.api.text.argument_types import ArgumentType
from pd_engine.api.text.formats import ArgumentTags, ToolFormat, as_json, words
from pd_engine.api.text.reader import Reader, Reading, Trimmer

_ARGUMENT_KEYS = ("arguments", "parameters")
_KEYS = ("type", "id", "name", *_ARGUMENT_KEYS)
_OPENED_BY = {'"': "string", "[": "array", "{": "object"}


@dataclass(frozen=True, slots=True)
class ExpectedCalls:
    """Which calls to look for."""

    format: ToolFormat
    functions: Mapping[str, Mapping[str, ArgumentType]]
    """By name. The types of the arguments are given only if the format needs them."""
    parallel: bool = True
    after_text: bool = True
    """If false, calls can only begin the answer, as when any other answer is JSON."""
    other_format: ToolFormat | None = None
    """Calls that begin the answer may also be in this format."""


class ToolCallParser:
    def __init__(self, expected: ExpectedCalls) -> None:
        self.count = 0
        """How many calls have been reported."""
        self.is_in_arguments = False
        """Whether the latest reported call would be incomplete if the answer ended here."""
        self._expected = expected
        self._format = expected.format
        self._reader = Reader()
        self._text = Trimmer(self._add_text)
        """Blank space before a call belongs to the call."""
        self._reporting = True
        self._events: list[TextEvent | ToolCallEvent] = []
        self._parser = self._answer()

    def feed(self, text: str, *, last: bool) -> list[TextEvent | ToolCallEvent]:
        """Returns the text and the calls that are now certain. `last` ends the answer."""
        self._reader.add(text, last=last)
        next(self._parser, None)
        events, self._events = self._events, []
        return events

    def _answer(self) -> Reading[None]:
        reader, triggers = self._reader, self._format.triggers
        if self._expected.other_format:
            self._format = self._expected.other_format
            yield from self._calls()
            self._format = self._expected.format
        if triggers and self._expected.after_text:
            while trigger := (yield from reader.until(triggers, self._text.add)):
                yield from self._calls(trigger)
        else:
            yield from self._calls()
            yield from reader.rest(self._text.add)
        if (blank := self._text.take_blank()) and not self.count:
            self._add_text(blank)

    def _calls(self, trigger: str = "") -> Reading[None]:
        """Reads calls for as long as they follow each other. What else it reads becomes text."""
        reader, format = self._reader, self._format
        reader.start_recording()
        expected = words(format.opening + format.head)
        if trigger:
            expected = (trigger, *expected[1:])
        while (yield from reader.accept_words(expected)) and (yield from self._call()):
            for word in words(format.tail):
                yield from reader.skip()
                yield from reader.accept(word, or_cut_short=True)
            blank = yield from reader.skip()
            if (separator := format.separator.strip()) and (yield from reader.accept(separator)):
                blank = yield from reader.skip()
            if format.closing and (yield from reader.accept(format.closing, or_cut_short=True)):
                return
            self._text.add(blank)
            reader.start_recording()
            expected = words(format.head)
        self._text.add(reader.stop_recording())

    def _call(self) -> Reading[bool]:
        reader, format = self._reader, self._format
        yield from reader.skip()
        if not format.neck:
            return (yield from self._object())
        neck, parts = words(format.neck), list[str]()
        next_words = words(format.neck + (format.tags.opening if format.tags else ""))[:1]
        ends = {"\n", format.trigger, *next_words, *words(format.tail)[:1]}
        if not (yield from reader.until(tuple(sorted(ends)), parts.append)):
            return False
        name = "".join(parts).strip()
        if format.id_mark and name not in self._expected.functions:
            name = name.rpartition(format.id_mark)[0]
        if name not in self._expected.functions or not (yield from reader.accept_words(neck)):
            return False
        yield from reader.skip()
        if format.tags:
            self._begin_call(name)
            yield from self._tagged_arguments(format.tags, self._expected.functions[name])
        elif (yield from reader.peek()) == "{":
            self._begin_call(name)
            yield from reader.json(self._add_arguments)
        else:
            return False
        self.is_in_arguments = False
        return True

    def _object(self) -> Reading[bool]:
        """Reads `{"name": ..., "arguments": {...}}`. In that order, the arguments are streamed."""
        reader = self._reader
        members: dict[object, str] = {}
        name = ""
        more = yield from reader.accept("{")
        while more:
            key = _parsed((yield from self._value()))
            if key not in _KEYS or not (yield from reader.accept_words([":"])):
                return False
            yield from reader.skip()
            if name and key in _ARGUMENT_KEYS and (yield from reader.peek()) == "{":
                self._begin_call(name)
                yield from reader.json(self._add_arguments)
                self.is_in_arguments = False
                if (yield from reader.accept_words([","])):
                    yield from reader.json(len, depth=1)
                else:
                    yield from reader.accept("}")
                return True
            members[key] = yield from self._value()
            if key == "name":
                given = _parsed(members[key])
                if not (isinstance(given, str) and given in self._expected.functions):
                    return False
                name = given
            more = yield from reader.accept_words([","])
        if not (name and (yield from reader.accept("}"))):
            return False
        written = members.get("arguments", members.get("parameters", "null"))
        match _parsed(written):
            case dict():
                arguments = written
            case str(text) if isinstance(_parsed(text), dict):
                arguments = text
            case _ if written in ("null", '""'):
                arguments = "{}"
            case _:
                return False
        self._begin_call(name)
        self._add_arguments(arguments)
        self.is_in_arguments = False
        return True

    def _value(self) -> Reading[str]:
        yield from self._reader.skip()
        if (yield from self._reader.accept("null")):
            return "null"
        parts: list[str] = []
        yield from self._reader.json(parts.append)
        return "".join(parts)

    def _tagged_arguments(
        self, tags: ArgumentTags, types: Mapping[str, ArgumentType]
    ) -> Reading[None]:
        """Rewrites the arguments as JSON. If the answer ends among them, so does the JSON."""
        reader, add = self._reader, self._add_arguments
        middle, comma = words(tags.middle), ""
        add("{")
        while (yield from reader.accept_words(words(tags.opening))):
            parts: list[str] = []
            yield from reader.until(middle[:1], parts.append)
            if not (yield from reader.accept_words(middle)):
                break
            if tags.middle.endswith("\n"):
                yield from reader.accept("\n")
            name = "".join(parts).strip()
            add(f"{comma}{as_json(name)}: ")
            if not (yield from self._tagged_value(tags, types.get(name, ArgumentType()))):
                return
            comma = ", "
        if not reader.exhausted:
            add("}")

    def _tagged_value(self, tags: ArgumentTags, kind: ArgumentType) -> Reading[bool]:
        reader, add = self._reader, self._add_arguments
        ends = (tags.closing.rstrip(), tags.closing.strip())
        if kind.free and kind.types == {"string"}:
            add('"')
            end = yield from reader.until(ends, lambda text: add(as_json(text)[1:-1]))
            add('"' if end else "")
        else:
            parts: list[str] = []
            if (
                not (kind.free or kind.choices)
                and _OPENED_BY.get((yield from reader.peek())) in kind.types
            ):
                yield from reader.json(parts.append)  # Its strings may hold the closing tag.
            end = yield from reader.until(ends, parts.append)
            add(kind.to_json("".join(parts)) if end else "")
        yield from reader.accept(end)
        return bool(end)

    def _begin_call(self, name: str) -> None:
        self._reader.stop_recording()
        self._text.take_blank()
        self._reporting = self._expected.parallel or not self.count
        if self._reporting:
            self._events.append(ToolCallEvent(self.count, name, ""))
            self.count += 1
            self.is_in_arguments = True

    def _add_arguments(self, text: str) -> None:
        if not (self._reporting and text):
            return
        if self._events and isinstance(latest := self._events[-1], ToolCallEvent):
            latest.arguments += text
        else:
            self._events.append(ToolCallEvent(self.count - 1, None, text))

    def _add_text(self, text: str) -> None:
        if self._events and isinstance(latest := self._events[-1], TextEvent):
            latest.text += text
        else:
            self._events.append(TextEvent(text))


def _parsed(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None
