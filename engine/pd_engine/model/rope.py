"""The table of rotations that tells attention where each token is."""

import math

import torch
from torch import Tensor

from pd_engine.model.config import Llama3Scaling, ModelConfig


def rope_table(config: ModelConfig, positions: int) -> Tensor:
    """Float32 `[positions, head size]`: cosines, then sines.

    The angles are rounded to float32, as they were in training.
    """
    exponents = torch.arange(0, config.head_size, 2, dtype=torch.float32) / config.head_size
    frequencies = 1.0 / config.rope_theta**exponents
    if config.rope_scaling:
        frequencies = _stretched(frequencies, config.rope_scaling)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def _stretched(frequencies: Tensor, scaling: Llama3Scaling) -> Tensor:
    """Slow rotations get slower by `factor`, fast ones stay, and those between are blended."""
    turns = scaling.original_context / (2 * math.pi / frequencies)
    band = scaling.high_frequency_factor - scaling.low_frequency_factor
    kept = ((turns - scaling.low_frequency_factor) / band).clamp(0, 1)
    return (1 - kept) * frequencies / scaling.factor + kept * frequencies
