"""Paged attention in Triton, on queries that are rotated and KV that is stored.

A *row* is one token's query for one of the `GROUP` heads that share a KV head, so that each key is
read once for all of them. `ROWS`, `KEYS` and `FEATURES` are a tile's sides. Softmax is in base 2.
"""

# Triton ships no types.
# mypy: allow-untyped-decorators

import triton
import triton.language as tl

# A batch's tensors may be slices of one buffer, so even their alignment changes between steps.
_VARYING = ["block_tables", "lengths", "table_width"]


@triton.jit(do_not_specialize=[*_VARYING, "query_starts", "first_sequence"])
def prefill(
    queries: tl.tensor,
    cache: tl.tensor,
    block_tables: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    out: tl.tensor,
    first_sequence: int,
    table_width: int,
    scale: float,
    block_stride: int,
    head_stride: int,
    value_offset: int,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Grid: tiles of the longest chunk's rows, KV heads, sequences from `first_sequence`."""
    kv_head, sequence = tl.program_id(1).to(tl.int64), first_sequence + tl.program_id(2)
    start = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - start
    # The last tiles see the most keys, so they start first.
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS
    if first_row >= count * GROUP:
        return

    rows, features = first_row + tl.arange(0, ROWS), tl.arange(0, FEATURES)
    heads = ((start + rows // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    at = heads[:, None] * HEAD_SIZE + features[None, :]
    mask = (rows < count * GROUP)[:, None] & (features < HEAD_SIZE)[None, :]
    length = tl.load(lengths + sequence)
    attended, _ = _attend(
        tl.load(queries + at, mask=mask, other=0.0),
        length - count + rows // GROUP + 1,
        0,
        tl.minimum(length, length - count + (first_row + ROWS - 1) // GROUP + 1),
        cache + kv_head * head_stride,
        block_tables + sequence * table_width,
        scale,
        block_stride,
        value_offset,
        HEAD_SIZE,
        BLOCK_SIZE,
        ROWS,
        KEYS,
        FEATURES,
    )
    tl.store(out + at, attended.to(out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=_VARYING)
def decode(
    queries: tl.tensor,
    cache: tl.tensor,
    block_tables: tl.tensor,
    lengths: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    table_width: int,
    scale: float,
    block_stride: int,
    head_stride: int,
    value_offset: int,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Grid: sequences, KV heads, splits. Each split attends over its share of the context.

    The shares follow from the length on the device, so one captured launch serves any length.
    `parts` is `[sequences, heads, splits, head size]`, and `log_totals` has one number for each.
    """
    sequence, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    split, splits = tl.program_id(2), tl.num_programs(2)
    length = tl.load(lengths + sequence)
    share = tl.cdiv(length, splits * KEYS) * KEYS
    end = tl.minimum(length, (split + 1) * share)

    rows, features = tl.arange(0, ROWS), tl.arange(0, FEATURES)
    heads = (sequence * KV_HEADS + kv_head) * GROUP + rows
    mask = (rows < GROUP)[:, None] & (features < HEAD_SIZE)[None, :]
    attended, log_total = _attend(
        tl.load(queries + heads[:, None] * HEAD_SIZE + features[None, :], mask=mask, other=0.0),
        end + tl.zeros([ROWS], tl.int32),
        split * share,
        end,
        cache + kv_head * head_stride,
        block_tables + sequence * table_width,
        scale,
        block_stride,
        value_offset,
        HEAD_SIZE,
        BLOCK_SIZE,
        ROWS,
        KEYS,
        FEATURES,
    )
    at = heads * splits + split
    tl.store(parts + at[:, None] * HEAD_SIZE + features[None, :], attended, mask=mask)
    tl.store(log_totals + at, log_total, mask=rows < GROUP)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    splits: int,
    HEAD_SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Grid: every head of every decode. Averages its splits by their softmax totals."""
    head = tl.program_id(0).to(tl.int64)
    numbers, features = tl.arange(0, MAX_SPLITS), tl.arange(0, FEATURES)
    at, inside = head * splits + numbers, features < HEAD_SIZE
    logs = tl.load(log_totals + at, mask=numbers < splits, other=float("-inf"))
    # Padding has only empty splits, whose totals are all -inf.
    weights = tl.exp2(logs - tl.maximum(tl.max(logs, axis=0), -1e30))
    mask = (numbers < splits)[:, None] & inside[None, :]
    part = tl.load(parts + at[:, None] * HEAD_SIZE + features[None, :], mask=mask, other=0.0)
    merged = tl.sum(part * weights[:, None], axis=0) / tl.maximum(tl.sum(weights, axis=0), 1.0)
    tl.store(out + head * HEAD_SIZE + features, merged.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _attend(
    queries: tl.tensor,
    visible: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    head_cache: tl.tensor,
    table: tl.tensor,
    scale: float,
    block_stride: int,
    value_offset: int,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Attends over the positions from `begin` to `end`, each row only below its `visible`.

    Returns the result and the log of the softmax's total: zeros and -inf for an empty range.
    """
    features = tl.arange(0, FEATURES)
    peak = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, FEATURES], tl.float32)
    for start in range(begin, end, KEYS):
        positions = start + tl.arange(0, KEYS)
        blocks = tl.load(table + positions // BLOCK_SIZE, mask=positions < end, other=0)
        rows = blocks.to(tl.int64) * block_stride + positions % BLOCK_SIZE * HEAD_SIZE
        at = head_cache + rows[:, None] + features[None, :]
        # What lies past `end` must not be loaded: a weight of zero does not hide a NaN.
        mask = (positions < end)[:, None] & (features < HEAD_SIZE)[None, :]
        keys = tl.load(at, mask=mask, other=0.0)
        values = tl.load(at + value_offset, mask=mask, other=0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(positions[None, :] < visible[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        shrink, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        total = total * shrink + tl.sum(weights, axis=1)
        sums = tl.dot(
            weights.to(values.dtype), values, sums * shrink[:, None], input_precision="ieee"
        )
        peak = new_peak
    # The peak's own weight is 1, so only an empty range has a total below that.
    total = tl.maximum(total, 1.0)
    return sums / total[:, None], peak + tl.log2(total)
