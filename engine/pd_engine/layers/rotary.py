"""Rotary position embedding (RoPE): its options in `config.json`, its table and its layer."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pd_engine.checkpoint.options import Options, load_failed
from pd_engine.layers.layer import Layer, StepContext

if TYPE_CHECKING:
    from torch import Tensor

    from pd_engine.layers.loader import Loader


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_frequency_factor: float
    high_frequency_factor: float
    original_context: int

    def apply(self, frequencies: Tensor) -> Tensor:
        """Slow rotations get slower by `factor`, fast ones stay, and those between are blended."""
        turns = self.original_context / (2 * math.pi / frequencies)
        band = self.high_frequency_factor - self.low_frequency_factor
        kept = ((turns - self.low_frequency_factor) / band).clamp(0, 1)
        return (1 - kept) * frequencies / self.factor + kept * frequencies


@dataclass(frozen=True)
class Rope:
    head_size: int
    theta: float
    scaling: Llama3Scaling | None

    def table(self, positions: int) -> Tensor:
        """Float32 `[positions, head size]`: cosines, then sines.

        The angles are rounded to float32, as they were in training.
        """
        import torch

        exponents = torch.arange(0, self.head_size, 2, dtype=torch.float32) / self.head_size
        frequencies = 1.0 / self.theta**exponents
        if self.scaling:
            frequencies = self.scaling.apply(frequencies)
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1)


def read_rope(options: Options, head_size: int) -> Rope:
    options.only("partial_rotary_factor", 1)
    options.only("rope_interleaved", False)
    if head_size % 2:
        raise load_failed(f"config.json: RoPE cannot rotate an odd head_dim of {head_size}")

    # `transformers` 5 moved rope_theta and rope_scaling into rope_parameters.
    section = "rope_scaling" if options.fields.get("rope_scaling") else "rope_parameters"
    rope = options.section(section)
    theta = rope.positive("rope_theta", float, options.positive("rope_theta", float, 10_000.0))
    kind = "rope_type" if "rope_type" in rope.fields else "type"
    rope.only(kind, "default", "llama3")
    rope.only("partial_rotary_factor", 1)
    rope.only("mrope_section")
    scaling = None
    if rope.fields.get(kind) == "llama3":
        scaling = Llama3Scaling(
            rope.positive("factor", float),
            rope.positive("low_freq_factor", float),
            rope.positive("high_freq_factor", float),
            rope.positive("original_max_position_embeddings", int),
        )
    return Rope(head_size, theta, scaling)


class Rotary(Layer):
    def __init__(self, name: str, rope: Rope) -> None:
        self._rope = rope
        # Old checkpoints store the frequencies, which the config already implies.
        self.optional_tensors = [f"{name}.inv_freq"]

    def load(self, loader: Loader) -> None:
        if self._rope not in loader.tables:
            loader.tables[self._rope] = self._rope.table(loader.positions).to(loader.device)
        self._table = loader.tables[self._rope]

    def __call__(self, step: StepContext, heads: Tensor) -> None:
        """Rotates `[tokens, heads, head size]` in place."""
        step.kernels.rotate(heads, self._table, step.batch.positions)
