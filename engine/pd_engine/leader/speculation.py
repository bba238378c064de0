"""Decides how many tokens to propose for each sequence, so that a step gives the most a second.

A proposal is accepted exactly when it is the token that the model draws there. So nothing that is
decided here can change an answer, only how soon it comes.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Literal

from pd_engine.leader.proposers import DraftProposer, NgramProposer, Proposer
from pd_engine.leader.sequence import Sequence
from pd_engine.leader.step_costs import StepCosts
from pd_engine.protocol.commands import Slice, StepEnded
from pd_engine.settings import MAX_SPECULATING

LEAST_GAIN = 1.05
"""Speculation ends the overlap of steps, so it must promise this much more than a plain step."""


class Speculation:
    def __init__(self, method: Literal["Ngram", "Draft"], max_tokens: int) -> None:
        self.drafts = method == "Draft"
        self.accepted_tokens = self.rejected_tokens = 0
        self._max_tokens = max_tokens
        self._steps = StepCosts()
        """By the tokens in a step that has no prompt."""
        self._rounds = StepCosts()
        """By the sequences for which the draft model makes one token each."""

    def lengths(self, decoding: list[Sequence], spare_tokens: int) -> Mapping[Sequence, int]:
        """How many proposals pay for each sequence, if a step has only these.

        A sequence's n-th proposal is worth the chance that all n are right. The most valuable are
        taken, up to the number that gives the most tokens a second.
        """
        step_seconds, round_seconds = self._steps.curve(), self._rounds.curve()
        batch = len(decoding)
        if batch > MAX_SPECULATING or not step_seconds(batch):
            return {}
        offers = []
        for sequence in decoding:
            proposer = self._proposer(sequence)
            most = min(self._max_tokens, sequence.max_length - len(sequence.tokens) - 1)
            count = most if self.drafts else len(proposer.proposals(max(most, 0)))
            offers += [(proposer.record.chance**n, n, sequence) for n in range(1, count + 1)]
        offers.sort(key=lambda offer: (-offer[0], offer[1]))

        tokens, rounds, taking_part = float(batch), 0, set()
        best_rate, best = LEAST_GAIN * batch / step_seconds(batch), 0
        for taken, (worth, place, sequence) in enumerate(offers[:spare_tokens], 1):
            tokens, rounds = tokens + worth, max(rounds, place)
            taking_part.add(sequence)
            seconds = step_seconds(batch + taken) + rounds * round_seconds(len(taking_part))
            if tokens > best_rate * seconds:
                best_rate, best = tokens / seconds, taken
        best = min(best, max(0, step_seconds.reach - batch))
        return Counter(sequence for _, _, sequence in offers[:best])

    def proposals(self, sequence: Sequence, count: int) -> list[int]:
        """At most `count` tokens that may follow the sequence's last."""
        return self._proposer(sequence).proposals(count)

    def slice_ended(self, sequence: Sequence, piece: Slice, report: StepEnded) -> None:
        proposed, accepted = len(piece.proposals), len(report.accepted.get(piece.sequence, ()))
        self.accepted_tokens += accepted
        self.rejected_tokens += proposed - accepted
        if isinstance(sequence.proposer, DraftProposer):
            drafted = report.drafted.get(piece.sequence, [])
            sequence.proposer.step_ended(proposed, accepted, drafted)

    def decode_step_ended(self, slices: list[Slice], report: StepEnded) -> None:
        """`report` is the sampling rank's, for a step that had no prompt."""
        self._steps.tick()
        self._rounds.tick()
        if len(slices) <= MAX_SPECULATING:
            tokens = len(slices) + sum(len(piece.proposals) for piece in slices)
            self._steps.count(tokens, report.seconds - report.draft_seconds)
        if rounds := max(map(len, report.drafted.values()), default=0):
            self._rounds.count(len(report.drafted), report.draft_seconds / rounds)

    def _proposer(self, sequence: Sequence) -> Proposer:
        if sequence.proposer is None:
            sequence.proposer = DraftProposer() if self.drafts else NgramProposer(sequence.tokens)
        return sequence.proposer
