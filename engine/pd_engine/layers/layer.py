"""What all layers have in common.

A layer is made without weights, and says which slices of the checkpoint it needs and what it keeps
in the KV cache. A rank's memory, the cache's geometry and the tensors that a checkpoint may hold all
follow from that. `load` then reads the slices.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pd_engine.layers.tensor_slice import TensorSlice

if TYPE_CHECKING:
    from torch import Tensor

    from pd_engine.kernels.interface import AllReduce, Batch, Kernels
    from pd_engine.layers.loader import Loader


@dataclass(frozen=True)
class TokenKV:
    """What a layer stores for one token on this rank: a key and a value for each of some heads."""

    heads: int
    head_size: int
    parts: int = 2
    """1 for a latent, which is both the key and the value."""


@dataclass(frozen=True, slots=True)
class StepContext:
    """What the layers are given for one forward pass."""

    kernels: Kernels
    batch: Batch
    cache: Tensor
    """`[blocks, kv heads, layers, parts, block size, head size]`"""
    all_reduce: AllReduce


class Layer:
    """Its public attributes that are layers, or lists of layers, are its sublayers."""

    slices: Sequence[TensorSlice] = ()
    """What this layer reads itself, apart from its sublayers."""
    optional_tensors: Sequence[str] = ()
    """Other names that a checkpoint may have for this layer."""
    stores: TokenKV | None = None
    variant: Hashable = None
    """What makes it call other kernels than a layer of the same type and sizes, such as a window."""
    step_width: int = 0
    """About how many float32s a step needs for each token, if it may be more than an MLP does."""
    cache_layer: int
    """For a layer that stores something: its index in the rank's cache, which the decoder sets."""

    def load(self, loader: Loader) -> None:
        """A layer that has weights of its own overrides this."""
        for layer in self._sublayers():
            layer.load(loader)

    def walk(self) -> Iterator[Layer]:
        """This layer, and all that are inside it."""
        yield self
        for layer in self._sublayers():
            yield from layer.walk()

    def _sublayers(self) -> Iterator[Layer]:
        for name, value in vars(self).items():
            if not name.startswith("_"):
                values = value if isinstance(value, list) else [value]
                yield from (layer for layer in values if isinstance(layer, Layer))
