"""What NVIDIA's ModelOpt exports, as stated in `hf_quant_config.json` or in `config.json`."""

from pd_engine.checkpoint.options import Options
from pd_engine.kernels.scheme import Code
from pd_engine.layers.formats.grid import Grid
from pd_engine.layers.formats.interface import Matrix, Storage, WeightFormat
from pd_engine.layers.formats.names import Modules, is_head, spellings
from pd_engine.layers.formats.plain import Plain
from pd_engine.layers.formats.stored import CHANNEL, TENSOR, Stored, fp8, mxfp4, mxfp8, nvfp4

_WEIGHTS_ONLY = "FP8_PB_WO", "W4A16_NVFP4", "W4A16_MXFP4", "W8A16"
_MIXED = "MIXED_PRECISION"
_LIST_KEYS = "exclude_modules", "ignore"


def read_modelopt(options: Options) -> WeightFormat:
    if options.fields.get("quantization") is not None:
        options = options.section("quantization")
    algorithm = options.get("quant_algo", str, "")
    left_plain = Modules.listed(options, *_LIST_KEYS)
    # Files that have no list come from before the head could be quantized.
    head = any(options.fields.get(key) for key in _LIST_KEYS)
    layers = options.section("quantized_layers")
    own = {name: _storage(layers.section(name)) for name in layers.fields if algorithm == _MIXED}
    usual = Plain() if algorithm in ("", _MIXED) else _storage(options)

    def storage_of(matrix: Matrix) -> Storage:
        for name in spellings(matrix) if own else ():
            # An entry may also name a module that holds the matrix, such as a layer's experts.
            while name and name not in own:
                name = name.rpartition(".")[0]
            if name:
                return own[name]
        stacked_weight = matrix.stack and not matrix.stack.bare
        if stacked_weight or matrix in left_plain or (is_head(matrix) and not head):
            return Plain()
        return usual

    return WeightFormat(
        f"ModelOpt {algorithm or 'plain'}",
        storage_of,
        rounds_activations=algorithm not in ("", *_WEIGHTS_ONLY),
        rounds_kv=bool(
            options.fields.get("kv_cache_quant_algo") or options.fields.get("kv_cache_scheme")
        ),
    )


def _storage(options: Options) -> Storage:
    block, group = (options.positive("group_size", int, default) for default in (128, 16))
    int8 = Grid(".weight", "int8", offset=-128)
    storages = {
        "FP8": fp8(TENSOR),
        "FP8_PER_CHANNEL_PER_TOKEN": fp8(CHANNEL),
        "FP8_PB_WO": fp8((block, block)),
        "MXFP8": mxfp8(),
        "W8A16": Stored(Code.INT8, int8, fp8(CHANNEL).scales),
        **dict.fromkeys(
            ["NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"], nvfp4(".weight", ".weight_scale_2", group)
        ),
        **dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"], mxfp4(".weight")),
    }
    algorithm = options.get("quant_algo", str)
    if algorithm.upper() not in storages:
        raise options.refusal("quant_algo", f"is not implemented; these are: {', '.join(storages)}")
    options.only("pre_quant_scale", False)
    options.only("has_zero_point", False)
    return storages[algorithm.upper()]
