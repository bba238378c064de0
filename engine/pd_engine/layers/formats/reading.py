"""The tensor work of reading quantized matrices. Unlike the formats, it needs torch."""

from dataclasses import replace

import torch
from torch import Tensor

from pd_engine.checkpoint.options import load_failed
from pd_engine.kernels.quantized import Quantized, nibbles, row_chunks
from pd_engine.kernels.rounding import rounded
from pd_engine.kernels.scheme import Scheme
from pd_engine.layers.formats.grid import Grid
from pd_engine.layers.formats.interface import Matrix
from pd_engine.layers.formats.plain import Plain
from pd_engine.layers.loader import Loader
from pd_engine.layers.tensor_slice import TensorSlice

_HALVES = (torch.float16, torch.bfloat16)


def read_codes(loader: Loader, grid: Grid, matrix: Matrix) -> Tensor:
    """A part at a time, since unpacking makes several copies."""
    shape = len(matrix.rows), len(matrix.columns)
    codes = torch.empty(shape, dtype=torch.uint8, device=loader.device)
    for rows in row_chunks(*shape, multiple=64):
        part = replace(matrix, rows=matrix.rows[rows])
        codes[rows] = read_grid(loader, grid, part).view(torch.uint8)
    return codes


def read_grid(loader: Loader, grid: Grid, matrix: Matrix) -> Tensor:
    """Returns a row for each of the rank's rows, with a value for each cell that its columns touch."""
    piece = grid.slice(matrix)
    if grid.other_suffix and piece.name not in loader.source:
        other = grid.slice(matrix, grid.other_suffix)
        piece = other if other.name in loader.source else piece
    dtype, stored = getattr(torch, grid.dtype), loader.source.dtype_of(piece.name)
    if dtype in _HALVES and stored in (*_HALVES, torch.float32):
        dtype = stored
    rows, columns = grid.elements(matrix)
    values = loader.read(piece, dtype=dtype)
    if grid.is_transposed(matrix):
        values = values.view(len(columns), len(rows)).T
    values = values.reshape(len(rows), len(columns), grid.depth)
    if grid.offset:
        values = values + grid.offset
    if grid.packed or dtype == torch.int8:
        values = _bytes(values)
    if grid.packed and grid.bits == 4:
        values = nibbles(values)
    if grid.order:
        values = values[..., grid.order]
    values = values.transpose(1, 2).flatten(0, 1) if grid.packed == "rows" else values.flatten(1)

    (height, width), (down, across) = grid.cell_size(matrix), grid.values_per_element
    first, last = (matrix.columns[end] // width - columns.start * across for end in (0, -1))
    own = torch.arange(matrix.rows.start, matrix.rows.stop, matrix.rows.step, device=loader.device)
    return values[:, first : last + 1].index_select(0, own // height - rows.start * down)


def read_groups(
    loader: Loader, scheme: Scheme, matrix: Matrix, index: TensorSlice | None = None
) -> Tensor:
    """The group of each of the rank's columns, in the whole matrix's numbering."""
    columns = torch.arange(matrix.columns.start, matrix.columns.stop, device=loader.device)
    in_turn = (columns // scheme.group_size(matrix.inputs)).int()
    if index is None or not (scheme.shuffled or index.name in loader.source):
        return in_turn
    groups = loader.read(index, dtype=torch.int32)
    if not scheme.shuffled and not torch.equal(groups, in_turn):
        raise load_failed(
            f"{index.name} shuffles the groups, but the config's desc_act is not true"
        )
    count = len(scheme.groups(matrix.inputs, range(matrix.inputs)))
    if not 0 <= groups.min() <= groups.max() < count:
        raise load_failed(f"{index.name} names a group that is not among the matrix's {count}")
    return groups


def read_rounded(loader: Loader, scheme: Scheme, matrix: Matrix) -> Quantized:
    """It rounds whole groups, so where a rank's columns end changes no value."""
    held, size = scheme.groups(matrix.inputs, matrix.columns), scheme.group_size(matrix.inputs)
    whole = range(held.start * size, min(held.stop * size, matrix.inputs))
    own = slice(matrix.columns.start - whole.start, matrix.columns.stop - whole.start)

    def empty(width: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(len(matrix.rows), width, dtype=dtype, device=loader.device)

    weight = Quantized(
        scheme.code,
        empty(len(matrix.columns), torch.uint8),
        read_groups(loader, scheme, matrix) - held.start,
        empty(len(held), getattr(torch, scheme.scale_dtype)),
        empty(len(held), torch.uint8) if scheme.zeros else None,
    )
    for rows in row_chunks(len(matrix.rows), len(whole)):
        part = replace(matrix, rows=matrix.rows[rows], columns=whole)
        codes, scales, zeros = rounded(Plain().read(loader, part, torch.float32), scheme)
        if not scales.isfinite().all():
            raise load_failed(f"spec.model.quantize: {matrix.name} has a weight that is not finite")
        weight.codes[rows], weight.scales[rows] = codes[:, own], scales
        if weight.zeros is not None and zeros is not None:
            weight.zeros[rows] = zeros
    return weight


def _bytes(values: Tensor) -> Tensor:
    return values.flatten().view(torch.uint8).view(*values.shape[:2], -1)
