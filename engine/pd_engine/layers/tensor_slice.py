"""How a layer names what it needs of a checkpoint."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self


class Held(NamedTuple):
    """An amount of a rank's memory."""

    elements: int = 0
    """In the model's dtype."""
    bytes: int = 0


@dataclass(frozen=True)
class TensorSlice:
    """The part of one of the checkpoint's tensors that a rank holds."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    ranges: tuple[range, ...]
    """One for each dimension."""
    becomes: Held | None = None
    """What the rank keeps of it, unless that is each of its elements."""

    @classmethod
    def whole(cls, name: str, *shape: int) -> Self:
        return cls(name, shape, tuple(map(range, shape)))

    @property
    def elements(self) -> int:
        return math.prod(map(len, self.ranges))

    def nbytes(self, item_bytes: int) -> int:
        held = self.becomes or Held(self.elements)
        return held.elements * item_bytes + held.bytes
