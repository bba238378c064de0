"""Matrices that a checkpoint stores quantized, and the layouts that several formats share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from pd_engine.checkpoint.options import Options
from pd_engine.kernels.scheme import Code, Scheme
from pd_engine.layers.formats.grid import Grid
from pd_engine.layers.formats.interface import Matrix
from pd_engine.layers.tensor_slice import TensorSlice

if TYPE_CHECKING:
    from pd_engine.kernels.quantized import Quantized
    from pd_engine.layers.loader import Loader

TENSOR, CHANNEL = (None, None), (1, None)
"""Cells of a `Grid`."""


@dataclass(frozen=True)
class Stored:
    code: Code
    codes: Grid
    scales: Grid
    """Scales of `float16` or `bfloat16` are kept in whichever float the checkpoint has."""
    zeros: Grid | None = None
    factor: Grid | None = None
    """A second scale."""
    factor_divides: bool = False
    group_index: str | None = None
    """The suffix of a tensor that names each column's group."""
    shuffled: bool = False
    """Otherwise that tensor may be missing, and must have the groups in turn."""
    shape_suffix: str | None = None
    """That of a tensor which repeats the matrix's shape."""

    @cached_property
    def scheme(self) -> Scheme:
        parts = self.zeros is not None, self.factor is not None
        return Scheme(self.code, self.scales.cell[1], self.scales.dtype, *parts, self.shuffled)

    def slices(self, matrix: Matrix) -> list[TensorSlice]:
        grids = [grid for grid in (self.codes, self.scales, self.zeros, self.factor) if grid]
        slices = [grid.slice(matrix) for grid in grids]
        if other := self.scales.other_suffix:
            slices.append(self.scales.slice(matrix, other))
        if self.shape_suffix:
            slices.append(TensorSlice.whole(matrix.name + self.shape_suffix, 2))
        return [*slices, self.index_slice(matrix)] if self.group_index else slices

    def index_slice(self, matrix: Matrix) -> TensorSlice:
        return TensorSlice(f"{matrix.name}{self.group_index}", (matrix.inputs,), (matrix.columns,))

    def read(self, loader: Loader, matrix: Matrix) -> Quantized:
        # These import torch, which a model's config must be read without.
        from pd_engine.kernels.quantized import Quantized
        from pd_engine.layers.formats import reading

        held = self.scheme.groups(matrix.inputs, matrix.columns)
        index = self.index_slice(matrix) if self.group_index else None
        groups = reading.read_groups(loader, self.scheme, matrix, index)
        scaled = replace(matrix, columns=range(matrix.inputs)) if self.shuffled else matrix
        factors = None
        if self.factor:
            factors = reading.read_grid(loader, self.factor, matrix)[:, 0]
            factors = factors.reciprocal() if self.factor_divides else factors
        return Quantized(
            self.code,
            reading.read_codes(loader, self.codes, matrix),
            groups - held.start,
            reading.read_grid(loader, self.scales, scaled),
            reading.read_grid(loader, self.zeros, scaled) if self.zeros else None,
            factors,
        )


def fp8(cell: tuple[int | None, int | None], scale: str = ".weight_scale") -> Stored:
    return Stored(Code.FP8, Grid(".weight", "float8_e4m3fn"), Grid(scale, "float32", cell))


def mxfp8() -> Stored:
    return replace(fp8(CHANNEL), scales=Grid(".weight_scale", "uint8", (1, 32)))


def mxfp4(codes: str) -> Stored:
    """One power of two scales each 32 weights."""
    return Stored(Code.FP4, _fp4_codes(codes), Grid(".weight_scale", "uint8", (1, 32)))


def nvfp4(codes: str, factor: str, group: int) -> Stored:
    """An FP8 scales each group, and a float32 scales those."""
    scales = Grid(".weight_scale", "float8_e4m3fn", (1, group))
    return Stored(Code.FP4, _fp4_codes(codes), scales, factor=Grid(factor, "float32", TENSOR))


def _fp4_codes(suffix: str) -> Grid:
    return Grid(suffix, "uint8", packed="columns", bits=4)


def group_size(options: Options, key: str) -> int | None:
    """-1 means a whole row."""
    return None if options.fields.get(key) == -1 else options.positive(key, int, 128)


def block_size(options: Options, key: str) -> tuple[int, int]:
    size = options.get(key, tuple[int, int])
    if min(size) < 1:
        raise options.refusal(key, "is invalid: both sides must be above 0")
    return size
