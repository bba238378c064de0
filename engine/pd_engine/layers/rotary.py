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
    """A head's first `rotated` features turn in pairs, and any others stay as they are."""

    rotated: int
    theta: float
    scaling: Scaling | None
    interleaved: bool = False
    """A pair is two neighbours, and not one feature from each half."""

    def table(self, positions: int) -> Tensor:
        """Float32 `[positions, rotated]`: cosines, then sines.

        The angles are rounded to float32, as they were in training.
        """
        import torch

        scaling = self.scaling or Scaling()
        exponents = torch.arange(0, self.rotated, 2, dtype=torch.float32) / self.rotated
        frequencies = scaling.frequencies(self.theta**exponents)
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
        cos, sin = angles.cos() * scaling.attention_factor, angles.sin() * scaling.attention_factor
        return torch.cat([cos, sin], dim=1)


def read_rope(
    options: Options,
    rope: Options,
    head_size: int,
    context: int | None,
    types: Mapping[str, str],
    partial: bool = False,
) -> Rope:
    """`rope` is RoPE's section of `options`, and `context` is the one that the spec asks for.

    With `partial`, part of a head may stay still.
    """
    options.only("rope_interleaved", False)
    if head_size % 2:
        raise load_failed(f"config.json: RoPE cannot rotate an odd head_dim of {head_size}")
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
        return Rope(rotated, theta, None)
    if kind == "linear":
        return Rope(rotated, theta, LinearScaling(rope.positive("factor", float)))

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
    return Rope(rotated, theta, scaling)


def rope_section(options: Options) -> Options:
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
        rotated, positions = heads.narrow(2, 0, self._rope.rotated), step.batch.positions
        step.kernels.rotate(rotated, self._table, positions, self._rope.interleaved)
