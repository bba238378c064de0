"""Finds stop strings in text that arrives in pieces, and never lets part of one through."""

from collections.abc import Sequence


def undecided_from(text: str, markers: Sequence[str]) -> int:
    """Returns where the longest end of `text` begins that could still grow into one of `markers`."""
    earliest = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1), earliest)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, earliest)
        if at >= 0:
            earliest = at
    return earliest


class StopScanner:
    __slots__ = ("_held", "_keep", "_stops", "matched")

    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        self._stops = stops
        self._keep = keep
        self._held = ""
        self.matched: str | None = None

    def feed(self, piece: str, *, may_stop: bool = True) -> tuple[str, bool]:
        """Returns the text that is now safe to show, and whether a stop string has ended the answer.

        A stop string that is completed while `may_stop` is false is ordinary text.
        """
        seen, text = len(self._held), self._held + piece
        if may_stop:
            matches = [
                (at, at + len(stop))
                for stop in self._stops
                if (at := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
            ]
            if matches:
                start, end = min(matches)
                self._held, self.matched = "", text[start:end]
                return text[: end if self._keep else start], True
        cut = undecided_from(text, self._stops)
        self._held = text[cut:]
        return text[:cut], False

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
