"""How a layer names a matrix, and what it asks of a weight format."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

from pd_engine.checkpoint.options import load_failed
from pd_engine.kernels.scheme import Scheme
from pd_engine.layers.tensor_slice import Held, TensorSlice

if TYPE_CHECKING:
    from torch import Tensor

    from pd_engine.kernels.quantized import Weight
    from pd_engine.layers.loader import Loader

_ACTIVATION_SCALE = re.compile(r"(input|output|activation)_(scale(_ub)?|global_scale|zero_point)$")
_KV_SCALE = re.compile(r"(k|v|kv|q|prob)_(scale|zero_point|bias)")


@dataclass(frozen=True)
class Stack:
    """A matrix's place in a tensor that holds one for each expert."""

    index: int
    count: int
    transposed: bool = False
    """The tensor is `[count, inputs, outputs]`."""
    bare: bool = False
    """The tensor has the matrix's name, without `.weight`."""


@dataclass(frozen=True)
class Matrix:
    """An `[outputs, inputs]` weight, and the rows and columns of it that a rank holds."""

    name: str
    """What its tensors' names start with, such as `model.layers.0.mlp.down_proj`."""
    outputs: int
    inputs: int
    rows: range
    """They may have a step, where a checkpoint interleaves two matrices."""
    columns: range
    stack: Stack | None = None

    @classmethod
    def by_rows(cls, name: str, outputs: int, inputs: int, rows: range) -> Matrix:
        return cls(name, outputs, inputs, rows, range(inputs))

    @classmethod
    def by_columns(cls, name: str, outputs: int, inputs: int, columns: range) -> Matrix:
        return cls(name, outputs, inputs, range(outputs), columns)

    @classmethod
    def stacked(cls, name: str, *matrices: Matrix) -> list[Matrix]:
        """The same rows, where a checkpoint stores `matrices` one below another as one weight."""
        outputs, start, parts = sum(matrix.outputs for matrix in matrices), 0, []
        for matrix in matrices:
            rows = range(start + matrix.rows.start, start + matrix.rows.stop)
            parts.append(cls(name, outputs, matrix.inputs, rows, matrix.columns, matrix.stack))
            start += matrix.outputs
        return parts


class Storage(Protocol):
    """One way in which a checkpoint stores a matrix."""

    @property
    def scheme(self) -> Scheme | None:
        """How the matrix is quantized in memory, if it is."""

    def slices(self, matrix: Matrix) -> list[TensorSlice]:
        """All that a rank may read of the checkpoint for its part of `matrix`."""

    def read(self, loader: Loader, matrix: Matrix) -> Weight:
        """Returns the rank's part."""


@dataclass(frozen=True)
class WeightFormat:
    """How a checkpoint stores each of its matrices. It only reads them, and the kernels do the rest."""

    name: str
    """What `pd-engine inspect` calls the format."""
    storage_of: Callable[[Matrix], Storage] = field(compare=False)
    variant: str = ""
    """What decides the weights' values, beyond the tensors and `config.json`."""
    rounds: bool = False
    """The checkpoint is plain, and its matrices are quantized as they are read."""
    rounds_activations: bool = False
    """The checkpoint was made to run with quantized activations."""
    rounds_kv: bool = False
    """It was made to run with a quantized KV cache."""
    splits_experts: bool = False
    """Each expert has tensors of its own, even in a family whose plain checkpoints stack them."""

    @property
    def notes(self) -> list[str]:
        """Where the engine computes more exactly than the checkpoint asks, for inspect and the log."""
        activations = (
            "Activations keep the model's dtype, so the checkpoint's scales for them are unused"
        )
        kv = "The KV cache follows kvCache.dtype, and not the checkpoint's scheme for it"
        return [activations] * self.rounds_activations + [kv] * self.rounds_kv

    def has_no_use_for(self, tensor: str) -> bool:
        """Whether a tensor that no layer reads may be there."""
        part = tensor.rpartition(".")[2]
        activation = self.rounds_activations and _ACTIVATION_SCALE.search(part)
        return bool(activation or (self.rounds_kv and _KV_SCALE.fullmatch(part)))

    def slices(self, *matrices: Matrix, plain: bool = False) -> list[TensorSlice]:
        """For `read`, or with `plain` for `read_plain`. Refuses matrices that cannot be joined."""
        storages = [self.storage_of(matrix) for matrix in matrices]
        slices = []
        for storage, matrix in zip(storages, matrices, strict=True):
            if storage.scheme != storages[0].scheme:
                raise load_failed(
                    f"{matrices[0].name} is {storages[0].scheme or 'plain'} but {matrix.name} is "
                    f"{storage.scheme or 'plain'}; they are multiplied as one, so they must be alike"
                )
            first, *others = storage.slices(matrix)
            if storage.scheme:
                # The tensors are packed into one weight, so the first stands for all of its size.
                rows, columns = len(matrix.rows), matrix.columns
                packed = storage.scheme.nbytes(rows, matrix.inputs, columns)
                held = Held(elements=rows * len(columns)) if plain else Held(bytes=packed)
                first = replace(first, becomes=held)
                others = [replace(other, becomes=Held()) for other in others]
            slices += [first, *others]
        return slices

    def read(self, loader: Loader, *matrices: Matrix) -> Weight:
        """Returns one weight for the kernels to pack, whose rows are those of `matrices` in turn."""
        return loader.join(self.read_each(loader, *matrices))

    def read_each(self, loader: Loader, *matrices: Matrix) -> list[Weight]:
        """For matrices that will be multiplied as one, such as a gate and its up projection."""
        weights = [self.storage_of(matrix).read(loader, matrix) for matrix in matrices]
        loader.require_same_groups([matrix.name for matrix in matrices], weights)
        return weights

    def read_plain(self, loader: Loader, *matrices: Matrix) -> Tensor:
        """The same values in the model's dtype, for a layer that rearranges its weight."""
        return loader.dequantized(self.read(loader, *matrices))
