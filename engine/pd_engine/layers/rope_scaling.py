"""The ways to stretch RoPE over a longer context, by their `rope_type` in `config.json`.

Each one changes the frequencies, and may multiply the rotated queries and keys by a factor. None
depends on the batch or on a sequence's length, so a token's KV is the same wherever it is computed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pd_engine.checkpoint.options import Options

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Unscaled:
    """What a scaling is applied to."""

    rotated: int
    """How many of a head's features rotate, in pairs."""
    theta: float
    original_context: int
    """The positions that the model was first trained on."""
    max_positions: int


class Scaling:
    attention_factor = 1.0
    """It multiplies the cosines and the sines."""
    positions = 0
    """The context that the scaling provides, if it says so itself."""

    def frequencies(self, periods: Tensor) -> Tensor:
        """`periods` holds, for each pair of features, the positions that it takes to turn a radian.

        The operations keep the order that `transformers` gives them, because at a far position the
        last bit of a frequency shows in the angle.
        """
        return 1.0 / periods


@dataclass(frozen=True)
class LinearScaling(Scaling):
    """Position interpolation: every rotation gets slower by `factor`."""

    factor: float

    def frequencies(self, periods: Tensor) -> Tensor:
        return 1.0 / periods / self.factor


@dataclass(frozen=True)
class Llama3Scaling(Scaling):
    """Slow rotations get slower by `factor`, fast ones stay, and those between are blended."""

    factor: float
    low_frequency_factor: float
    high_frequency_factor: float
    original_context: int

    @classmethod
    def read(cls, rope: Options, unscaled: Unscaled) -> Llama3Scaling:
        names = "factor", "low_freq_factor", "high_freq_factor"
        factor, low, high = (rope.positive(name, float) for name in names)
        return cls(factor, low, high, unscaled.original_context)

    def frequencies(self, periods: Tensor) -> Tensor:
        frequencies = 1.0 / periods
        turns = self.original_context / (2 * math.pi / frequencies)
        band = self.high_frequency_factor - self.low_frequency_factor
        kept = ((turns - self.low_frequency_factor) / band).clamp(0, 1)
        return (1 - kept) * frequencies / self.factor + kept * frequencies


def yarn_sharpening(factor: float, weight: float) -> float:
    return 0.1 * weight * math.log(max(factor, 1)) + 1


@dataclass(frozen=True)
class YarnScaling(Scaling):
    """YaRN: the blend runs along a ramp from one pair to another, and attention is sharpened."""

    factor: float
    ramp: tuple[float, float]
    attention_factor: float
    positions: int

    @classmethod
    def read(cls, rope: Options, unscaled: Unscaled) -> YarnScaling:
        original, size = unscaled.original_context, unscaled.rotated
        stated = "factor" in rope.fields  # `null` asks for the ratio of the two contexts.
        factor = rope.positive(
            "factor", float, unscaled.max_positions / original if stated else None
        )
        if unscaled.theta <= 1:
            raise rope.refusal("rope_theta", "is invalid: YaRN needs it to be above 1")

        def pair_that_turns(name: str, default: float) -> float:
            """The pair that makes that many turns over the original context, as a fraction."""
            period = original / (rope.positive(name, float, default) * 2 * math.pi)
            return size * math.log(period) / (2 * math.log(unscaled.theta))

        first, last = pair_that_turns("beta_fast", 32.0), pair_that_turns("beta_slow", 1.0)
        if rope.get("truncate", bool, "truncate" not in rope.fields):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)

        def sharpening(weight: float) -> float:
            return yarn_sharpening(factor, weight)

        above, below = rope.get("mscale", float, 0.0), rope.get("mscale_all_dim", float, 0.0)
        usual = sharpening(above) / sharpening(below) if above and below else sharpening(1)
        ramp = first, last + 0.001 if first == last else last
        return cls(
            factor, ramp, rope.positive("attention_factor", float, usual), int(original * factor)
        )

    def frequencies(self, periods: Tensor) -> Tensor:
        first, last = self.ramp
        pairs = periods.new_tensor(range(len(periods)))
        kept = 1 - ((pairs - first) / (last - first)).clamp(0, 1)
        return 1.0 / (self.factor * periods) * (1 - kept) + 1.0 / periods * kept


@dataclass(frozen=True)
class LongScaling(Scaling):
    """LongRoPE: each pair has a factor of its own, from a list for short or for long contexts.

    `transformers` changes lists as a sequence passes the original context, and then computes its KV
    again. Here the served context chooses one list for all sequences, so that cached KV stays right.
    """

    key: str
    """The name of the list that was chosen."""
    factors: tuple[float, ...]
    attention_factor: float

    @classmethod
    def read(cls, rope: Options, unscaled: Unscaled, context: int) -> LongScaling:
        original, pairs = unscaled.original_context, unscaled.rotated // 2
        if original < 2:
            reason = "is invalid: it must be above 1"
            raise rope.refusal("original_max_position_embeddings", reason)
        # Some models that bring their own code scale attention by these, and `transformers` does not.
        rope.only("short_mscale")
        rope.only("long_mscale")
        lists = {name: rope.get(name, list[float]) for name in ("short_factor", "long_factor")}
        for name, factors in lists.items():
            if len(factors) != pairs or min(factors) <= 0:
                raise rope.refusal(name, f"is invalid: it must be {pairs} numbers above 0")
        stretch = rope.positive("factor", float, unscaled.max_positions / original)
        usual = math.sqrt(1 + math.log(max(stretch, 1)) / math.log(original))
        key = "long_factor" if context > original else "short_factor"
        return cls(key, tuple(lists[key]), rope.positive("attention_factor", float, usual))

    def frequencies(self, periods: Tensor) -> Tensor:
        return 1.0 / (periods.new_tensor(self.factors) * periods)
