"""Picks tool calls out of an answer's text as it arrives.

Every format writes a call as `{"name": ..., "arguments": {...}}`. Hermes and Qwen put it between
`<tool_call>` tags, anywhere in the text. Llama 3 names the second key `parameters`, and uses no
tags: the answer begins with the call, as it does under our grammars. Text that turns out not to be
a call of a known tool is ordinary content.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from pd_engine.api.events import ToolCallEvent
from pd_engine.api.text.stops import undecided_from

OPENING_TAG = "<tool_call>"
CLOSING_TAG = "</tool_call>"

_KEYS = {"type", "id", "arguments", "parameters"}
_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


@dataclass(frozen=True, slots=True)
class ExpectedCalls:
    """Which calls to look for."""

    names: frozenset[str]
    tagged: bool
    """Whether calls stand between `<tool_call>` tags, rather than at the start of the answer."""
    parallel: bool


class _JsonDepth:
    """Tracks how deeply nested a JSON value is, one character at a time."""

    def __init__(self) -> None:
        self.depth = 0
        self._quoted = self._escaped = False

    def step(self, character: str) -> int:
        """Returns the change in depth."""
        change = 0
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._quoted = not self._quoted
        elif self._quoted:
            self._escaped = character == "\\"
        else:
            change = (character in "{[") - (character in "}]")
        self.depth += change
        return change


class ToolCallParser:
    """Reads a character at a time, so its result cannot depend on where tokens end.

    Each state is a method. `_held` is text that may yet turn out to belong to a call, and `_object`
    is the beginning of a JSON object that may turn out to be one.
    """

    def __init__(self, expected: ExpectedCalls) -> None:
        self.count = 0
        """How many calls have been reported."""
        self._expected = expected
        self._state: Callable[[str], None] = self._text if expected.tagged else self._before_call
        self._held = ""
        self._object = ""
        self._json = _JsonDepth()
        self._reporting = True
        self._content: list[str] = []
        self._events: list[ToolCallEvent] = []

    def feed(self, text: str, *, last: bool) -> tuple[str, list[ToolCallEvent]]:
        """Returns the content and the calls that are now certain. `last` ends the answer."""
        for character in text:
            self._state(character)
        if last:
            unread = self._held + self._object
            if not (self.count and CLOSING_TAG.startswith(unread.strip("; \t\r\n"))):
                self._content.append(unread)
        content, events = "".join(self._content), self._events
        self._content, self._events = [], []
        return content, events

    def _text(self, character: str) -> None:
        if not self._expected.tagged:
            self._content.append(character)
            return
        self._held += character
        if self._held.endswith(OPENING_TAG):
            self._state = self._before_call
        elif not (character.isspace() and self._held[-2:].isspace()):
            # Blank space before a call belongs to the call.
            shown = self._held[: undecided_from(self._held, [OPENING_TAG])].rstrip()
            self._content.append(shown)
            self._held = self._held[len(shown) :]

    def _before_call(self, character: str) -> None:
        if character == "{":
            self._state = self._head
            self._head(character)
        elif character.isspace() or (character == ";" and self.count):
            self._held += character
        else:
            self._not_a_call()
            self._text(character)

    def _head(self, character: str) -> None:
        self._object += character
        change = self._json.step(character)
        if change > 0 and self._json.depth == 2 and (head := _HEAD.fullmatch(self._object)):
            if (name := _parsed(head[1])) in self._expected.names:
                self._begin_call(str(name), "{")
                self._state = self._arguments
        elif self._json.depth == 0:
            self._whole_object()

    def _whole_object(self) -> None:
        """A call with its keys in another order, or without arguments, is known only at its end."""
        match _parsed(self._object):
            case {"name": str(name), **rest} if name in self._expected.names and set(rest) <= _KEYS:
                arguments = rest.get("arguments", rest.get("parameters")) or {}
                if not isinstance(arguments, str):
                    arguments = json.dumps(arguments, ensure_ascii=False)
                self._begin_call(name, arguments)
                self._end_call()
            case _:
                self._not_a_call()

    def _arguments(self, character: str) -> None:
        self._json.step(character)
        if self._reporting:
            if not self._events:
                self._events.append(ToolCallEvent(self.count - 1, None, ""))
            self._events[-1].arguments += character
        if self._json.depth == 1:
            self._state = self._tail

    def _tail(self, character: str) -> None:
        self._json.step(character)
        if self._json.depth == 0:
            self._end_call()

    def _closing_tag(self, character: str) -> None:
        tag = (self._held + character).lstrip()
        if tag == CLOSING_TAG:
            self._held, self._state = "", self._text
        elif CLOSING_TAG.startswith(tag):
            self._held += character
        else:
            self._state = self._text
            self._text(character)

    def _begin_call(self, name: str, arguments: str) -> None:
        self._held = self._object = ""
        self._reporting = self._expected.parallel or not self.count
        if self._reporting:
            self._events.append(ToolCallEvent(self.count, name, arguments))
            self.count += 1

    def _end_call(self) -> None:
        self._state = self._closing_tag if self._expected.tagged else self._before_call

    def _not_a_call(self) -> None:
        self._content.append(self._held + self._object)
        self._held = self._object = ""
        self._state = self._text


def _parsed(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None
