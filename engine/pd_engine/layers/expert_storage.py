"""The two ways in which checkpoints store the matrices of a layer's experts."""

from dataclasses import dataclass
from typing import NamedTuple

from pd_engine.layers.formats.interface import Matrix, Stack


class ExpertPart(NamedTuple):
    """The part of one expert that a rank holds."""

    number: int
    experts: int
    """In the whole layer."""
    hidden: int
    width: int
    held: range
    """Of its width."""


class ExpertMatrices(NamedTuple):
    gate: Matrix
    up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Separate:
    """Each expert has three tensors of its own."""

    pattern: str
    """An expert's name, with `{}` for its number."""
    projections: tuple[str, str, str] = "gate_proj", "up_proj", "down_proj"

    def matrices(self, part: ExpertPart) -> ExpertMatrices:
        gate, up, down = (f"{self.pattern.format(part.number)}.{p}" for p in self.projections)
        return ExpertMatrices(
            Matrix.by_rows(gate, part.width, part.hidden, part.held),
            Matrix.by_rows(up, part.width, part.hidden, part.held),
            Matrix.by_columns(down, part.hidden, part.width, part.held),
        )


@dataclass(frozen=True)
class Stacked:
    """One tensor holds the gate and up projections of all the experts, and one their down ones."""

    gate_up: str
    down: str
    transposed: bool = False
    """Each matrix is stored inputs first, and the tensors' names do not end in `.weight`."""
    interleaved: bool = False
    """The rows of gate and up alternate. Otherwise all of the gate's come first."""

    def matrices(self, part: ExpertPart) -> ExpertMatrices:
        number, experts, hidden, width, held = part
        stack = Stack(number, experts, transposed=self.transposed, bare=self.transposed)
        rows = range(2 * width)
        halves = (rows[::2], rows[1::2]) if self.interleaved else (rows[:width], rows[width:])
        gate, up = (
            Matrix(
                self.gate_up, len(rows), hidden, half[held.start : held.stop], range(hidden), stack
            )
            for half in halves
        )
        down = Matrix(self.down, hidden, width, range(hidden), held, stack)
        return ExpertMatrices(gate, up, down)
