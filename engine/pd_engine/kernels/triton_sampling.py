"""The Triton kernels of sampling: seeded noise, and the cutoffs of `top_k` and `top_p`."""

# Triton ships no types.
# mypy: allow-untyped-decorators

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray


def keccak_table() -> NDArray[np.int64]:
    """The constants of Keccak-f[1600], derived as FIPS 202 defines them.

    Row 0 has each lane's rotation, and row 1 has each round's constant. Both are padded to 32.
    """
    table = np.zeros((2, 32), np.uint64)
    x, y = 1, 0
    for step in range(24):
        table[0, x + 5 * y] = (step + 1) * (step + 2) // 2 % 64
        x, y = y, (2 * x + 3 * y) % 5
    register = 1
    for round_number in range(24):
        for bit in range(7):
            table[1, round_number] |= np.uint64((register & 1) << (2**bit - 1))
            register = (register << 1) ^ (0x171 if register & 0x80 else 0)
    return table.view(np.int64)


@triton.jit
def noise(keys: tl.tensor, table: tl.tensor, out: tl.tensor, COUNT: tl.constexpr) -> None:
    """Grid: rows. Turns SHAKE-128 of a row's three 64-bit keys into exponential waiting times.

    The hash's state is 25 lanes of 64 bits, so one warp holds it with a lane in each thread.
    """
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, 32)
    state = tl.load(keys + 3 * row + lanes, mask=lanes < 3, other=0)
    # SHAKE's padding starts after the message, and ends in the top bit of its 21 lanes of input.
    state = tl.where(lanes == 3, 0x1F, state).to(tl.uint64)
    state |= (lanes == 20).to(tl.uint64) << 63
    for first in range(0, COUNT, 42):
        state = _permute(state, table)
        for half in tl.static_range(2):
            bits = (state >> (32 * half)) & 0xFFFFFFFF
            uniform = (bits.to(tl.float64) + 0.5) / 4294967296.0
            at = first + 2 * lanes + half
            wait = (-tl.log(uniform)).to(tl.float32)
            tl.store(out + row * COUNT + at, wait, mask=(lanes < 21) & (at < COUNT))


@triton.jit
def _permute(state: tl.tensor, table: tl.tensor) -> tl.tensor:
    """Keccak-f[1600]. Lane `x + 5 * y` is at column x and row y, and no lane reads the 7 spare ones."""
    lanes = tl.arange(0, 32)
    x, y = lanes % 5, lanes // 5 % 5
    rotations = tl.load(table + lanes).to(tl.uint64)
    for round_number in range(24):
        parity = state
        for offset in tl.static_range(1, 5):
            parity ^= tl.gather(state, x + (y + offset) % 5 * 5, 0)
        right = tl.gather(parity, (x + 1) % 5, 0)
        state ^= tl.gather(parity, (x + 4) % 5, 0) ^ ((right << 1) | (right >> 63))
        state = (state << rotations) | (state >> ((64 - rotations) & 63))
        state = tl.gather(state, (x + 3 * y) % 5 + 5 * x, 0)
        second, third = (
            tl.gather(state, (x + 1) % 5 + 5 * y, 0),
            tl.gather(state, (x + 2) % 5 + 5 * y, 0),
        )
        state ^= (second | third) ^ second  # the bits of `third` that `second` lacks
        constant = tl.load(table + 32 + round_number + lanes, mask=lanes == 0, other=0)
        state ^= constant.to(tl.uint64)
    return state


@triton.jit(do_not_specialize=["top_k", "top_p"])
def cutoffs(
    weights: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Grid: rows. Each limit costs ten passes over the row, whatever its value, and no sort."""
    row = tl.program_id(0).to(tl.int64)
    weights += row * WIDTH
    k, p = tl.load(top_k + row), tl.load(top_p + row)
    lightest = tl.zeros([], tl.float32)
    if k < WIDTH:
        lightest = _highest_threshold(weights, k, WIDTH, TILE, COUNTING=True)
    if p < 1:
        left = _totals(weights, lightest + tl.zeros([8], tl.float32), WIDTH, TILE, COUNTING=False)
        found = _highest_threshold(weights, p * tl.max(left, axis=0), WIDTH, TILE, COUNTING=False)
        lightest = tl.minimum(tl.maximum(found, lightest), 1.0)
    tl.store(out + row, lightest)


@triton.jit
def _highest_threshold(
    weights: tl.tensor,
    wanted: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    COUNTING: tl.constexpr,
) -> tl.tensor:
    """The highest threshold at or above which the weights' count, or sum, reaches `wanted`.

    Floats from 0 to 1 are ordered as their 30 bits are. Each pass tries all values of the next three.
    """
    digits, found = tl.arange(0, 8), tl.zeros([], tl.int32)
    for settled in range(0, 30, 3):
        candidates = found + (digits << (27 - settled))
        totals = _totals(weights, candidates.to(tl.float32, bitcast=True), WIDTH, TILE, COUNTING)
        found = tl.max(tl.where(totals >= wanted, candidates, found), axis=0)
    return found.to(tl.float32, bitcast=True)


@triton.jit
def _totals(
    weights: tl.tensor,
    thresholds: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    COUNTING: tl.constexpr,
) -> tl.tensor:
    """For each of 8 thresholds, the count or the sum of the weights at or above it."""
    totals = tl.zeros([8, TILE], tl.float32)
    for first in tl.range(0, WIDTH, TILE, num_stages=3):
        columns = first + tl.arange(0, TILE)
        tile = tl.load(weights + columns, mask=columns < WIDTH, other=-1.0)[None, :]
        if COUNTING:
            totals += tl.where(tile >= thresholds[:, None], 1.0, 0.0)
        else:
            totals += tl.where(tile >= thresholds[:, None], tile, 0.0)
    return tl.sum(totals, axis=1)
