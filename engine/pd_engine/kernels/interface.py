"""The operations that a model is written in. Activations are `[tokens, features]`, one flat batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

Packed = Any
"""A weight in whatever form its kernels multiply fastest."""


@dataclass(frozen=True, slots=True)
class Batch:
    """Where a step's tokens sit. The tensors are int32, contiguous and on the device.

    Padding, as a CUDA graph needs, is a sequence of one token with slot -1 and length 0: nothing
    is stored for it, and its attention is zero.
    """

    positions: Tensor
    """[tokens]"""
    slots: Tensor
    """[tokens]: `block * block_size + offset`, where each token's KV is stored."""
    query_starts: Tensor
    """[sequences + 1]: sequence `i` owns the tokens from `query_starts[i]` to `query_starts[i + 1]`."""
    lengths: Tensor
    """[sequences]: each one's context, this step's tokens included."""
    block_tables: Tensor
    """[sequences, any width that holds the longest]"""
    decodes: int
    """The leading sequences that have exactly one token. All such sequences come first."""
    max_query: int
    max_length: int
    """No less than any of `lengths`."""


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Packed
    qkv_bias: Tensor | None
    qk_norms: tuple[Tensor, Tensor] | None
    output: Packed
    output_bias: Tensor | None
    mlp_norm: Tensor
    gate_up: Packed
    down: Packed


Fused = Callable[[Tensor, Tensor, Tensor, Batch], Tensor]
"""Takes the residual, which it updates, the rope table, the cache of all its layers and the batch.
Returns what the last layer has yet to add to the residual."""


class Kernels(Protocol):
    """Tensors are contiguous and of the model's dtype unless said otherwise.

    `cache` is one layer's view of a rank's KV, `[blocks, kv heads, 2, block size, head size]`, with
    any strides in its first three dimensions. Whatever lies in a block past a sequence's length is
    someone else's, and may be NaN.
    """

    name: str

    def pack(self, weight: Tensor) -> Packed:
        """Prepares an `[outputs, inputs]` weight. The caller keeps only the result."""

    def pack_gated(self, gate: Tensor, up: Tensor) -> Packed:
        """Prepares the two weights of `gated_linear`."""

    def linear(self, x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor: ...

    def gated_linear(self, x: Tensor, weight: Packed) -> Tensor:
        """`silu(x @ gate.T) * (x @ up.T)`"""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Over the last dimension."""

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` in place, and returns the norm of the sum."""

    def attention(self, qkv: Tensor, rope: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Rotates queries and keys, stores keys and values, and attends causally over the cache.

        `qkv` is `[tokens, (heads + 2 * kv heads) * head size]`, and may be overwritten. `rope` is
        float32 `[positions, head size]`: cosines, then sines, for rotating the two halves of a head.
        Returns `[tokens, heads * head size]`.
        """

    def fuse(self, layers: Sequence[Layer], eps: float) -> Fused | None:
        """One call for all of `layers`, with the bits of the operations above, if there is one."""
