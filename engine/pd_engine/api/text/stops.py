"""Finds stop strings in text that arrives in pieces, and never lets part of one through.

A character costs two binary searches on average, whatever the stop strings are. An automaton would
be no faster in Python, and would take megabytes for the longest stop strings that a request may have.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache


class _Stops:
    def __init__(self, stops: tuple[str, ...]) -> None:
        self._forwards = sorted(stops)
        # A stop that ends with another adds nothing here. Without those, the only one that can
        # begin a reversed text is the one that sorts just before it.
        self._backwards: list[str] = []
        for backwards in sorted(stop[::-1] for stop in stops):
            if not (self._backwards and backwards.startswith(self._backwards[-1])):
                self._backwards.append(backwards)
        self._first_characters = {stop[0] for stop in stops}
        self._last_characters = {stop[-1] for stop in stops}
        self._longest = max(map(len, stops), default=0)

    def any_ends_after(self, text: str, seen: int) -> bool:
        for end in range(seen + 1, len(text) + 1):
            if text[end - 1] in self._last_characters:
                backwards = text[max(0, end - self._longest) : end][::-1]
                place = bisect_right(self._backwards, backwards)
                if place and backwards.startswith(self._backwards[place - 1]):
                    return True
        return False

    def first_match(self, text: str, seen: int) -> tuple[int, str]:
        """The stop that begins first of those that end after `seen`, and where it begins."""
        found = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._forwards)
        return min(match for match in found if match[0] >= 0)

    def undecided_from(self, text: str) -> int:
        """Where the longest end of `text` begins that could still grow into a stop."""
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            if text[start] in self._first_characters:
                rest = text[start:]
                place = bisect_right(self._forwards, rest)
                if place < len(self._forwards) and self._forwards[place].startswith(rest):
                    return start
        return len(text)


_sorted_once = lru_cache(maxsize=1)(_Stops)
"""The scanners of a request's choices are made one after another, and share the result."""


class StopScanner:
    __slots__ = ("_held", "_keep", "_stops", "matched")

    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        self.matched: str | None = None
        """The stop string that ended the answer."""
        self._stops = _sorted_once(tuple(filter(None, stops)))
        self._keep = keep
        self._held = ""

    def feed(self, piece: str, *, may_stop: bool = True) -> tuple[str, bool]:
        """Returns the text that is now safe to show, and whether a stop string has ended the answer.

        A stop string that is completed while `may_stop` is false is ordinary text.
        """
        seen, text = len(self._held), self._held + piece
        if may_stop and self._stops.any_ends_after(text, seen):
            start, self.matched = self._stops.first_match(text, seen)
            self._held = ""
            return text[: start + len(self.matched) if self._keep else start], True
        cut = self._stops.undecided_from(text)
        self._held = text[cut:]
        return text[:cut], False

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
