"""The operations that a model is written in. Activations are `[tokens, features]`, one flat batch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pd_engine.kernels.attention_options import PLAIN, UNSCALED, AttentionOptions, CacheScales
from pd_engine.kernels.expert_options import Gating, Routing
from pd_engine.kernels.quantized import Weight

FP8 = torch.float8_e4m3fn
"""What a cache may hold in place of the model's dtype."""

Packed = Any
"""A weight in whatever form its kernels multiply fastest."""


class KernelError(Exception):
    """Tuned kernels cannot run here, or they disagree with torch. The message says which and why."""


class Prompt(NamedTuple):
    """A sequence of a batch that has nothing cached, so that all its context is in this step."""

    sequence: int
    start: int
    """Its first token's place in the batch."""
    tokens: int


@dataclass(frozen=True, slots=True)
class Batch:
    """Where a step's tokens sit. The tensors are int32, contiguous and on the device.

    Padding, as a CUDA graph needs, is a sequence of one token with slot -1 and length 0: nothing
    is stored for it, and its attention is zero. A sequence of length 0 may also have no token.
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
    """This many leading sequences have exactly one token. Later ones may have one too."""
    max_query: int
    """No less than any sequence's number of tokens."""
    max_length: int
    """No less than any of `lengths`."""
    prompts: tuple[Prompt, ...] = ()
    """A hint for the host, which may leave any out."""


class KVShape(NamedTuple):
    """Of a rank's cache, which is `[blocks, kv heads, layers, parts, block size, head size]`."""

    kv_heads: int
    layers: int
    head_size: int
    parts: int = 2
    """Keys and values, or 1 for a latent, which is both."""
    fp8: bool = False


class Expert(NamedTuple):
    """One gated MLP of a mixture. Its matrices are whatever `pack` takes."""

    gate_up: Packed
    """The gate's rows, and then as many of the up projection's."""
    down: Packed
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def packed(self, pack: Callable[[Packed], Packed]) -> "Expert":
        return self._replace(gate_up=pack(self.gate_up), down=pack(self.down))


class Choices(NamedTuple):
    """The experts that each token chose, best first. Both are `[tokens, chosen]`."""

    experts: Tensor
    """int32"""
    weights: Tensor
    """float32"""


AllReduce = Callable[[Tensor], Tensor]
"""Sums `[tokens, width]` in place across the ranks of a pipeline stage, and returns it."""

Layers = Callable[["Kernels", Tensor, Batch, Tensor, AllReduce], None]
"""Runs layers on some kernels. It updates the hidden states in place, given the batch and a rank's
whole cache."""

Replay = Callable[[Tensor, Batch, Tensor, AllReduce], None]
"""The same, on the kernels that recorded it."""


class SamplingKernels(Protocol):
    def noise(self, keys: NDArray[np.int64], count: int, device: torch.device) -> Tensor:
        """Returns `count` exponential waiting times in float32, for each row of three keys.

        They are made from SHAKE-128 of the row, 32 bits each, so that every device gets the same.
        """

    def cutoffs(self, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        """For each row, a weight at or above which lie just the tokens that both limits keep.

        All is float32, and a row's largest weight is 1. `top_p` is a share of what `top_k` leaves.
        Tokens that tie with the last one kept stay too.
        """


class ExpertKernels(Protocol):
    def router_logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias` in float32, since rounding it would make many experts tie."""

    def route(self, logits: Tensor, routing: Routing, selection_bias: Tensor | None) -> Choices:
        """`logits` and `selection_bias` are float32."""

    def pack_experts(self, experts: Iterable[Expert], held: range, gating: Gating) -> Packed:
        """Prepares the experts that have the numbers in `held`, one at a time."""

    def experts(self, x: Tensor, choices: Choices, weights: Packed) -> Tensor:
        """Each token's weighted sum over those of its experts that are held. It reads no others."""


class Kernels(SamplingKernels, ExpertKernels, Protocol):
    """Tensors are contiguous and of the model's dtype unless said otherwise.

    Queries, keys, values and `heads` are `[tokens, heads, head size]`. They may have any stride
    between tokens, as views of one projection's output do.

    `cache` is one layer's view of a rank's KV, `[blocks, kv heads, parts, block size, head size]`,
    with any strides in its first three dimensions. It may be `FP8`. Whatever lies in a block past a
    sequence's length is someone else's, and may be NaN.

    A norm's weight may be float32 in any model.
    """

    name: str

    def pack(self, weight: Weight) -> Packed:
        """Prepares a weight. A quantized one stays so. The caller keeps only the result."""

    def pack_gated(self, gate: Weight, up: Weight) -> Packed:
        """Prepares the two weights of `gated_linear`."""

    def linear(self, x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor: ...

    def gated_linear(self, x: Tensor, weight: Packed, gelu: bool = False) -> Tensor:
        """`silu(x @ gate.T) * (x @ up.T)`, or with GELU's tanh approximation in place of SiLU."""

    def pack_vocabulary(self, weight: Weight) -> Packed:
        """Prepares a weight with a row for each token. One copy serves `look_up` and `logits`."""

    def look_up(self, tokens: Tensor, vocabulary: Packed, dtype: torch.dtype) -> Tensor:
        """The rows of the int32 `tokens`, in the model's `dtype`."""

    def logits(self, x: Tensor, vocabulary: Packed) -> Tensor:
        """As `linear`, but the result may be float32 in any model."""

    def add(self, x: Tensor, residual: Tensor) -> None:
        """Adds `x` to `residual` in place."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Over the last dimension."""

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` in place, and returns the norm of the sum."""

    def rms_norm_heads(self, heads: Tensor, weight: Tensor, eps: float) -> None:
        """Normalizes each head in place, all with the same `weight`."""

    def pack_heads(self, weight: Tensor) -> Packed:
        """Prepares the `[heads, outputs, inputs]` weight of `linear_heads`."""

    def linear_heads(self, heads: Tensor, weight: Packed) -> Tensor:
        """Multiplies each head's leading features by its own matrix. Any others follow unchanged."""

    def rotate(
        self, heads: Tensor, rope: Tensor, positions: Tensor, interleaved: bool = False
    ) -> None:
        """Rotates pairs of features in place, by the angles of their token's position.

        A pair is one feature from each half of a head, or with `interleaved` two neighbours. `rope`
        is float32 `[positions, head size]`: cosines, then sines. Here the heads too may have any
        stride, so a view can select the part of each that rotates.
        """

    def store(
        self,
        keys: Tensor,
        values: Tensor | None,
        cache: Tensor,
        slots: Tensor,
        scales: CacheScales = UNSCALED,
    ) -> None:
        """Writes each token's keys and values to its slot, unless that is -1.

        A latent has no values. In FP8, numbers are rounded to the nearest even, and saturate.
        """

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        options: AttentionOptions = PLAIN,
    ) -> Tensor:
        """Attends causally over the cache, which must already hold this step's keys and values.

        `scale` multiplies the scores before the softmax. Returns `[tokens, heads * value size]`.
        """

    def record(self, layers: Layers, hidden_size: int, kv_shape: KVShape) -> Replay | None:
        """Returns a faster way to run `layers` on any batch, with the same bits, if there is one.

        `layers` must make the same calls whatever the batch is.
        """
