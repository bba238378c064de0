"""The Triton kernels of a mixture of experts.

A *pair* is a token and one of its choices, numbered `token * CHOSEN + choice`. The activations
between the kernels have one row for each pair, which is written only if this rank holds its expert.
"""

# Triton ships no types.
# mypy: allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl

from pd_engine.kernels.triton_quantized import weight_tile

_LOWEST = tl.constexpr(-1e38)
"""The rank of a NaN. It is above that of what is closed, and twice it is still finite."""


@triton.jit(do_not_specialize=["tokens"])
def router_logits(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    logits: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Grid: tiles of tokens, tiles of experts."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        depth = start + tl.arange(0, DEPTH)
        across, down = depth[None, :], depth[:, None]
        left = tl.load(x + rows * WIDTH + across, (rows < tokens) & (across < WIDTH), 0.0)
        right = tl.load(weight + columns * WIDTH + down, (columns < EXPERTS) & (down < WIDTH), 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + columns, columns < EXPERTS, 0.0).to(tl.float32)
    tl.store(logits + rows * EXPERTS + columns, sums, (rows < tokens) & (columns < EXPERTS))


@triton.jit
def route(
    logits: tl.tensor,
    selection_bias: tl.tensor,
    numbers: tl.tensor,
    weights: tl.tensor,
    scale: float,
    CHOSEN: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    GROUP_LEADERS: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZED: tl.constexpr,
    GROUPS_TILE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    CHOSEN_TILE: tl.constexpr,
) -> None:
    """Grid: tokens. The experts lie in a tile with one row for each group."""
    token, closed = tl.program_id(0).to(tl.int64), float("-inf")
    groups, places = tl.arange(0, GROUPS_TILE), tl.arange(0, SIZE_TILE)[None, :]
    experts = groups[:, None] * GROUP_SIZE + places
    inside = (groups[:, None] < GROUPS) & (places < GROUP_SIZE)
    ranks = tl.load(logits + token * GROUPS * GROUP_SIZE + experts, inside, closed)
    if SIGMOID:
        scores = tl.sigmoid(ranks)
    else:
        scores = tl.exp(ranks - tl.max(ranks))
        scores /= tl.sum(scores)
    if selection_bias is not None:
        ranks = scores + tl.load(selection_bias + experts, inside, 0.0)
    ranks = tl.where(inside, tl.where(ranks > _LOWEST, ranks, _LOWEST), closed)

    if CHOSEN_GROUPS < GROUPS:
        group_ranks = tl.max(ranks, 1)
        if GROUP_LEADERS == 2:
            group_ranks += tl.max(
                tl.where(places == tl.argmax(ranks, 1)[:, None], closed, ranks), 1
            )
        for _ in range(CHOSEN_GROUPS):
            group_ranks = tl.where(groups == tl.argmax(group_ranks, 0), closed, group_ranks)
        ranks = tl.where(group_ranks[:, None] == closed, ranks, closed)

    choices = tl.arange(0, CHOSEN_TILE)
    chosen, chosen_scores = tl.zeros((CHOSEN_TILE,), tl.int32), tl.zeros((CHOSEN_TILE,), tl.float32)
    for choice in range(CHOSEN):
        best = tl.min(tl.where(ranks == tl.max(ranks), experts, GROUPS * GROUP_SIZE))
        taken = inside & (experts == best)
        chosen = tl.where(choices == choice, best, chosen)
        score = tl.sum(tl.where(taken, scores, 0.0))
        chosen_scores = tl.where(choices == choice, score, chosen_scores)
        ranks = tl.where(taken, closed, ranks)
    if NORMALIZED:
        chosen_scores /= tl.sum(chosen_scores) + 1e-20
    tl.store(numbers + token * CHOSEN + choices, chosen, choices < CHOSEN)
    tl.store(weights + token * CHOSEN + choices, chosen_scores * scale, choices < CHOSEN)


@triton.jit(do_not_specialize=["pairs"])
def sort_pairs(
    numbers: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    pairs: int,
    FIRST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Grid: held experts. Lists their pairs in `order`, one expert after another, and counts them."""
    expert, earlier = FIRST + tl.program_id(0), tl.zeros((TILE,), tl.int32)
    for start in range(0, pairs, TILE):
        at = start + tl.arange(0, TILE)
        chosen = tl.load(numbers + at, at < pairs, -1)
        earlier += ((chosen >= FIRST) & (chosen < expert)).to(tl.int32)
    first = tl.sum(earlier)
    end = first
    for start in range(0, pairs, TILE):
        at = start + tl.arange(0, TILE)
        own = (tl.load(numbers + at, at < pairs, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own, 0) - 1, at, own != 0)
        end += tl.sum(own)
    tl.store(counts + tl.program_id(0), end - first)


@triton.jit
def grouped_linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    groups: tl.tensor,
    GROUPS: tl.constexpr,
    BITS: tl.constexpr,
    INTEGER: tl.constexpr,
    RUN: tl.constexpr,
    HELD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    HELD_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Grid: tiles of outputs within tiles of pairs, of which there may be too many.

    Each tile of pairs belongs to one expert. `PAIRS_A_ROW` pairs share a row of `x`. If there are
    `scales`, then `weight` holds codes, and the arguments up to `RUN` are those of `weight_tile`.
    """
    column_tiles: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile, held = tl.program_id(0) // column_tiles, tl.arange(0, HELD_TILE)
    sizes = tl.load(counts + held, held < HELD, 0)
    tiles = (sizes + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert < HELD:
        places = (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)[:, None]
        live = places < tl.load(counts + expert)
        pairs = tl.load(order + tl.sum(tl.where(earlier, sizes, 0)) + places, live, 0).to(tl.int64)
        columns = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        weight_rows = expert.to(tl.int64) * OUTPUTS + columns
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, INPUTS, DEPTH):
            depth = start + tl.arange(0, DEPTH)
            across, down = depth[None, :], depth[:, None]
            left = tl.load(
                x + pairs // PAIRS_A_ROW * INPUTS + across, live & (across < INPUTS), 0.0
            )
            if scales is None:
                inside = (columns < OUTPUTS) & (down < INPUTS)
                right = tl.load(weight + weight_rows * INPUTS + down, inside, 0.0)
            else:
                own = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[:, None]
                widened = weight_tile(
                    weight, scales, zeros, factors, groups + expert * INPUTS,
                    expert.to(tl.int64) * OUTPUTS + own, own < OUTPUTS, start,
                    INPUTS, GROUPS, BITS, INTEGER, RUN, COLUMNS, DEPTH,
                )  # fmt: skip
                right = tl.trans(widened.to(left.dtype))
            sums = tl.dot(left, right, sums, input_precision="ieee")
        if bias is not None:
            sums += tl.load(bias + weight_rows, columns < OUTPUTS, 0.0).to(tl.float32)
        target = out + pairs * OUTPUTS + columns
        tl.store(target, sums.to(out.dtype.element_ty), live & (columns < OUTPUTS))


@triton.jit
def expert_gating(
    gate_up: tl.tensor,
    numbers: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    sharpness: float,
    offset: float,
    limit: float,
    FIRST: tl.constexpr,
    HELD: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Grid: pairs, tiles of a row. `weights` is None unless they multiply the inputs."""
    pair = tl.program_id(0).to(tl.int64)
    own = tl.load(numbers + pair) - FIRST
    if (own >= 0) & (own < HELD):
        columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
        row, inside = gate_up + pair * 2 * WIDTH + columns, columns < WIDTH
        gate = tl.load(row, inside, 0.0).to(tl.float32)
        up = tl.load(row + WIDTH, inside, 0.0).to(tl.float32)
        if weights is not None:
            weight = tl.load(weights + pair)
            gate, up = gate * weight, up * weight
        # These comparisons keep a NaN, which `tl.minimum` would replace by the limit.
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        product = gate * tl.sigmoid(sharpness * gate) * (up + offset)
        tl.store(out + pair * WIDTH + columns, product.to(out.dtype.element_ty), inside)


@triton.jit
def combine(
    results: tl.tensor,
    numbers: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    FIRST: tl.constexpr,
    HELD: tl.constexpr,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Grid: tokens, tiles of a row. `weights` is None if they have multiplied the inputs."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    for choice in tl.static_range(CHOSEN):
        pair = token * CHOSEN + choice
        own = tl.load(numbers + pair) - FIRST
        inside = columns < tl.where((own >= 0) & (own < HELD), WIDTH, 0)
        result = tl.load(results + pair * WIDTH + columns, inside, 0.0).to(tl.float32)
        if weights is not None:
            result *= tl.load(weights + pair)
        total += result
    tl.store(out + token * WIDTH + columns, total.to(out.dtype.element_ty), columns < WIDTH)
