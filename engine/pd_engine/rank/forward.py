"""Runs a model over a step's sequences, by a graph where there is one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from pd_engine.models.model import Model
from pd_engine.rank.batch import SequenceTokens, lay_out
from pd_engine.rank.graphs import StepGraphs


@dataclass(frozen=True)
class Forward:
    model: Model
    blocks: Tensor
    graphs: StepGraphs | None

    def __call__(
        self, sequences: Sequence[SequenceTokens], inputs: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Sequences of one token must come first. `inputs` makes the model's from the token ids."""
        count = sum([len(sequence.tokens) for sequence in sequences])
        size = self.graphs.size_for(count, len(sequences)) if self.graphs else 0
        ids, batch = lay_out(sequences, self.blocks.shape[-2], self.model.device, size)
        if self.graphs and size:
            return self.graphs.forward(inputs(ids[:count]), batch)
        return self.model.forward(inputs(ids), batch, self.blocks)
