"""`spec.model.quantize`: plain weights, which are rounded while they load."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pd_engine.kernels.scheme import Code, Scheme
from pd_engine.layers.formats.interface import Matrix, WeightFormat
from pd_engine.layers.formats.names import is_head
from pd_engine.layers.formats.plain import Plain
from pd_engine.layers.tensor_slice import TensorSlice

if TYPE_CHECKING:
    from pd_engine.kernels.quantized import Quantized
    from pd_engine.layers.loader import Loader

SCHEMES = {
    "Int8": Scheme(Code.INT8, 32, "bfloat16"),
    "Int4": Scheme(Code.INT4, 32, "bfloat16", zeros=True),
    "Fp8": Scheme(Code.FP8, 128, "bfloat16"),
}
_HEAD = SCHEMES["Int8"]
"""Nothing averages the head's errors out, so it always gets the most exact scheme."""


@dataclass(frozen=True)
class Rounded:
    scheme: Scheme

    def slices(self, matrix: Matrix) -> list[TensorSlice]:
        return Plain().slices(matrix)

    def read(self, loader: Loader, matrix: Matrix) -> Quantized:
        # It imports torch, which a model's config must be read without.
        from pd_engine.layers.formats.reading import read_rounded

        return read_rounded(loader, self.scheme, matrix)


def rounded_format(name: str) -> WeightFormat:
    usual, head = Rounded(SCHEMES[name]), Rounded(_HEAD)
    return WeightFormat(
        f"plain, rounded to {usual.scheme}",
        lambda matrix: head if is_head(matrix) else usual,
        variant=f"{usual.scheme!r} {head.scheme!r}",
        rounds=True,
    )
