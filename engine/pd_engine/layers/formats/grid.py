"""How one of a checkpoint's tensors covers a matrix. Formats are written in terms of this."""

from dataclasses import dataclass
from typing import Literal

from pd_engine.layers.formats.interface import Matrix
from pd_engine.layers.tensor_slice import TensorSlice

_ELEMENT_BITS = {"int32": 32, "uint8": 8}


@dataclass(frozen=True)
class Grid:
    """A tensor with one value for each *cell* of a matrix, such as a code or a block's scale."""

    suffix: str
    """It follows the matrix's name."""
    dtype: str
    cell: tuple[int | None, int | None] = 1, 1
    """How many rows and columns share a value. None means all of them."""
    transposed: bool = False
    packed: Literal["rows", "columns"] | None = None
    """The direction in which one element holds several consecutive values, the first lowest."""
    bits: int = 8
    """Of each packed value."""
    order: tuple[int, ...] = ()
    """Where each of an element's values lies within it, if they are not in turn."""
    offset: int = 0
    """It is added to each element, with overflow, before that is unpacked."""
    depth: int = 1
    """The tensor has one more dimension of this size, into which each row is folded."""
    other_suffix: str | None = None
    """What some writers use in place of `suffix`."""

    @property
    def values_per_element(self) -> tuple[int, int]:
        """Down and across."""
        count = _ELEMENT_BITS[self.dtype] // self.bits * self.depth if self.packed else 1
        return (count, 1) if self.packed == "rows" else (1, count)

    def cell_size(self, matrix: Matrix) -> tuple[int, int]:
        (height, width), outputs, inputs = self.cell, matrix.outputs, matrix.inputs
        return min(height or outputs, outputs), min(width or inputs, inputs)

    def is_transposed(self, matrix: Matrix) -> bool:
        return self.transposed != bool(matrix.stack and matrix.stack.transposed)

    def elements(self, matrix: Matrix) -> tuple[range, range]:
        """The rows and columns of elements that cover the rank's part, before any transposition."""
        (height, width), (down, across) = self.cell_size(matrix), self.values_per_element
        return _covering(matrix.rows, height * down), _covering(matrix.columns, width * across)

    def slice(self, matrix: Matrix, suffix: str | None = None) -> TensorSlice:
        (height, width), (down, across) = self.cell_size(matrix), self.values_per_element
        shape = [-(-matrix.outputs // (height * down)), -(-matrix.inputs // (width * across))]
        ranges, suffix, stack = list(self.elements(matrix)), suffix or self.suffix, matrix.stack
        if self.is_transposed(matrix):
            shape, ranges = shape[::-1], ranges[::-1]
        # One value for a whole tensor is also one for all the experts in it.
        if stack and self.cell != (None, None):
            shape, ranges = [stack.count, *shape], [range(stack.index, stack.index + 1), *ranges]
        if stack and stack.bare:
            suffix = "" if suffix == ".weight" else suffix.replace(".", "_")
        if self.depth > 1:
            shape, ranges = [*shape, self.depth], [*ranges, range(self.depth)]
        return TensorSlice(matrix.name + suffix, tuple(shape), tuple(ranges))


def _covering(part: range, size: int) -> range:
    return range(part.start // size, part[-1] // size + 1) if part else range(0)
