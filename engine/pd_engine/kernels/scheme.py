"""The kinds of quantized weight that the kernels multiply by. It needs no torch, so that a model
can be sized without it."""

from dataclasses import dataclass
from enum import IntEnum

_SCALE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "uint8": 1}
SCALE_DTYPES = tuple(_SCALE_BYTES)
"""In the order of `enum scale_type` in `csrc/quantized.h`. A `uint8` n stands for 2 ** (n - 127)."""


class Code(IntEnum):
    """What the bits of one weight mean. The order is that of `enum code` in `csrc/quantized.h`."""

    INT8 = 0
    INT4 = 1
    """Integers are unsigned, and a zero point is subtracted from them."""
    FP8 = 2
    """E4M3"""
    FP4 = 3
    """E2M1"""

    @property
    def bits(self) -> int:
        return 8 if self in (Code.INT8, Code.FP8) else 4

    @property
    def is_integer(self) -> bool:
        return self in (Code.INT8, Code.INT4)

    @property
    def middle(self) -> int:
        """The zero point of integers that state none."""
        return 1 << self.bits - 1


@dataclass(frozen=True)
class Scheme:
    code: Code
    group: int | None = None
    """This many of a row's weights share a scale. If it is unset, the whole row does."""
    scale_dtype: str = "float32"
    zeros: bool = False
    """Each group has a zero point of its own."""
    factors: bool = False
    """Each row has a second scale."""
    shuffled: bool = False
    """A group's columns lie anywhere in the row, as GPTQ's activation order leaves them."""

    def __str__(self) -> str:
        return self.code.name.lower() + (f" in groups of {self.group}" if self.group else "")

    def group_size(self, inputs: int) -> int:
        return min(self.group or inputs, inputs)

    def groups(self, inputs: int, columns: range) -> range:
        """Those that `columns` of a row of `inputs` weights may belong to."""
        size = self.group_size(inputs)
        reach = range(inputs) if self.shuffled else columns
        return range(reach.start // size, -(-reach.stop // size))

    def nbytes(self, rows: int, inputs: int, columns: range) -> int:
        """Of that part of a matrix once it is packed, without the kernels' padding."""
        group_bytes = _SCALE_BYTES[self.scale_dtype] + self.zeros
        codes = -(-len(columns) * self.code.bits // 8)
        return rows * (codes + len(self.groups(inputs, columns)) * group_bytes + 4 * self.factors)
