"""The Triton kernels that handle each token alone: norm, activation, and rope with the KV store."""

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
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Grid: rows. With `ADD`, the norm is of `residual + x`, which is stored in `residual`."""
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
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


@triton.jit(do_not_specialize=["positions", "slots"])
def rotate_and_store(
    qkv: tl.tensor,
    rope: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    block_stride: int,
    head_stride: int,
    value_offset: int,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Grid: tokens, KV heads. Writes a group's rotated queries to `queries`, and its KV to `cache`."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    features = tl.arange(0, FEATURES)[None, :]
    inside = features < HEAD_SIZE
    angles = rope + tl.load(positions + token).to(tl.int64) * HEAD_SIZE
    source = qkv + token * (GROUP + 2) * KV_HEADS * HEAD_SIZE

    rows = tl.arange(0, ROWS)[:, None]
    heads, mask = (kv_head * GROUP + rows) * HEAD_SIZE, (rows < GROUP) & inside
    rotated = _rotate(source + heads, angles, features, mask, HEAD_SIZE)
    tl.store(queries + token * GROUP * KV_HEADS * HEAD_SIZE + heads + features, rotated, mask=mask)

    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        key = source + (GROUP * KV_HEADS + kv_head) * HEAD_SIZE
        value = tl.load(key + KV_HEADS * HEAD_SIZE + features, mask=inside)
        target = cache + slot // BLOCK_SIZE * block_stride + kv_head * head_stride
        target += slot % BLOCK_SIZE * HEAD_SIZE
        tl.store(target + features, _rotate(key, angles, features, inside, HEAD_SIZE), mask=inside)
        tl.store(target + value_offset + features, value, mask=inside)


@triton.jit
def _rotate(
    head: tl.tensor,
    angles: tl.tensor,
    features: tl.tensor,
    mask: tl.tensor,
    HEAD_SIZE: tl.constexpr,
) -> tl.tensor:
    HALF: tl.constexpr = HEAD_SIZE // 2
    low = features < HALF
    cos, sin = tl.load(angles + features % HALF), tl.load(angles + HALF + features % HALF)
    own = tl.load(head + features, mask=mask, other=0.0)
    partner = tl.load(head + tl.where(low, features + HALF, features - HALF), mask=mask, other=0.0)
    return (own.to(tl.float32) * cos + partner.to(tl.float32) * tl.where(low, -sin, sin)).to(
        own.dtype
    )
