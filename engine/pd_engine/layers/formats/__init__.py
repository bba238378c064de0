"""The ways in which a checkpoint stores the matrices of linear layers, one to a file.

A new format is a file beside `plain.py` that implements `WeightFormat`, a kernel that multiplies by
it, and a line in `read_weight_format`. No layer and no family needs to change. docs/models.md has the
steps, and what the loader lacks for tensors that are not floats.
"""

from pd_engine.checkpoint.options import Options
from pd_engine.checkpoint.quantization import refuse_quantized_config
from pd_engine.layers.formats.interface import WeightFormat
from pd_engine.layers.formats.plain import PLAIN


def read_weight_format(options: Options) -> WeightFormat:
    """Chooses by `quantization_config`. No quantized format is implemented, so it must be unset."""
    refuse_quantized_config(options)
    return PLAIN
