"""What `store` and `attend` can be asked beyond plain causal attention. It imports no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

FP8_LARGEST = 448.0
"""An FP8 cache is E4M3, and anything larger is stored as this."""


class Window(NamedTuple):
    """A token sees at most `size` positions, its own included."""

    size: int
    chunked: bool = False
    """A sliding window ends at the token. A chunk starts at a multiple of `size`."""


class CacheScales(NamedTuple):
    """An FP8 cache holds keys and values divided by these."""

    key: float = 1
    value: float = 1


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionOptions:
    window: Window | None = None
    """What lies before the window of a sequence's first token in the step is never read."""
    soft_cap: float | None = None
    """A scaled score `s` becomes `soft_cap * tanh(s / soft_cap)`."""
    sinks: Tensor | None = None
    """Float32 `[heads]`: one more score for each head, which takes its weight and has no value."""
    query_scales: Tensor | None = None
    """Float32 `[positions]`, all above 0: each multiplies the scale for a query at its position."""
    value_size: int | None = None
    """For a cache of latents, which has only keys: their first so many features are the values."""
    cache_scales: CacheScales = CacheScales()  # noqa: RUF009


PLAIN = AttentionOptions()
UNSCALED = CacheScales()
