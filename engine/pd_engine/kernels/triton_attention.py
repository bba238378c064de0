"""Paged attention in Triton, on queries that are rotated and KV that is stored.

A *row* is one token's query for one of the `GROUP` heads that share a KV head, so that each key is
read once for all of them. A *tile* is `ROWS` rows of one sequence. One program attends one tile over
one *split*, a run of that sequence's context, `KEYS` positions at a time. The softmax is in base 2.

Splits are sized so that the whole batch makes about `target` equal pieces of work. So a long context
is spread over the GPU however many short ones run beside it, and a batch that already fills the GPU
is not split at all. Each program works this out from the lengths on the device, which lets one
captured launch serve any batch. With a window, a tile's splits divide only what its rows can see.

A product's sides must be powers of two. A latent's 576 features are therefore multiplied as 512
`FEATURES`, which are also its values, and 64 `MORE_FEATURES`.
"""

# Triton ships no types.
# mypy: allow-untyped-decorators

import triton
import triton.language as tl

# A batch's tensors may be slices of one buffer, so even their alignment changes between steps.
_VARYING = ["block_tables", "lengths", "query_starts", "table_width"]
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=[*_VARYING, "sequences", "first_part", "target", "window"])
def attend(
    queries: tl.tensor,
    cache: tl.tensor,
    sinks: tl.tensor,
    query_scales: tl.tensor,
    block_tables: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    part_ranges: tl.tensor,
    sequences: int,
    first_part: int,
    target: int,
    table_width: int,
    window: int,
    scale: float,
    value_scale: float,
    query_stride: int,
    block_stride: int,
    head_stride: int,
    value_offset: int,
    DECODES: tl.constexpr,
    SEQUENCES: tl.constexpr,
    SHORTEST_SPLIT: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    LATENT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    FEATURES: tl.constexpr,
    MORE_FEATURES: tl.constexpr,
) -> None:
    """Grid: `(tiles + target) * KV_HEADS` or more, for the sequences of one token or for the others.

    A row that is not split goes straight to `out`. One that is split leaves a result for each split
    in `parts` and `log_totals`, which need `2 * target * KV_HEADS * ROWS` rows from `first_part`.
    `part_ranges` has two numbers for each head of each token: its first part, and how many it has.
    `sinks`, `query_scales`, `WINDOW` and `SOFT_CAP` may be None. An FP8 cache is given as bytes.
    """
    piece, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    sequence, piece, pieces_split_before, share = _find_piece(
        piece,
        lengths,
        query_starts,
        sequences,
        target,
        window,
        WINDOW,
        DECODES,
        SEQUENCES,
        SHORTEST_SPLIT,
        GROUP,
        ROWS,
    )
    if sequence >= sequences:
        return
    start, length = tl.load(query_starts + sequence), tl.load(lengths + sequence)
    count = tl.load(query_starts + sequence + 1) - start
    most_seen = length if WINDOW is None else tl.minimum(length, window)
    splits = tl.maximum(tl.cdiv(most_seen, share), 1)
    split = piece % splits
    # The last tiles see the most keys, so they start first.
    first_row = (tl.cdiv(count * GROUP, ROWS) - 1 - piece // splits) * ROWS
    seen = tl.minimum(length, length - count + (first_row + ROWS - 1) // GROUP + 1)
    earliest = length - count + first_row // GROUP
    first = 0 if WINDOW is None else _first_seen(earliest, window, WINDOW)
    run = tl.cdiv(seen - first, splits * KEYS) * KEYS
    begin, end = first + split * run, tl.minimum(seen, first + (split + 1) * run)

    rows, features = first_row + tl.arange(0, ROWS), tl.arange(0, FEATURES)[None, :]
    tokens, heads = (start + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    real, positions = rows < count * GROUP, length - count + rows // GROUP
    if query_scales is not None:
        scale = scale * tl.load(query_scales + positions, real & (positions >= 0), 1.0)[:, None]
    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # A sink is a key with no value, which the first split has already seen.
        peak = tl.where(split == 0, tl.load(sinks + heads) * _LOG2_E, peak)
        total = tl.where(split == 0, 1.0, total)
    attended, log_total = _softmax_over(
        queries + (tokens * query_stride + heads * HEAD_SIZE)[:, None],
        real,
        0 if WINDOW is None else _first_seen(positions, window, WINDOW),
        tl.minimum(positions + 1, end),
        begin,
        end,
        peak,
        total,
        cache + kv_head.to(tl.int64) * head_stride,
        block_tables + sequence.to(tl.int64) * table_width,
        scale,
        block_stride,
        value_offset,
        WINDOW,
        SOFT_CAP,
        LATENT,
        HEAD_SIZE,
        BLOCK_SIZE,
        ROWS,
        KEYS,
        FEATURES,
        MORE_FEATURES,
    )
    attended, mask = attended * value_scale, real[:, None] & (features < VALUE_SIZE)

    outputs = tokens * (KV_HEADS * GROUP) + heads
    tile_parts = (pieces_split_before + piece - split) * KV_HEADS + kv_head * splits
    firsts = first_part + tile_parts * ROWS + tl.arange(0, ROWS) * splits
    if split == 0:
        tl.store(part_ranges + 2 * outputs, firsts, mask=real)
        tl.store(part_ranges + 2 * outputs + 1, splits + tl.zeros([ROWS], tl.int32), mask=real)
    if splits == 1:
        rounded = attended.to(out.dtype.element_ty)
        tl.store(out + outputs[:, None] * VALUE_SIZE + features, rounded, mask=mask)
    else:
        tl.store(parts + (firsts + split)[:, None] * VALUE_SIZE + features, attended, mask=mask)
        tl.store(log_totals + firsts + split, log_total, mask=real)


@triton.jit
def merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    part_ranges: tl.tensor,
    out: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Grid: every head of every token. Averages a split row's parts by their softmax totals."""
    head = tl.program_id(0).to(tl.int64)
    first, count = tl.load(part_ranges + 2 * head), tl.load(part_ranges + 2 * head + 1)
    if count == 1:
        return
    features = tl.arange(0, FEATURES)
    inside = features < HEAD_SIZE
    peak, total = tl.full([], -1e30, tl.float32), tl.zeros([], tl.float32)
    sums = tl.zeros([FEATURES], tl.float32)
    for done in range(0, count, PARTS):
        numbers = done + tl.arange(0, PARTS)
        logs = tl.load(log_totals + first + numbers, mask=numbers < count, other=float("-inf"))
        at = (first + numbers)[:, None] * HEAD_SIZE + features[None, :]
        some = tl.load(parts + at, mask=(numbers < count)[:, None] & inside[None, :], other=0.0)
        new_peak = tl.maximum(peak, tl.max(logs, axis=0))
        shrink, weights = tl.exp2(peak - new_peak), tl.exp2(logs - new_peak)
        total = total * shrink + tl.sum(weights, axis=0)
        sums = sums * shrink + tl.sum(some * weights[:, None], axis=0)
        peak = new_peak
    merged = (sums / total).to(out.dtype.element_ty)
    tl.store(out + head * HEAD_SIZE + features, merged, mask=inside)


@triton.jit
def _find_piece(
    piece: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    sequences: int,
    target: int,
    window: int,
    WINDOW: tl.constexpr,
    DECODES: tl.constexpr,
    SEQUENCES: tl.constexpr,
    SHORTEST_SPLIT: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Pieces of work are numbered by sequence, then by tile, then by split.

    Returns the piece's sequence, which is `SEQUENCES` past the last piece; its number within that
    sequence; how many pieces of split sequences come before; and the most keys in a split.
    """
    numbers = tl.arange(0, SEQUENCES)
    inside = numbers < sequences
    starts = tl.load(query_starts + numbers, mask=inside, other=0)
    counts = tl.load(query_starts + numbers + 1, mask=inside, other=0) - starts
    contexts = tl.load(lengths + numbers, mask=inside, other=0)
    if WINDOW is not None:
        contexts = tl.minimum(contexts, window)
    tiles = tl.where(counts == 1 if DECODES else counts > 1, tl.cdiv(counts * GROUP, ROWS), 0)
    work = tl.sum(tiles.to(tl.int64) * contexts, axis=0)
    # Any share above the longest context means the same, so capping it keeps it within 32 bits.
    share = tl.minimum(tl.maximum(tl.cdiv(work, target), SHORTEST_SPLIT), 1 << 30).to(tl.int32)
    pieces = tiles * tl.maximum(tl.cdiv(contexts, share), 1)
    before = tl.cumsum(pieces, axis=0) <= piece
    earlier = tl.where(before, pieces, 0)
    return (
        tl.sum(before.to(tl.int32), axis=0),
        piece - tl.sum(earlier, axis=0),
        tl.sum(tl.where(contexts > share, earlier, 0), axis=0),
        share,
    )


@triton.jit
def _first_seen(position: tl.tensor, window: int, WINDOW: tl.constexpr) -> tl.tensor:
    if WINDOW == "chunked":
        first = tl.maximum(position, 0) // window * window
    else:
        first = tl.maximum(position + 1 - window, 0)
    return first


@triton.jit
def _from_fp8(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """An FP8 number's bits are those of a float16 that is 256 times smaller, on any GPU."""
    code = codes.to(tl.uint16)
    bits = tl.where(code & 0x7F == 0x7F, 0x7FFF, (code + (code & 0x80)) << 7).to(tl.uint16)
    return (bits.to(tl.float16, bitcast=True) * 256).to(dtype)


@triton.jit
def _softmax_over(
    query_rows: tl.tensor,
    real: tl.tensor,
    firsts: tl.tensor,
    ends: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    head_cache: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    block_stride: int,
    value_offset: int,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    LATENT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    FEATURES: tl.constexpr,
    MORE_FEATURES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Attends over the positions from `begin` to `end`, each row only from `firsts` to `ends`.

    Returns the result and the log of the softmax's total. A row that sees nothing gets zeros, and
    a log so low that it has no weight in a merge.
    """
    features = tl.arange(0, FEATURES)[None, :]
    queries = tl.load(query_rows + features, real[:, None] & (features < HEAD_SIZE), 0.0)
    if MORE_FEATURES:
        more = FEATURES + tl.arange(0, MORE_FEATURES)[None, :]
        more_queries = tl.load(query_rows + more, real[:, None] & (more < HEAD_SIZE), 0.0)
    fp8: tl.constexpr = head_cache.dtype.element_ty == tl.uint8
    sums, factor = tl.zeros([ROWS, FEATURES], tl.float32), scale * _LOG2_E
    for start in range(begin, end, KEYS):
        positions = start + tl.arange(0, KEYS)
        blocks = tl.load(table + positions // BLOCK_SIZE, mask=positions < end, other=0)
        rows = blocks.to(tl.int64) * block_stride + positions % BLOCK_SIZE * HEAD_SIZE
        # What lies past `end` must not be loaded: a weight of zero does not hide a NaN.
        at, inside = head_cache + rows[:, None], (positions < end)[:, None]
        mask = inside & (features < HEAD_SIZE)
        keys = tl.load(at + features, mask=mask, other=0)
        keys = _from_fp8(keys, queries.dtype) if fp8 else keys
        if LATENT:
            values = keys
        else:
            values = tl.load(at + value_offset + features, mask=mask, other=0)
            values = _from_fp8(values, queries.dtype) if fp8 else values

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if MORE_FEATURES:
            more_keys = tl.load(at + more, mask=inside & (more < HEAD_SIZE), other=0)
            more_keys = _from_fp8(more_keys, queries.dtype) if fp8 else more_keys
            scores = tl.dot(more_queries, tl.trans(more_keys), scores, input_precision="ieee")
        scores *= factor
        if SOFT_CAP is not None:  # 2 * sigmoid(2 * x) - 1 is tanh(x).
            cap: tl.constexpr = SOFT_CAP * _LOG2_E
            scores = (2 * tl.sigmoid(scores * (2 / cap)) - 1) * cap
        seen = positions[None, :] < ends[:, None]
        if WINDOW is not None:
            seen &= positions[None, :] >= firsts[:, None]
        scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        shrink, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        total = total * shrink + tl.sum(weights, axis=1)
        sums = tl.dot(
            weights.to(values.dtype), values, sums * shrink[:, None], input_precision="ieee"
        )
        peak = new_peak
    # The peak's own weight is 1, so only a row that sees nothing has a total below that.
    total = tl.maximum(total, 1.0)
    return sums / total[:, None], peak + tl.log2(total)
