"""The scales that a checkpoint gives for an FP8 cache. A cache of any other dtype needs none."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pd_engine.checkpoint.options import load_failed
from pd_engine.kernels.attention_options import CacheScales
from pd_engine.layers.tensor_slice import TensorSlice

if TYPE_CHECKING:
    from pd_engine.layers.loader import Loader

_KEY_SCALES = "k_scale", "k_proj.k_scale", "k_proj.output_scale", "kv_scale"
_VALUE_SCALES = "v_scale", "v_proj.v_scale", "v_proj.output_scale", "kv_scale"
"""As `compressed-tensors`, ModelOpt and their earlier versions name them."""
_UNUSED_SCALES = "q_scale", "q_proj.q_scale", "prob_scale"
"""Queries and weights stay in the model's dtype."""


def scale_names(attention: str) -> list[str]:
    return [f"{attention}.{name}" for name in (*_KEY_SCALES, *_VALUE_SCALES, *_UNUSED_SCALES)]


def read_cache_scales(loader: Loader, attention: str) -> CacheScales:
    return CacheScales(*(_read(loader, attention, names) for names in (_KEY_SCALES, _VALUE_SCALES)))


def _read(loader: Loader, attention: str, names: tuple[str, ...]) -> float:
    import torch

    for name in (f"{attention}.{name}" for name in names):
        if name in loader.source:
            scale = float(loader.read(TensorSlice.whole(name, 1), dtype=torch.float32))
            if not 0 < scale < math.inf:
                raise load_failed(f"{name} is {scale}, and a scale must be a number above 0")
            return scale
    return 1
