"""What each format's config says about which matrices are quantized, and what it is refused for."""

import pytest

from pd_engine.layers.formats.interface import Matrix, Stack
from pd_engine.models.config import parse_config
from pd_engine.protocol.errors import FatalError

LLAMA = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
}
FP8, AWQ = {"quant_method": "fp8"}, {"quant_method": "awq"}
GPTQ, MODELOPT = {"quant_method": "gptq", "bits": 4}, {"quant_algo": "NVFP4"}
INT4, INT8 = "int4 in groups of 128", "int8"
LAYER = "model.layers.1"


def compressed(layout="pack-quantized", targets=("Linear",), **weights):
    group = {"targets": targets, "weights": {"num_bits": 4, "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"a": group}}


TWO_GROUPS = compressed("mixed-precision") | {
    "config_groups": {
        "a": compressed()["config_groups"]["a"] | {"format": "pack-quantized"},
        "b": {"targets": ["re:.*down_proj$"], "weights": {}, "format": "int-quantized"},
    },
    "ignore": ["lm_head", r"re:model\.layers\.0\."],
}
MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {f"{LAYER}.mlp.experts": MODELOPT, f"{LAYER}.o": {"quant_algo": "FP8"}},
}
DYNAMIC = GPTQ | {"dynamic": {"-:.*attn.*": {}, r"+:.*\.1\..*": {"bits": 8, "group_size": -1}}}


@pytest.mark.parametrize(
    ("config", "name", "scheme"),
    [
        (FP8, "lm_head", None),
        (FP8 | {"modules_to_not_convert": [f"{LAYER}.mlp.gate"]}, f"{LAYER}.mlp.gate_proj", "fp8"),
        (FP8 | {"modules_to_not_convert": [LAYER]}, f"{LAYER}.mlp.up_proj", None),
        (FP8 | {"modules_to_not_convert": [LAYER]}, f"{LAYER}1.mlp.up_proj", "fp8"),
        (FP8 | {"ignored_layers": ["o_proj"]}, f"{LAYER}.self_attn.o_proj", None),
        (AWQ | {"modules_to_not_convert": ["gate"]}, f"{LAYER}.mlp.gate_proj", INT4),
        (AWQ | {"modules_to_not_convert": ["self_attn"]}, f"{LAYER}.self_attn.q_proj", None),
        (GPTQ, "lm_head", None),
        (GPTQ | {"lm_head": True}, "lm_head", INT4),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up"]]}, f"{LAYER}.mlp.up", INT4),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up"]]}, f"{LAYER}.mlp.down", None),
        (DYNAMIC, f"{LAYER}.self_attn.q_proj", None),
        (DYNAMIC, f"{LAYER}.mlp.up_proj", INT8),
        (DYNAMIC, "model.layers.0.mlp.up_proj", INT4),
        (compressed(), "lm_head", INT4),
        (TWO_GROUPS, "lm_head", None),
        (TWO_GROUPS, "language_model.lm_head", None),
        (TWO_GROUPS, "model.layers.0.mlp.down_proj", None),
        (TWO_GROUPS, f"{LAYER}.mlp.down_proj", INT8),
        (TWO_GROUPS, f"{LAYER}.mlp.up_proj", INT4),
        (
            compressed() | {"ignore": ["model.language_model.layers.1.o"]},
            f"language_model.{LAYER}.o",
            None,
        ),
        (MODELOPT, "lm_head", None),
        (MODELOPT | {"exclude_modules": [f"{LAYER}.self_attn*"]}, f"{LAYER}.self_attn.q", None),
        (MODELOPT | {"ignore": ["*.mlp.gate"]}, f"{LAYER}.mlp.gate_proj", "fp4 in groups of 16"),
        (MIXED, f"{LAYER}.mlp.experts.7.up_proj", "fp4 in groups of 16"),
        (MIXED, f"{LAYER}.o", "fp8"),
        (MIXED, f"{LAYER}.q", None),
    ],
)
def test_a_config_decides_each_matrixs_scheme(config, name, scheme):
    weight_format = parse_config(LLAMA | {"quantization_config": config}).weight_format
    found = weight_format.storage_of(Matrix.by_rows(name, 64, 64, range(64))).scheme
    assert (found and str(found)) == scheme


@pytest.mark.parametrize("config", [FP8, AWQ, GPTQ, MODELOPT, compressed()])
def test_granites_stacked_experts_are_no_linear_layers_to_any_quantizer(config):
    weight_format = parse_config(LLAMA | {"quantization_config": config}).weight_format
    matrix = Matrix(f"{LAYER}.input_linear", 64, 64, range(64), range(64), Stack(0, 4))
    assert weight_format.storage_of(matrix).scheme is None


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (FP8 | {"fmt": "e5m2"}, 'fmt = "e5m2" is not implemented'),
        (FP8 | {"weight_block_size": [0, 128]}, "weight_block_size = [0, 128] is invalid"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size = [128] is invalid"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype"),
        (FP8 | {"ignored_layers": "all"}, 'ignored_layers = "all" is invalid'),
        (FP8 | {"ignored_layers": ["k_proj"]}, "k_proj is plain; they are multiplied as one"),
        (AWQ | {"bits": 8}, "bits = 8"),
        (AWQ | {"zero_point": False}, "zero_point = false"),
        (AWQ | {"group_size": 0}, "group_size = 0 is invalid"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format = "marlin"'),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "has an invalid regular expression"),
        (GPTQ | {"dynamic": {"a": {"bits": 3}}}, "dynamic.a.bits = 3"),
        (MODELOPT | {"pre_quant_scale": True}, "pre_quant_scale = true"),
        (compressed("marlin-24"), 'quantization_config.format = "marlin-24"'),
        (compressed("dense"), 'format = "dense"'),
        (compressed(num_bits=3), "config_groups.a.weights.num_bits = 3"),
        (compressed(type="codebook"), 'type = "codebook"'),
        (compressed(sub_block_structure=[1, 32]), "sub_block_structure"),
        (compressed(strategy="attn_head"), 'strategy = "attn_head"'),
        (compressed(targets=["Linear", "Embedding"]), "quantizes the embedding"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_its_key(config, words):
    with pytest.raises(FatalError, match="ModelLoadFailed") as raised:
        parse_config(LLAMA | {"quantization_config": config}).geometry(1)
    assert words in raised.value.message


def test_a_quantized_checkpoint_is_not_rounded_again():
    with pytest.raises(FatalError, match=r"spec\.model\.quantize: Int4 is for plain weights"):
        parse_config(LLAMA | {"quantization_config": FP8}, quantize="Int4")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (compressed() | {"kv_cache_scheme": {"strategy": "attn_head"}}, "kv_cache_scheme.strategy"),
        (MODELOPT | {"kv_cache_quant_algo": "NVFP4"}, "kv_cache_quant_algo"),
    ],
)
def test_kv_scales_that_an_fp8_cache_cannot_use_are_refused_only_with_one(config, words):
    fields = LLAMA | {"quantization_config": config}
    assert parse_config(fields).weight_format.rounds_kv
    with pytest.raises(FatalError, match=words):
        parse_config(fields, kv_dtype="fp8")


def test_fbgemms_stacked_experts_are_refused_from_the_config():
    config = parse_config(LLAMA | {"quantization_config": {"quant_method": "fbgemm_fp8"}})
    matrix = Matrix("experts.down_proj", 64, 64, range(64), range(64), Stack(0, 4, True, True))
    with pytest.raises(FatalError, match="is not implemented for stacked experts"):
        config.weight_format.slices(matrix)
