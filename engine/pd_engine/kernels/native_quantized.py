"""Packs a quantized weight into the panels that `csrc/quantized.h` describes."""

import struct
from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from pd_engine.kernels.huge_pages import HugePages
from pd_engine.kernels.quantized import ACTIVATION_BLOCK, Quantized, row_chunks
from pd_engine.kernels.scheme import SCALE_DTYPES

_HEADER = struct.Struct("8l 3P")
"""`struct quantized`"""
_ALIGNMENT = 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def pack_quantized(
    weights: Sequence[Quantized], panel_rows: int, memory: HugePages, activation_bits: int
) -> Tensor:
    """Returns a `struct quantized`, followed by all that it points to.

    Each panel is divided evenly among `weights`, which are one matrix, or a gate and its up. Integer
    codes in whole blocks multiply activations that are rounded to `activation_bits`, unless it is 0.
    """
    first = weights[0]
    for weight in weights:
        _check(weight, first)
    (outputs, inputs), groups = first.shape, first.scales.shape[1]
    per_word = 32 // first.code.bits
    group_ends, columns = _arrange(first.groups, groups, per_word)
    in_blocks = columns is None and not (group_ends * per_word % ACTIVATION_BLOCK).any()
    depth, rows = int(group_ends[-1]), panel_rows // len(weights)
    panels = -(-outputs // rows)

    row_bytes = groups * first.scales.itemsize, groups * (first.zeros is not None)
    zeros_at, factors_at = accumulate(panel_rows * size for size in row_bytes)
    codes_at = _aligned(factors_at + 4 * panel_rows * (first.factors is not None), 2 * panel_rows)
    panel_bytes = codes_at + 4 * panel_rows * depth
    tables = group_ends if columns is None else torch.cat([group_ends, columns])
    panels_at = _aligned(_HEADER.size + tables.nbytes, _ALIGNMENT)

    data = memory.empty(1, panels_at + panels * panel_bytes, torch.uint8)[0]
    address = data.data_ptr()
    header = _HEADER.pack(
        first.code,
        SCALE_DTYPES.index(str(first.scales.dtype).removeprefix("torch.")),
        depth,
        activation_bits if first.code.is_integer and in_blocks else 0,
        0 if first.zeros is None else zeros_at,
        0 if first.factors is None else factors_at,
        codes_at,
        panel_bytes,
        address + panels_at,
        address + _HEADER.size,
        0 if columns is None else address + _HEADER.size + group_ends.nbytes,
    )
    header += tables.numpy().tobytes()
    data[: len(header)] = torch.frombuffer(bytearray(header), dtype=torch.uint8)

    for chunk in row_chunks(outputs, inputs, rows):
        out = data[panels_at:].view(panels, panel_bytes)[chunk.start // rows :]
        parts = [weight[chunk] for weight in weights]
        _transpose([part.scales for part in parts], rows, out)
        if first.zeros is not None:
            _transpose([part.zeros for part in parts], rows, out[:, zeros_at:])
        if first.factors is not None:
            _transpose([part.factors for part in parts], rows, out[:, factors_at:])
        _transpose([_words(part, columns) for part in parts], rows, out[:, codes_at:])
    return data


def _check(weight: Quantized, like: Quantized) -> None:
    """The C code sees only addresses."""
    inputs, groups = like.shape[1], like.scales.shape[1]
    kinds = [
        (w.code, w.codes.shape, w.scales.dtype, w.zeros is None, w.factors is None)
        for w in (weight, like)
    ]
    if kinds[0] != kinds[1] or not torch.equal(weight.groups, like.groups):
        raise ValueError("a gate and its up projection must be quantized alike")
    if (
        weight.codes.shape[1] != inputs
        or not 0 <= weight.groups.min() <= weight.groups.max() < groups
    ):
        raise ValueError(
            f"each of {weight.codes.shape[1]} columns must name one of {groups} groups"
        )


def _arrange(groups: Tensor, count: int, per_word: int) -> tuple[Tensor, Tensor | None]:
    """Sorts the columns by group, and pads each group to whole words.

    Returns each group's end in words and, unless nothing moved, the column at each place or -1.
    """
    sizes = groups.bincount(minlength=count)
    padding = -sizes % per_word
    ends = (sizes + padding).cumsum(0)
    sorted_groups, order = groups.sort(stable=True)
    in_order = torch.arange(len(groups))
    if not padding.any() and torch.equal(order, in_order):
        return (ends // per_word).int(), None
    columns = torch.full((int(ends[-1]),), -1)
    columns[in_order + (padding.cumsum(0) - padding)[sorted_groups]] = order
    return (ends // per_word).int(), columns.int()


def _words(weight: Quantized, columns: Tensor | None) -> Tensor:
    codes = weight.codes if columns is None else weight.codes.index_select(1, columns.clamp(min=0))
    words = codes.clone(memory_format=torch.contiguous_format).view(torch.int32)
    return words if weight.code.bits == 8 else words[:, ::2] | words[:, 1::2] << 4


def _transpose(parts: Sequence[Tensor | None], rows: int, out: Tensor) -> None:
    """Writes `rows` rows of each part to the start of each panel of `out`, column by column."""
    halves = []
    for part in parts:
        assert part is not None
        part = part.view(_INTEGERS[part.itemsize]).reshape(len(part), -1)
        halves.append(F.pad(part, (0, 0, 0, -len(part) % rows)).unflatten(0, (-1, rows)))
    panels = torch.cat(halves, 1).transpose(1, 2)
    out[: len(panels), : panels[0].nbytes].view(panels.dtype).view(panels.shape).copy_(panels)


def _aligned(size: int, alignment: int) -> int:
    return size + -size % alignment
