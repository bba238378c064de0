"""The Triton kernels that handle each token alone: norm, activation, rope and the KV store."""

# Triton ships no types.
# mypy: allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    token_stride: int,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Grid: tokens, heads. With `ADD` it norms `residual + x`, which is stored in `residual`."""
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * token_stride + tl.program_id(1) * WIDTH + columns
    row = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    if ADD:
        row += tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)
        rounded = row.to(residual.dtype.element_ty)
        tl.store(residual + at, rounded, mask=inside)
        row = rounded.to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row, axis=0) / WIDTH + eps)
    row *= tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + at, row.to(out.dtype.element_ty), mask=inside)


@triton.jit
def silu_product(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Grid: tokens, tiles of a row."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    row = gate_up + token * 2 * WIDTH + columns
    gate = tl.load(row, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(row + WIDTH, mask=inside, other=0.0).to(tl.float32)
    product = gate * tl.sigmoid(gate) * up
    tl.store(out + token * WIDTH + columns, product.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["positions"])
def rotate(
    heads: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    token_stride: int,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Grid: tokens, tiles of `ROWS` heads."""
    token, features = tl.program_id(0).to(tl.int64), tl.arange(0, FEATURES)[None, :]
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    angles = rope + tl.load(positions + token).to(tl.int64) * 2 * HALF + features
    cos, sin = tl.load(angles, mask=features < HALF), tl.load(angles + HALF, mask=features < HALF)
    head = heads + token * token_stride + rows * 2 * HALF + features
    inside = (rows < HEADS) & (features < HALF)
    low = tl.load(head, mask=inside).to(tl.float32)
    high = tl.load(head + HALF, mask=inside).to(tl.float32)
    # Several threads may hold one element, and all must have read it before one overwrites it.
    tl.debug_barrier()
    tl.store(head, (low * cos - high * sin).to(heads.dtype.element_ty), mask=inside)
    tl.store(head + HALF, (high * cos + low * sin).to(heads.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["slots"])
def store(
    keys: tl.tensor,
    values: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    key_stride: int,
    value_stride: int,
    block_stride: int,
    head_stride: int,
    value_offset: int,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Grid: tokens, tiles of `ROWS` KV heads."""
    token, features = tl.program_id(0).to(tl.int64), tl.arange(0, FEATURES)[None, :]
    kv_head = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = (kv_head < KV_HEADS) & (features < HEAD_SIZE)
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        source = kv_head * HEAD_SIZE + features
        target = cache + slot // BLOCK_SIZE * block_stride + kv_head * head_stride
        target += slot % BLOCK_SIZE * HEAD_SIZE
        key = tl.load(keys + token * key_stride + source, mask=inside)
        value = tl.load(values + token * value_stride + source, mask=inside)
        tl.store(target + features, key, mask=inside)
        tl.store(target + value_offset + features, value, mask=inside)
