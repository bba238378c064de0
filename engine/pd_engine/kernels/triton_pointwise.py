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
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    GELU: tl.constexpr = False,
) -> None:
    """Grid: tokens, tiles of a row. GELU's tanh approximation is SiLU with a cubic in the sigmoid."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    row = gate_up + token * 2 * WIDTH + columns
    gate = tl.load(row, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(row + WIDTH, mask=inside, other=0.0).to(tl.float32)
    inner = gate * (1.5957691216 + 0.0713548163 * gate * gate) if GELU else gate
    product = gate * tl.sigmoid(inner) * up
    tl.store(out + token * WIDTH + columns, product.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["positions"])
def rotate(
    heads: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    token_stride: int,
    head_stride: int,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Grid: tokens, tiles of `ROWS` heads."""
    token, features = tl.program_id(0).to(tl.int64), tl.arange(0, FEATURES)[None, :]
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    angles = rope + tl.load(positions + token).to(tl.int64) * 2 * HALF + features
    cos, sin = tl.load(angles, mask=features < HALF), tl.load(angles + HALF, mask=features < HALF)
    head = heads + token * token_stride + rows * head_stride + features * (2 if INTERLEAVED else 1)
    partner = head + (1 if INTERLEAVED else HALF)
    inside = (rows < HEADS) & (features < HALF)
    low = tl.load(head, mask=inside).to(tl.float32)
    high = tl.load(partner, mask=inside).to(tl.float32)
    # Several threads may hold one element, and all must have read it before one overwrites it.
    tl.debug_barrier()
    tl.store(head, (low * cos - high * sin).to(heads.dtype.element_ty), mask=inside)
    tl.store(partner, (high * cos + low * sin).to(heads.dtype.element_ty), mask=inside)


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
    key_factor: float,
    value_factor: float,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Grid: tokens, tiles of `ROWS` KV heads. A latent's `values` are None."""
    token, features = tl.program_id(0).to(tl.int64), tl.arange(0, FEATURES)[None, :]
    kv_head = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = (kv_head < KV_HEADS) & (features < HEAD_SIZE)
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        source = kv_head * HEAD_SIZE + features
        target = cache + slot // BLOCK_SIZE * block_stride + kv_head * head_stride
        target += slot % BLOCK_SIZE * HEAD_SIZE
        key = tl.load(keys + token * key_stride + source, mask=inside)
        _store_as(target + features, key, key_factor, inside)
        if values is not None:
            value = tl.load(values + token * value_stride + source, mask=inside)
            _store_as(target + value_offset + features, value, value_factor, inside)


@triton.jit
def _store_as(target: tl.tensor, x: tl.tensor, factor: float, mask: tl.tensor) -> None:
    """An FP8 cache is given as bytes. `csrc/fp8.h` explains this rounding, which any GPU can do."""
    if target.dtype.element_ty == tl.uint8:
        wide = x.to(tl.float32) * factor
        magnitude = tl.minimum(tl.abs(wide), 448.0)
        bits = magnitude.to(tl.int32, bitcast=True)
        normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) - (141 << 23)
        code = tl.where(wide != wide, 0x7F, tl.where(magnitude < 1 / 64, subnormal, normal))
        sign = wide.to(tl.int32, bitcast=True) >> 24 & 0x80
        tl.store(target, (code | sign).to(tl.uint8), mask=mask)
    else:
        tl.store(target, x, mask=mask)
