"""FP8 by block, as DeepSeek and Qwen publish it, by tensor, and by channel as Meta does."""

from dataclasses import replace

from pd_engine.checkpoint.options import Options
from pd_engine.layers.formats.interface import Matrix, Storage, WeightFormat
from pd_engine.layers.formats.names import Modules, is_head
from pd_engine.layers.formats.plain import Plain
from pd_engine.layers.formats.stored import CHANNEL, TENSOR, block_size, fp8


def read_fp8(options: Options) -> WeightFormat:
    options.only("activation_scheme", "dynamic", "static")
    options.only("fmt", "e4m3")
    options.only("scale_fmt", "float", "ue8m0")
    options.only("expert_dtype", "fp8")
    options.only("modules_to_convert", [])
    options.only("dequantize", False)
    fbgemm = options.get("quant_method", str) == "fbgemm_fp8"
    if fbgemm:
        name, stored = "FP8 by channel", fp8(CHANNEL)
    elif options.fields.get("weight_block_size") is not None:
        height, width = block_size(options, "weight_block_size")
        name = f"FP8 in blocks of {height} × {width}"
        # Whatever its name says, this scale multiplies the codes.
        stored = fp8((height, width), ".weight_scale_inv")
    else:
        name, stored = "FP8 by tensor", fp8(TENSOR)
        stored = replace(stored, scales=replace(stored.scales, other_suffix=".weight_scale_inv"))
    left_plain = Modules.listed(options, "modules_to_not_convert", "ignored_layers")

    def storage_of(matrix: Matrix) -> Storage:
        if fbgemm and matrix.stack and matrix.stack.bare and matrix not in left_plain:
            raise options.refusal("quant_method", "is not implemented for stacked experts")
        return Plain() if is_head(matrix) or matrix.stack or matrix in left_plain else stored

    rounds_kv = bool(options.fields.get("kv_cache_scheme"))
    return WeightFormat(name, storage_of, rounds_activations=True, rounds_kv=rounds_kv)
