"""The CUDA kernels: cuBLAS for the linear layers, and Triton for the rest.

Every launch is safe in a CUDA graph: grids follow from shapes, and nothing is read on the host.
What changes from step to step is kept out of Triton's specialization, so that a kernel compiles
once, in the warm-up, and never under a request.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from pd_engine.kernels import triton_attention, triton_pointwise
from pd_engine.kernels.interface import Batch, KVShape, Layers

MAX_SPLITS = 32
_ACTIVATION_TILE = 1024
_SMALLEST_DOT = 16


class TritonKernels:
    name = "triton"

    def __init__(self, multiprocessors: int) -> None:
        self._multiprocessors = multiprocessors

    def pack(self, weight: Tensor) -> Tensor:
        return weight.contiguous()

    def pack_gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return torch.cat([gate, up])

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def gated_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        tokens, width = len(x), len(weight) // 2
        out = x.new_empty(tokens, width)
        triton_pointwise.silu_product[tokens, cdiv(width, _ACTIVATION_TILE)](
            F.linear(x, weight), out, WIDTH=width, TILE=_ACTIVATION_TILE
        )
        return out

    def add(self, x: Tensor, residual: Tensor) -> None:
        residual.add_(x)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _norm(x, None, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        dense = residual.contiguous()
        out = _norm(x, dense, weight, eps)
        if dense is not residual:
            residual.copy_(dense)
        return out

    def rms_norm_heads(self, heads: Tensor, weight: Tensor, eps: float) -> None:
        heads.copy_(_norm(heads, None, weight, eps))

    def rotate(self, heads: Tensor, rope: Tensor, positions: Tensor) -> None:
        tokens, count, head_size = heads.shape
        triton_pointwise.rotate[tokens, count](
            heads,
            rope,
            positions,
            heads.stride(0),
            HALF=head_size // 2,
            FEATURES=next_power_of_2(head_size // 2),
        )

    def store(self, keys: Tensor, values: Tensor, cache: Tensor, slots: Tensor) -> None:
        tokens, kv_heads, head_size = keys.shape
        triton_pointwise.store[tokens, kv_heads](
            keys,
            values,
            cache,
            slots,
            keys.stride(0),
            values.stride(0),
            *cache.stride()[:3],
            HEAD_SIZE=head_size,
            BLOCK_SIZE=cache.shape[3],
            FEATURES=next_power_of_2(head_size),
        )

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
        _, kv_heads, _, block_size, head_size = cache.shape
        heads = queries.shape[1]
        group, features = heads // kv_heads, max(_SMALLEST_DOT, next_power_of_2(head_size))
        layout = {
            "block_stride": cache.stride(0),
            "head_stride": cache.stride(1),
            "value_offset": cache.stride(2),
            "GROUP": group,
            "KV_HEADS": kv_heads,
            "HEAD_SIZE": head_size,
            "BLOCK_SIZE": block_size,
            "FEATURES": features,
        }
        queries = queries.flatten(1).contiguous()
        out = torch.empty_like(queries)

        # float32 and wide heads take smaller tiles, to stay within registers and shared memory.
        compact = queries.element_size() == 2 and features <= 128
        context = queries, cache, batch.block_tables, batch.lengths
        shared = {
            "table_width": batch.block_tables.stride(0),
            "scale": math.log2(math.e) * scale,
            "KEYS": 64 if compact else 32,
            "num_stages": 3 if compact else 1,
            **layout,
        }
        if decodes := batch.decodes:
            # A few decodes would leave most of the device idle, so their contexts are split.
            splits = min(MAX_SPLITS, cdiv(2 * self._multiprocessors, decodes * kv_heads))
            parts = queries.new_empty(decodes, heads, splits, head_size, dtype=torch.float32)
            log_totals = parts.new_empty(decodes, heads, splits)
            triton_attention.decode[decodes, kv_heads, splits](
                *context,
                parts,
                log_totals,
                ROWS=max(_SMALLEST_DOT, next_power_of_2(group)),
                **shared,
            )
            triton_attention.merge[(decodes * heads,)](
                parts,
                log_totals,
                out,
                splits,
                HEAD_SIZE=head_size,
                MAX_SPLITS=MAX_SPLITS,
                FEATURES=features,
            )
        if chunks := len(batch.lengths) - decodes:
            rows = 128 if compact else 32
            triton_attention.prefill[cdiv(batch.max_query * group, rows), kv_heads, chunks](
                *context, batch.query_starts, out, decodes, ROWS=rows, num_warps=8, **shared
            )
        return out

    def record(self, layers: Layers, hidden_size: int, kv_shape: KVShape) -> None:
        """A CUDA graph does that."""


def _norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    x, width = x.contiguous(), x.shape[-1]
    out, tile = torch.empty_like(x), next_power_of_2(width)
    triton_pointwise.rms_norm[(x.numel() // width,)](
        x,
        residual,
        weight,
        out,
        eps,
        WIDTH=width,
        TILE=tile,
        ADD=residual is not None,
        num_warps=min(16, cdiv(tile, 256)),
    )
    return out
