"""How a layer names what it needs of a checkpoint."""

import math
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class TensorSlice:
    """The part of one of the checkpoint's tensors that a rank holds."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    ranges: tuple[range, ...]
    """One for each dimension."""

    @classmethod
    def whole(cls, name: str, *shape: int) -> Self:
        return cls(name, shape, tuple(map(range, shape)))

    @property
    def elements(self) -> int:
        return math.prod(map(len, self.ranges))
