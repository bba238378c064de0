"""Made-up matrices in the schemes of a real format, for the self-check."""

from dataclasses import dataclass, replace

from pd_engine.kernels.quantized import Quantized
from pd_engine.kernels.quantized_cases import random_quantized
from pd_engine.kernels.scheme import Scheme
from pd_engine.layers.formats.interface import Matrix, Storage, WeightFormat
from pd_engine.layers.formats.plain import Plain
from pd_engine.layers.loader import Loader
from pd_engine.layers.tensor_slice import TensorSlice


@dataclass(frozen=True)
class _Seeded:
    scheme: Scheme

    def slices(self, matrix: Matrix) -> list[TensorSlice]:
        return Plain().slices(matrix)

    def read(self, loader: Loader, matrix: Matrix) -> Quantized:
        rows = len(matrix.rows)
        return random_quantized(self.scheme, rows, matrix.inputs, matrix.columns, loader.device)


def seeded_format(real: WeightFormat) -> WeightFormat:
    def storage_of(matrix: Matrix) -> Storage:
        storage = real.storage_of(matrix)
        return _Seeded(storage.scheme) if storage.scheme else storage

    return replace(real, storage_of=storage_of)
