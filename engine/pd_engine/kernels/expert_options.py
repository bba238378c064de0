"""How a mixture of experts chooses and computes. Layers state it, so this file imports no torch."""

from dataclasses import dataclass
from enum import IntEnum

MAX_EXPERTS = 1024
"""The native kernels keep tables of this size on the stack. `csrc/kernels.h` has it too."""
MAX_CHOSEN = 64
"""A step's activations grow with the experts that each token chooses."""


class Scoring(IntEnum):
    SOFTMAX = 0
    SIGMOID = 1


@dataclass(frozen=True, kw_only=True)
class Routing:
    """A token takes the `chosen` experts of the highest rank, each weighted by its score.

    An expert's rank is its logit or, where the router has a selection bias, its score plus that
    bias. Of equal ranks, the lower number wins.
    """

    experts: int
    chosen: int
    scoring: Scoring = Scoring.SOFTMAX
    normalized: bool = False
    """The chosen scores are divided by their sum."""
    scale: float = 1
    """It multiplies the weights last."""
    groups: int = 1
    """Consecutive experts form this many groups of one size."""
    chosen_groups: int = 1
    """Only experts of the best groups can be chosen."""
    group_leaders: int = 1
    """A group's rank is the sum of this many of its highest ranks, which is 1 or 2."""

    def __post_init__(self) -> None:
        """The kernels rely on these bounds. A config that breaks one has been refused by then."""
        size, uneven = divmod(self.experts, self.groups)
        assert not uneven and 0 < self.chosen_groups <= self.groups <= self.experts <= MAX_EXPERTS
        assert 0 < self.chosen <= min(MAX_CHOSEN, size * self.chosen_groups)
        assert 0 < self.group_leaders <= min(2, size)


@dataclass(frozen=True, kw_only=True)
class Gating:
    """An expert computes `down(gate * sigmoid(sharpness * gate) * (up + offset))`."""

    sharpness: float = 1
    offset: float = 0
    limit: float = float("inf")
    """First, `gate` is clamped to this from above, and `up` from both sides."""
    weighs_inputs: bool = False
    """The router's weight multiplies `gate` and `up` before all that, and not the expert's result."""


SWIGLU = Gating()
