"""Rotary position embedding (RoPE): its options in `config.json`, its table and its layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pd_engine.checkpoint.options import Options, load_failed
from pd_engine.layers.layer import Layer, StepContext
from pd_engine.layers.rope_scaling import (
    LinearScaling,
    Llama3Scaling,
    LongScaling,
    Scaling,
    Unscaled,
    YarnScaling,
)

if TYPE_CHECKING:
    from torch import Tensor

    from pd_engine.layers.loader import Loader


ROPE_TYPES = {name: name for name in ("default", "linear", "llama3", "longrope", "yarn")}
"""What each `rope_type` means, unless a family gives the names other meanings."""


@dataclass(frozen=True)
class Rope:
    """The kernels rotate each feature of a head's first half with the same one of its second half.

    Where only a head's leading features rotate, queries and keys are loaded in `feature_order`, and
    the table turns the other pairs by nothing. Their dot product is the same in any order.
    """

    head_size: int
    rotated: int
    theta: float
    scaling: Scaling | None

    @property
    def feature_order(self) -> list[range]:
        rotated, size = self.rotated, self.head_size
        half, middle = rotated // 2, (rotated + size) // 2
        return [range(half), range(rotated, middle), range(half, rotated), range(middle, size)]

    def table(self, positions: int) -> Tensor:
        """Float32 `[positions, head size]`: cosines, then sines.

        The angles are rounded to float32, as they were in training.
        """
        import torch

        scaling = self.scaling or Scaling()
        exponents = torch.arange(0, self.rotated, 2, dtype=torch.float32) / self.rotated
        frequencies = scaling.frequencies(self.theta**exponents)
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
        cos, sin = angles.cos() * scaling.attention_factor, angles.sin() * scaling.attention_factor
        still = torch.zeros(positions, (self.head_size - self.rotated) // 2)
        return torch.cat([cos, still + 1, sin, still], dim=1)


def read_rope(
    options: Options, head_size: int, context: int | None, types: Mapping[str, str], partial: bool
) -> Rope:
    """`context` is the one that the spec asks for. With `partial`, part of a head may stay still."""
    options.only("rope_interleaved", False)
    if head_size % 2:
        raise load_failed(f"config.json: RoPE cannot rotate an odd head_dim of {head_size}")
    rope = _parameters(options)
    rope.only("mrope_section")

    def holder(name: str) -> Options:
        return options if rope.fields.get(name) is None else rope

    theta = holder("rope_theta").positive("rope_theta", float, 10_000.0)
    share = "partial_rotary_factor"
    if not partial:
        options.only(share, 1)
        rope.only(share, 1)
    rotated = int(head_size * holder(share).positive(share, float, 1.0))
    if rotated % 2 or not 0 < rotated <= head_size:
        reason = f"is invalid: it must select an even number of a head's {head_size} features"
        raise holder(share).refusal(share, reason)

    key = "rope_type" if "rope_type" in rope.fields else "type"
    rope.only(key, *types)
    kind = types[rope.get(key, str, "default")]
    if kind == "default":
        return Rope(head_size, rotated, theta, None)
    if kind == "linear":
        return Rope(head_size, rotated, theta, LinearScaling(rope.positive("factor", float)))

    # For this one option, `transformers` prefers the value that stands outside the section.
    name, positions = (
        "original_max_position_embeddings",
        options.positive("max_position_embeddings", int),
    )
    original = (rope if options.fields.get(name) is None else options).positive(
        name, int, positions
    )
    unscaled = Unscaled(rotated, theta, original, positions)
    scaling: Scaling
    if kind == "llama3":
        scaling = Llama3Scaling.read(rope, unscaled)
    elif kind == "yarn":
        scaling = YarnScaling.read(rope, unscaled)
    else:
        scaling = LongScaling.read(rope, unscaled, context or positions)
    return Rope(head_size, rotated, theta, scaling)


def _parameters(options: Options) -> Options:
    """`transformers` 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`."""
    if not options.fields.get("rope_scaling"):
        rope = options.section("rope_parameters")
        rope.only("full_attention")  # Some families have a section for each type of layer.
        return rope
    rope, hidden = options.section("rope_scaling"), options.fields.get("rope_parameters")
    theta = rope.fields.get("rope_theta", options.fields.get("rope_theta"))
    if isinstance(hidden, dict) and hidden.get("rope_theta", theta) != theta:
        reason = "would hide rope_parameters.rope_theta; put its keys in rope_parameters instead"
        raise options.refusal("rope_scaling", reason)
    return rope


class Rotary(Layer):
    def __init__(self, rope: Rope) -> None:
        self._rope = rope

    def load(self, loader: Loader) -> None:
        if self._rope not in loader.tables:
            loader.tables[self._rope] = self._rope.table(loader.positions).to(loader.device)
        self._table = loader.tables[self._rope]

    def __call__(self, step: StepContext, heads: Tensor) -> None:
        """Rotates `[tokens, heads, head size]` in place."""
        step.kernels.rotate(heads, self._table, step.batch.positions)
