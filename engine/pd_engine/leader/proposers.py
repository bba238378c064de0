"""Where one sequence's proposed tokens come from, and how often they have been right."""

from array import array

SHORTEST_MATCH, LONGEST_MATCH = 2, 4
"""How many of a sequence's last tokens an n-gram lookup searches for."""
_PRIOR_HITS, _PRIOR_TRIES = 1.5, 3


class Record:
    """Evidence fades with each token, so a sequence whose proposals failed is tried again later."""

    def __init__(self, memory_tokens: int) -> None:
        self._kept = 1 - 1 / memory_tokens
        self._hits = self._tries = 0.0

    @property
    def chance(self) -> float:
        """That a proposed token is right, if those before it were."""
        return (self._hits + _PRIOR_HITS) / (self._tries + _PRIOR_TRIES)

    def count(self, right: bool | None) -> None:
        """Call it for each generated token, with None if nothing was proposed in its place."""
        self._hits = self._hits * self._kept + bool(right)
        self._tries = self._tries * self._kept + (right is not None)


class NgramProposer:
    """Proposes what followed the latest earlier occurrence of the sequence's last tokens.

    It needs no step to learn whether it was right, so its record is current while it is backed off.
    """

    def __init__(self, tokens: list[int]) -> None:
        """`tokens` is the sequence's own list, which grows."""
        self.record = Record(memory_tokens=20)
        self._tokens = tokens
        self._text = bytearray(array("I", tokens))
        self._source = self._search()
        """The position of the token that it expects to come again next."""

    def proposals(self, count: int) -> list[int]:
        self._catch_up()
        if self._source is None:
            return []
        period = self._tokens[self._source : self._source + count]
        return (period * count)[:count]

    def _catch_up(self) -> None:
        new = self._tokens[len(self._text) // 4 :]
        for token in new:
            right = None if self._source is None else self._tokens[self._source] == token
            self.record.count(right)
            self._source = self._source + 1 if self._source is not None and right else None
        self._text += array("I", new)
        if new and self._source is None:
            self._source = self._search()

    def _search(self) -> int | None:
        """A longer match lies no later than a shorter one, so all lengths take one pass together."""
        text, source = self._text, None
        end = len(text) - 4
        for size in range(4 * SHORTEST_MATCH, 4 * LONGEST_MATCH + 1, 4):
            start = text.rfind(text[-size:], 0, end)
            if start < 0 or start % 4:
                break
            end = start + size
            source = end // 4
        return source


class DraftProposer:
    """Holds what the draft model proposed at the end of the sequence's last step."""

    def __init__(self) -> None:
        self.record = Record(memory_tokens=100)
        self._drafted: list[int] = []

    def proposals(self, count: int) -> list[int]:
        return self._drafted[:count]

    def step_ended(self, proposed: int, accepted: int, drafted: list[int]) -> None:
        for _ in range(accepted):
            self.record.count(True)
        self.record.count(False if accepted < proposed else None)
        self._drafted = drafted


Proposer = NgramProposer | DraftProposer
