"""What the C code is given. It sees only addresses, so every shape and dtype is checked here."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pd_engine.kernels.interface import Batch

BatchFields = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, int, int, int]


@dataclass(frozen=True, slots=True)
class Panels:
    """A weight in the layout of `csrc/panel.h`, which differs between kernels."""

    data: Tensor
    outputs: int
    inputs: int
    gated: bool
    layout: str


class AttentionJob(NamedTuple):
    qkv: Tensor
    rope: Tensor
    out: Tensor
    heads: int
    rope_positions: int
    cache: tuple[Tensor, int, int, int, int, int, int, int]
    batch: BatchFields


def dense(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_cpu:
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"expected {dtype} {list(shape)} on the CPU, not {found}")
    return tensor.contiguous()


def in_place(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """For where a copy will not do."""
    if dense(tensor, dtype, shape) is not tensor:
        raise ValueError(f"expected {dtype} {list(shape)} to be contiguous")
    return tensor


def batch_fields(batch: Batch) -> BatchFields:
    tokens, (sequences, width) = len(batch.positions), batch.block_tables.shape
    tensors = batch.positions, batch.slots, batch.query_starts, batch.lengths, batch.block_tables
    shapes = (tokens,), (tokens,), (sequences + 1,), (sequences,), (sequences, width)
    for tensor, shape in zip(tensors, shapes, strict=True):
        in_place(tensor, torch.int32, shape)  # a copy would go stale when the caller refills it
    return *tensors, tokens, sequences, width


def attention_job(
    dtype: torch.dtype, qkv: Tensor, rope: Tensor, cache: Tensor, batch: BatchFields
) -> AttentionJob:
    blocks, kv_heads, pair, block_size, head_size = cache.shape
    block_stride, head_stride, value_offset, token_stride, stride = cache.stride()
    dense_blocks = stride == 1 and (token_stride == head_size or block_size == 1)
    if not (dense_blocks and pair == 2 and cache.dtype is dtype and cache.is_cpu):
        raise ValueError(f"the cache must be {dtype} on the CPU, with dense blocks")
    tokens, all_heads, positions = batch[5], qkv.shape[1] // head_size, rope.shape[0]
    heads = all_heads - 2 * kv_heads
    return AttentionJob(
        dense(qkv, dtype, (tokens, all_heads * head_size)),
        dense(rope, torch.float32, (positions, head_size)),
        torch.empty(tokens, heads * head_size, dtype=dtype),
        heads,
        positions,
        (cache, blocks, kv_heads, block_size, head_size, block_stride, head_stride, value_offset),
        batch,
    )
