"""What the C code is given. It sees only addresses, so every shape and dtype is checked here."""

import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from pd_engine.kernels.interface import FP8, Batch

CacheFields = tuple[Tensor, int, int, int, int, int, int, int, bool]
BatchFields = tuple[Tensor, Tensor, Tensor, int, int, int]

CALL = struct.Struct("l 10l 10l 10l l 4d")
"""`struct call` of `csrc/calls.h`."""
_TENSORS, _SIZES, _SCALARS = 10, 10, 4


class Operation(IntEnum):
    LINEAR = 0
    NORM = 1
    ADD = 2
    ROTATE = 3
    STORE = 4
    ATTEND = 5
    ROUTER = 6
    ROUTE = 7
    EXPERTS = 8
    LINEAR_HEADS = 9
    LOOK_UP = 10


class Call(NamedTuple):
    """`csrc/calls.c` says what each operation's tensors and sizes are. Weights come last."""

    operation: Operation
    tokens: int
    activations: tuple[Tensor | None, ...]
    """Each has one row for each token."""
    weights: tuple[Tensor | None, ...]
    sizes: tuple[int, ...]
    scalars: tuple[float, ...] = ()
    cache: CacheFields | None = None
    batch: BatchFields | None = None

    def encoded(self, buffers: list[int], offsets: list[int], cache_layer: int = 0) -> bytes:
        """`buffers` and `offsets` locate the activations."""
        offsets = offsets + addresses(self.weights)
        return CALL.pack(
            self.operation,
            *buffers,
            *[0] * (_TENSORS - len(buffers)),
            *offsets,
            *[0] * (_TENSORS - len(offsets)),
            *self.sizes,
            *[0] * (_SIZES - len(self.sizes)),
            cache_layer,
            *self.scalars,
            *[0] * (_SCALARS - len(self.scalars)),
        )


@dataclass(frozen=True, slots=True)
class Panels:
    """A weight in the layout of `csrc/panel.h`, which differs between kernels."""

    data: Tensor
    outputs: int
    inputs: int
    gated: bool
    layout: str
    quantized: bool = False
    """Then `data` is in the layout of `csrc/quantized.h`."""


class HeadPanels(NamedTuple):
    """The weights of all heads as one, with each head's rows padded to whole panels."""

    panels: Panels
    heads: int
    outputs: int


def addresses(tensors: tuple[Tensor | None, ...]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def dense(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Copies a tensor that is not contiguous."""
    _require(tensor, dtype, shape)
    return tensor.contiguous()


def in_place(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Refuses a tensor that is not contiguous."""
    if dense(tensor, dtype, shape) is not tensor:
        raise ValueError(f"expected {dtype} {list(shape)} to be contiguous")
    return tensor


def head_strides(heads: Tensor, dtype: torch.dtype) -> tuple[int, int]:
    """Of the tokens and the heads of `[tokens, heads, size]`, whose heads must each be contiguous."""
    _require(heads, dtype, heads.shape)
    if heads.stride(2) != 1:
        raise ValueError(f"expected each head in {list(heads.shape)} to be contiguous")
    return heads.stride(0), heads.stride(1)


def token_stride(heads: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    """Checks a `[tokens, heads, size]` tensor, in which each token's heads must be contiguous."""
    _require(heads, dtype, shape)
    (_, count, size), (stride, head_stride, last_stride) = shape, heads.stride()
    if (size > 1 and last_stride != 1) or (count > 1 and head_stride != size):
        raise ValueError(f"expected each token's heads in {list(shape)} to be contiguous")
    return stride


def cache_fields(cache: Tensor, dtype: torch.dtype) -> CacheFields:
    """`struct cache`, for one layer's view."""
    blocks, kv_heads, parts, block_size, head_size = cache.shape
    block_stride, head_stride, part_stride, position_stride, stride = cache.stride()
    dense_blocks = stride == 1 and (position_stride == head_size or block_size == 1)
    if not (dense_blocks and parts in (1, 2) and cache.dtype in (dtype, FP8) and cache.is_cpu):
        raise ValueError(f"the cache must be {dtype} or FP8 on the CPU, with dense blocks")
    strides = block_stride, head_stride, (parts - 1) * part_stride
    return cache, blocks, kv_heads, block_size, head_size, *strides, cache.dtype is FP8


def batch_fields(batch: Batch) -> BatchFields:
    """`struct batch`. It holds no copies, which would go stale when the caller refills the batch."""
    tokens, (sequences, width) = batch.positions.shape[0], batch.block_tables.shape
    return (
        in_place(batch.query_starts, torch.int32, (sequences + 1,)),
        in_place(batch.lengths, torch.int32, (sequences,)),
        in_place(batch.block_tables, torch.int32, (sequences, width)),
        tokens,
        sequences,
        width,
    )


def _require(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_cpu:
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"expected {dtype} {list(shape)} on the CPU, not {found}")
