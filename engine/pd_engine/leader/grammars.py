"""Has each grammar compiled before a step needs it, so that a costly one pauses no other stream.

Grammars are compiled one at a time, in order of admission. So nothing is queued on the ranks for a
sequence that has since ended.
"""

from collections.abc import Collection

from pd_engine.leader.outbox import Outbox
from pd_engine.leader.sequence import Sequence
from pd_engine.protocol.commands import Compile

SPARE_GRAMMARS = 16
"""How many grammars the ranks keep while no sequence uses them, since clients repeat them."""


class GrammarCache:
    def __init__(self, outbox: Outbox) -> None:
        self.waiters: dict[Sequence, str] = {}
        """The admitted sequences that may not be scheduled yet, each with its grammar."""
        self._outbox = outbox
        self._compiled: dict[str, None] = {}
        """What the ranks have, the least recently asked for first."""
        self._compiling: str | None = None

    def require(self, sequence: Sequence) -> None:
        grammar = sequence.sampling.grammar
        if grammar in self._compiled:
            self._compiled[grammar] = self._compiled.pop(grammar)
        elif grammar is not None:
            self.waiters[sequence] = grammar

    def advance(self, admitted: Collection[Sequence]) -> None:
        self.waiters = {s: grammar for s, grammar in self.waiters.items() if s in admitted}
        if self._compiling is not None or not self.waiters:
            return
        used = {sequence.sampling.grammar for sequence in admitted}
        forgotten = [grammar for grammar in self._compiled if grammar not in used][:-SPARE_GRAMMARS]
        for grammar in forgotten:
            del self._compiled[grammar]
        self._compiling = next(iter(self.waiters.values()))
        self._outbox.commands.append(Compile(self._outbox.number(), self._compiling, forgotten))

    def compile_ended(self) -> None:
        compiled, self._compiling = self._compiling, None
        assert compiled is not None
        self._compiled[compiled] = None
        self.waiters = {s: grammar for s, grammar in self.waiters.items() if grammar != compiled}
