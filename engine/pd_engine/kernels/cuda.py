"""The CUDA kernels: cuBLAS for plain linear layers, and Triton for the rest.

Every launch is safe in a CUDA graph: grids follow from shapes, and nothing is read on the host.
What changes from step to step is kept out of Triton's specialization, so that a kernel compiles
once, in the warm-up, and never under a request.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv, next_power_of_2

from pd_engine.kernels import attention_tuning, triton_pointwise, triton_sampling
from pd_engine.kernels.attention_options import PLAIN, UNSCALED, AttentionOptions, CacheScales
from pd_engine.kernels.cases import AttentionShape
from pd_engine.kernels.cuda_experts import TritonExperts
from pd_engine.kernels.cuda_quantized import GpuQuantized, GpuWeight, on_gpu
from pd_engine.kernels.interface import FP8, Batch, KVShape, Layers
from pd_engine.kernels.portable_attention import TorchAttention
from pd_engine.kernels.quantized import Weight, concatenated, rows_of
from pd_engine.kernels.streams import upload

_ACTIVATION_TILE = 1024
_HEADS_TILE = 8
_VOCABULARY_TILE = 4096


class TritonKernels(TritonExperts, TorchAttention):
    """`linear_heads` is torch's, which is one batched multiplication in cuBLAS."""

    name = "triton"

    def __init__(self, multiprocessors: int, autotune: bool = True) -> None:
        """With `autotune`, the first `attend` on a shape of model tunes it, which waits for the GPU."""
        self._multiprocessors, self._autotune = multiprocessors, autotune
        self._keccak_table: Tensor | None = None

    def pack(self, weight: Weight) -> GpuWeight:
        return on_gpu(weight)

    def pack_gated(self, gate: Weight, up: Weight) -> GpuWeight:
        return on_gpu(concatenated([gate, up]))

    def linear(self, x: Tensor, weight: GpuWeight, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, GpuQuantized):
            return weight.linear(x, bias)
        return F.linear(x, weight, bias)

    def gated_linear(self, x: Tensor, weight: GpuWeight, gelu: bool = False) -> Tensor:
        tokens, width = len(x), weight.shape[0] // 2
        out = x.new_empty(tokens, width)
        triton_pointwise.silu_product[tokens, cdiv(width, _ACTIVATION_TILE)](
            self.linear(x, weight), out, WIDTH=width, TILE=_ACTIVATION_TILE, GELU=gelu
        )
        return out

    def pack_vocabulary(self, weight: Weight) -> GpuWeight:
        return on_gpu(weight)

    def look_up(self, tokens: Tensor, vocabulary: GpuWeight, dtype: torch.dtype) -> Tensor:
        weight = vocabulary.weight if isinstance(vocabulary, GpuQuantized) else vocabulary
        return rows_of(weight, tokens, dtype)

    def logits(self, x: Tensor, vocabulary: GpuWeight) -> Tensor:
        return self.linear(x, vocabulary)

    def add(self, x: Tensor, residual: Tensor) -> None:
        residual.add_(x)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows = x.reshape(-1, 1, x.shape[-1]).contiguous()
        return _norm(rows, None, weight, torch.empty_like(rows), eps).view(x.shape)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows, dense = x.reshape(-1, 1, x.shape[-1]).contiguous(), residual.contiguous()
        out = _norm(rows, dense, weight, torch.empty_like(rows), eps)
        if dense is not residual:
            residual.copy_(dense)
        return out.view(x.shape)

    def rms_norm_heads(self, heads: Tensor, weight: Tensor, eps: float) -> None:
        _norm(heads, None, weight, heads, eps)

    def rotate(
        self, heads: Tensor, rope: Tensor, positions: Tensor, interleaved: bool = False
    ) -> None:
        tokens, count, head_size = heads.shape
        triton_pointwise.rotate[tokens, cdiv(count, _HEADS_TILE)](
            heads,
            rope,
            positions,
            *heads.stride()[:2],
            HEADS=count,
            HALF=head_size // 2,
            INTERLEAVED=interleaved,
            ROWS=_HEADS_TILE,
            FEATURES=next_power_of_2(head_size // 2),
            num_warps=2,
        )

    def store(
        self,
        keys: Tensor,
        values: Tensor | None,
        cache: Tensor,
        slots: Tensor,
        scales: CacheScales = UNSCALED,
    ) -> None:
        tokens, kv_heads, head_size = keys.shape
        triton_pointwise.store[tokens, cdiv(kv_heads, _HEADS_TILE)](
            keys,
            values,
            cache.view(torch.uint8) if cache.dtype == FP8 else cache,
            slots,
            keys.stride(0),
            0 if values is None else values.stride(0),
            *cache.stride()[:3],
            1 / scales.key,
            1 / scales.value,
            KV_HEADS=kv_heads,
            HEAD_SIZE=head_size,
            BLOCK_SIZE=cache.shape[3],
            ROWS=min(_HEADS_TILE, next_power_of_2(kv_heads)),
            FEATURES=next_power_of_2(head_size),
        )

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        options: AttentionOptions = PLAIN,
    ) -> Tensor:
        _, kv_heads, _, block_size, head_size = cache.shape
        shape = AttentionShape(
            queries.shape[1],
            kv_heads,
            head_size,
            block_size,
            options.value_size,
            cache.dtype == FP8,
        )
        if self._autotune:
            attention = attention_tuning.tuned(
                shape, queries.dtype, queries.device, self._multiprocessors
            )
        else:
            attention = attention_tuning.untuned(shape, queries.dtype, self._multiprocessors)
        return attention(queries, cache, batch, scale, options)

    def noise(self, keys: NDArray[np.int64], count: int, device: torch.device) -> Tensor:
        if self._keccak_table is None:
            self._keccak_table = upload(triton_sampling.keccak_table(), device)
        out = torch.empty(len(keys), count, dtype=torch.float32, device=device)
        triton_sampling.noise[(len(keys),)](
            upload(keys, device), self._keccak_table, out, COUNT=count, num_warps=1
        )
        return out

    def cutoffs(self, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        rows, width = weights.shape
        out, tile = weights.new_empty(rows), min(_VOCABULARY_TILE, next_power_of_2(width))
        triton_sampling.cutoffs[(rows,)](
            weights, top_k, top_p, out, WIDTH=width, TILE=tile, num_warps=_warps(tile)
        )
        return out

    def record(self, layers: Layers, hidden_size: int, kv_shape: KVShape) -> None:
        """A CUDA graph does that."""


def _norm(x: Tensor, residual: Tensor | None, weight: Tensor, out: Tensor, eps: float) -> Tensor:
    """`x` is `[tokens, heads, width]`. `residual` and `out` are laid out as it is."""
    tokens, heads, width = x.shape
    tile = next_power_of_2(width)
    triton_pointwise.rms_norm[tokens, heads](
        x,
        residual,
        weight,
        out,
        eps,
        x.stride(0),
        WIDTH=width,
        TILE=tile,
        ADD=residual is not None,
        num_warps=_warps(tile),
    )
    return out


def _warps(tile: int) -> int:
    """Enough for each thread to hold eight numbers, which is one 16-byte load in a 16-bit dtype."""
    return min(16, -(-tile // 256))
