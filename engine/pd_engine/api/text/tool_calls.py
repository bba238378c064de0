"""Picks tool calls out of an answer's text as it arrives.

Every format writes a call as `{"name": ..., "arguments": {...}}`. Hermes and Qwen put it between
`<tool_call>` tags, anywhere in the text. Llama 3 calls the second key `parameters`, and begins the
answer with it, as our grammars do. What turns out not to be a call of a known tool is content.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from pd_engine.api.text.stops import undecided_from

OPENING_TAG = "<tool_call>"
CLOSING_TAG = "</tool_call>"

_KEYS = {"type", "id", "arguments", "parameters"}
_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


@dataclass(frozen=True, slots=True)
class Calling:
    """Which calls to look for."""

    names: frozenset[str]
    tagged: bool
    parallel: bool


@dataclass(slots=True)
class CallPart:
    index: int
    name: str | None
    """In a call's first part only."""
    arguments: str


class _Depth:
    """How deep in a JSON value the characters so far have led."""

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


class CallParser:
    """Reads a character at a time, so its result cannot depend on where tokens end.

    Each state is a method. `_held` is text whose meaning is not yet known.
    """

    def __init__(self, calling: Calling) -> None:
        self.calls = 0
        self._calling = calling
        self._state: Callable[[str], None] = self._text if calling.tagged else self._before_call
        self._held = ""
        self._object = ""
        self._json = _Depth()
        self._wanted = True
        self._content: list[str] = []
        self._parts: list[CallPart] = []

    def feed(self, text: str, *, last: bool) -> tuple[str, list[CallPart]]:
        for character in text:
            self._state(character)
        if last:
            unread = self._held + self._object
            if not (self.calls and CLOSING_TAG.startswith(unread.strip("; \t\r\n"))):
                self._content.append(unread)
        content, parts = "".join(self._content), self._parts
        self._content, self._parts = [], []
        return content, parts

    def _text(self, character: str) -> None:
        if not self._calling.tagged:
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
        elif character.isspace() or (character == ";" and self.calls):
            self._held += character
        else:
            self._not_a_call()
            self._text(character)

    def _head(self, character: str) -> None:
        self._object += character
        change = self._json.step(character)
        if change > 0 and self._json.depth == 2 and (head := _HEAD.fullmatch(self._object)):
            if (name := _parsed(head[1])) in self._calling.names:
                self._begin_call(str(name), "{")
                self._state = self._arguments
        elif self._json.depth == 0:
            self._whole_object()

    def _whole_object(self) -> None:
        """A call with its keys in another order, or without arguments, is known only at its end."""
        match _parsed(self._object):
            case {"name": str(name), **rest} if name in self._calling.names and set(rest) <= _KEYS:
                arguments = rest.get("arguments", rest.get("parameters")) or {}
                if not isinstance(arguments, str):
                    arguments = json.dumps(arguments, ensure_ascii=False)
                self._begin_call(name, arguments)
                self._end_call()
            case _:
                self._not_a_call()

    def _arguments(self, character: str) -> None:
        self._json.step(character)
        if self._wanted:
            if not self._parts:
                self._parts.append(CallPart(self.calls - 1, None, ""))
            self._parts[-1].arguments += character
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
        self._wanted = self._calling.parallel or not self.calls
        if self._wanted:
            self._parts.append(CallPart(self.calls, name, arguments))
            self.calls += 1

    def _end_call(self) -> None:
        self._state = self._closing_tag if self._calling.tagged else self._before_call

    def _not_a_call(self) -> None:
        self._content.append(self._held + self._object)
        self._held = self._object = ""
        self._state = self._text


def _parsed(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None
