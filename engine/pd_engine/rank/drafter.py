"""Runs the draft model, which the sampling rank holds whole.

Its KV lies in the same blocks as the model's. So when a step ends, the draft must have computed all
that the leader may now publish or export: every whole block, and every token that the sequence came
with. It may lag behind on the rest, which makes it cheap while it proposes nothing.
"""

import itertools
from array import array
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from torch import Tensor, inf

from pd_engine.kernels.streams import upload
from pd_engine.protocol.commands import Slice
from pd_engine.protocol.sampling import SequenceData
from pd_engine.rank.batch import SequenceTokens
from pd_engine.rank.forward import Forward
from pd_engine.rank.sampling.sampler import Sampled
from pd_engine.rank.sampling.state import SamplingState

MOST_LAG = 16
"""It bounds the tokens that catching up adds to a step."""


@dataclass(slots=True)
class _Followed:
    tokens: list[int]
    admitted: int
    """How many of them it came with."""
    block_table: "array[int]"
    computed: int
    """The leading tokens whose KV the draft has."""

    def lacking(self, end: int) -> SequenceTokens:
        start, self.computed = self.computed, end
        return SequenceTokens(start, self.tokens[start:end], self.block_table)


class Drafter:
    def __init__(self, forward: Forward, vocab_size: int) -> None:
        """`vocab_size` is the model's. With one tokenizer, two models may still pad it differently."""
        self._forward, self._vocab_size = forward, vocab_size
        self._sequences: dict[int, _Followed] = {}

    def admit(self, first: Slice, data: SequenceData, block_table: "array[int]") -> None:
        tokens = data.prompt + data.generated
        self._sequences[first.sequence] = _Followed(tokens, len(tokens), block_table, first.start)

    def retire(self, number: int) -> None:
        self._sequences.pop(number, None)

    def extend(self, number: int, tokens: list[int]) -> None:
        self._sequences[number].tokens += tokens

    def follow(self, slices: list[Slice]) -> None:
        """Queues what must be computed beside these slices, and does not wait for it."""
        due, block_size = [], self._forward.blocks.shape[-2]
        for piece in slices:
            sequence, end = self._sequences[piece.sequence], piece.start + (len(piece.tokens) or 1)
            lag = end - sequence.computed
            if lag and (end <= sequence.admitted or end % block_size == 0 or lag >= MOST_LAG):
                due.append(sequence.lacking(end))
        if due:
            self._last_hidden(due)

    def propose(
        self, slices: list[Slice], states: Mapping[int, SamplingState]
    ) -> dict[int, list[int]]:
        """Once these slices are verified, catches up with them and drafts what each asks for.

        It draws with the model's own noise, penalties and grammar, so the two agree when they can.
        """
        drafting, rows = [piece for piece in slices if piece.draft], dict(states)
        drafted: dict[int, list[int]] = {piece.sequence: [] for piece in drafting}
        feeds = []
        for piece in sorted(slices, key=lambda piece: not piece.draft):
            sequence = self._sequences[piece.sequence]
            # The newest token has a place in the blocks only if the leader asked for a draft.
            if (end := len(sequence.tokens) - (not piece.draft)) > sequence.computed:
                feeds.append(sequence.lacking(end))
        while feeds:
            hidden = self._last_hidden(feeds)[: len(drafting)]
            if not drafting:
                break
            tokens = self._draw(hidden, [rows[piece.sequence] for piece in drafting])
            for piece, token in zip(drafting, tokens, strict=True):
                drafted[piece.sequence].append(token)
            drafting = [piece for piece in drafting if len(drafted[piece.sequence]) < piece.draft]
            feeds = []
            for number in (piece.sequence for piece in drafting):
                sequence, guesses = self._sequences[number], drafted[number]
                position = len(sequence.tokens) + len(guesses) - 1
                feeds.append(SequenceTokens(position, guesses[-1:], sequence.block_table))
                rows[number] = rows[number].after(guesses[-1])
        return drafted

    def _last_hidden(self, sequences: list[SequenceTokens]) -> Tensor:
        """Computes the sequences, and returns a row for each one's last token."""
        order = sorted(range(len(sequences)), key=lambda i: len(sequences[i].tokens) > 1)
        last_token = self._forward.model.config.vocab_size - 1
        hidden = self._forward([sequences[i] for i in order], lambda ids: ids.clamp(max=last_token))
        if len(hidden) == len(sequences):
            return hidden
        rows = np.empty(len(order), np.int64)
        rows[order] = list(itertools.accumulate(len(sequences[i].tokens) for i in order))
        return hidden.index_select(0, upload(rows - 1, hidden.device))

    def _draw(self, hidden: Tensor, states: list[SamplingState]) -> list[int]:
        model = self._forward.model
        logits = model.logits(hidden)
        if logits.shape[1] != self._vocab_size:
            logits = F.pad(logits, (0, self._vocab_size - logits.shape[1]), value=-inf)
        return Sampled(logits, states, model.kernels).tokens.tolist()
