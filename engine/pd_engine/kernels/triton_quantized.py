"""The Triton kernel that multiplies by a quantized weight, and the widening that experts share."""

# Triton ships no types.
# mypy: allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl


@triton.jit
def _fp8(codes: tl.tensor) -> tl.tensor:
    """By way of float16, since GPUs before Ada cannot convert FP8."""
    bits = codes.to(tl.uint16)
    return ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True).to(
        tl.float32
    ) * 256


@triton.jit
def weight_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    BITS: tl.constexpr,
    INTEGER: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Returns `[ROWS, DEPTH]` weights in float32, from the column `start`. `rows` is `[ROWS, 1]`.

    Each aligned `RUN` of columns lies in one group. Scales that are `int8` hold the bits of FP8.
    """
    if BITS == 8:
        columns = start + tl.arange(0, DEPTH)[None, :]
        tile = tl.load(codes + rows * INPUTS + columns, live & (columns < INPUTS), 0)
    else:
        width: tl.constexpr = (INPUTS + 1) // 2
        pairs = tl.multiple_of(start // 2, DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, :]
        both = tl.load(codes + rows * width + pairs, live & (pairs < width), 0)
        tile = tl.interleave(both & 15, both >> 4)
    if INTEGER:
        values = tile.to(tl.float32)
    elif BITS == 8:
        values = _fp8(tile)
    else:
        values = _fp8((tile & 8) << 4 | (tile & 7) << 2) * 64
    values = tl.reshape(values, (ROWS, DEPTH // RUN, RUN))

    firsts = start + tl.arange(0, DEPTH // RUN)[None, :] * RUN
    cells = rows * GROUPS + tl.load(groups + firsts, firsts < INPUTS, 0)
    inside = live & (firsts < INPUTS)
    stored = tl.load(scales + cells, inside, 0)
    if scales.dtype.element_ty == tl.uint8:
        scale = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif scales.dtype.element_ty == tl.int8:
        scale = _fp8(stored.to(tl.uint8, bitcast=True))
    else:
        scale = stored.to(tl.float32)
    if factors is not None:
        scale *= tl.load(factors + rows, live, 0.0)
    if zeros is not None:
        values -= tl.load(zeros + cells, inside, 0).to(tl.float32)[:, :, None]
    elif INTEGER:
        values -= 1 << (BITS - 1)
    return tl.reshape(values * scale[:, :, None], (ROWS, DEPTH))


@triton.jit(do_not_specialize=["tokens"])
def quantized_linear(
    x: tl.tensor,
    codes: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: int,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    groups: tl.tensor,
    GROUPS: tl.constexpr,
    BITS: tl.constexpr,
    INTEGER: tl.constexpr,
    RUN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Grid: tiles of tokens, tiles of outputs.

    The weights are the left operand, which Hopper's tensor cores can take from registers.
    """
    own = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :]
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    sums, live = tl.zeros((ROWS, TOKENS), tl.float32), rows < OUTPUTS
    for start in range(0, INPUTS, DEPTH):
        left = weight_tile(
            codes, scales, zeros, factors, groups, rows, live, start,
            INPUTS, GROUPS, BITS, INTEGER, RUN, ROWS, DEPTH,
        )  # fmt: skip
        depth = start + tl.arange(0, DEPTH)[:, None]
        right = tl.load(x + own * INPUTS + depth, (own < tokens) & (depth < INPUTS), 0.0)
        sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + rows, live, 0.0).to(tl.float32)
    tl.store(out + own * OUTPUTS + rows, sums.to(out.dtype.element_ty), live & (own < tokens))
