"""MXFP4 as gpt-oss publishes it. Only the experts are quantized."""

from pd_engine.checkpoint.options import Options
from pd_engine.kernels.scheme import Code
from pd_engine.layers.formats.grid import Grid
from pd_engine.layers.formats.interface import Matrix, Storage, WeightFormat
from pd_engine.layers.formats.names import Modules
from pd_engine.layers.formats.plain import Plain
from pd_engine.layers.formats.stored import Stored

# The plain tensors have their inputs first, and these turn that round again.
_EXPERTS = Stored(
    Code.FP4,
    Grid("_blocks", "uint8", transposed=True, packed="columns", bits=4, depth=16),
    Grid("_scales", "uint8", (1, 32), transposed=True),
)


def read_mxfp4(options: Options) -> WeightFormat:
    options.only("dequantize", False)
    left_plain = Modules.listed(options, "modules_to_not_convert")

    def storage_of(matrix: Matrix) -> Storage:
        quantized = matrix.stack and matrix.stack.bare and matrix not in left_plain
        return _EXPERTS if quantized else Plain()

    return WeightFormat("MXFP4", storage_of)
