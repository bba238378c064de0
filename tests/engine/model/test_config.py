"""What is read from `config.json`, what is refused, and how a model divides among ranks."""

import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pd_engine.layers.rope_scaling import Llama3Scaling
from pd_engine.layers.rotary import Rope
from pd_engine.models.config import parse_config, partition_of
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.topology import Shape, shard_of

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 1000,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 512,
}


def family(name):
    return {"model_type": name, "architectures": None}


def test_the_layouts_of_transformers_4_and_5_mean_the_same():
    old = LLAMA | {"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE, "torch_dtype": "bfloat16"}
    new = LLAMA | {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 5e5}, "dtype": "bfloat16"}
    config = parse_config(old)

    assert config == replace(parse_config(new), family=config.family)
    assert config.rope == Rope(64, 5e5, Llama3Scaling(8, 1, 4, 512))
    assert (config.dtype, config.head_size, config.context_tokens) == ("bfloat16", 64, 8192)


def test_the_spec_overrides_the_dtype_and_shortens_the_context():
    config = parse_config(LLAMA | {"dtype": "bfloat16"}, "float32", 100)
    assert (config.geometry(16).item_bytes, config.context_tokens) == (4, 100)


@pytest.mark.parametrize(
    ("name", "head_size", "eps"),
    [("llama", 64, 1e-6), ("qwen3", 128, 1e-6), ("olmo2", 64, 1e-5), ("phi3", 64, 1e-5)],
)
def test_a_family_has_the_defaults_that_transformers_gives_it(name, head_size, eps):
    config = parse_config(LLAMA | family(name))
    assert (config.head_size, config.norm_eps) == (head_size, eps)


def test_a_window_that_is_switched_off_is_no_window():
    fields = LLAMA | family("qwen2") | {"sliding_window": 128, "use_sliding_window": False}
    assert parse_config(fields).family.windows.of(29) is None
    assert parse_config(fields | {"use_sliding_window": True}).family.windows.of(29).size == 128


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gpt2"}, 'model_type = "gpt2" is an unsupported architecture'),
        ({"model_type": None}, "model_type is missing"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        (
            {"quantization_config": {"quant_method": "bitsandbytes"}},
            'quantization_config.quant_method = "bitsandbytes" is not implemented',
        ),
        ({"quantization_config": {"ignore": ["lm_head"] * 99}}, "quant_method = null must say how"),
        ({"compression_config": {"quant_method": "compressed-tensors"}}, "compression_config."),
        ({"quantization": {"group_size": 64, "bits": 4}}, "json: quantization.quant_method = null"),
        ({"architectures": ["LlamaForCausalLM"] * 99}, "json: architectures is not implemented"),
        ({"num_attention_heads": 10**9}, "num_attention_heads = 1000000000 is invalid"),
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu" is not implemented'),
        ({"mlp_bias": True}, "mlp_bias = true"),
        ({"rope_interleaved": True}, "rope_interleaved = true"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_scaling.type = "dynamic"'),
        ({"rope_parameters": {"rope_type": "axial"}}, 'rope_parameters.rope_type = "axial"'),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters.factor is missing"),
        ({"rope_parameters": {"full_attention": {}}}, "rope_parameters.full_attention = "),
        ({"rope_scaling": {"type": "longrope", "long_mscale": 1.2}}, "long_mscale = 1.2 is not"),
        (
            {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}},
            "rope_scaling.short_factor = [1] is invalid: it must be 32 numbers above 0",
        ),
        (
            {"rope_scaling": {"type": "linear"}, "rope_parameters": {"rope_theta": 1e6}},
            "would hide rope_parameters.rope_theta",
        ),
        ({"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config = "),
        (family("granite") | {"mlp_bias": True}, "mlp_bias = true"),
        (family("granite") | {"residual_multiplier": 0}, "residual_multiplier = 0 is invalid"),
        (family("smollm3") | {"no_rope_layers": [1, 0]}, "does not cover the 30 layers"),
        (family("phi3") | {"sliding_window": 0}, "sliding_window = 0 is invalid"),
        (family("phi3") | {"partial_rotary_factor": 0.3}, "partial_rotary_factor = 0.3 is invalid"),
        (family("phi3") | {"rope_scaling": {"type": "linear"}}, 'rope_scaling.type = "linear"'),
        (
            family("mistral3") | {"text_config": {"model_type": "ministral3"}},
            'text_config.model_type = "ministral3" is an unsupported architecture',
        ),
        (
            family("llava") | {"text_config": LLAMA, "quantization_config": {"bits": 4}},
            "config.json: quantization_config.quant_method = null",
        ),
        (family("llava") | {"text_config": LLAMA | {"mlp_bias": True}}, "text_config.mlp_bias = "),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling.factor is missing"),
        (
            {"layer_types": ["full_attention"] * 29 + ["sliding_attention"]},
            'layer_types[29] = "sliding_attention" is not implemented',
        ),
        (family("qwen3") | {"layer_types": ["sliding_attention"] * 30}, "window, but none is set"),
        (family("qwen3") | {"layer_types": ["linear_attention"]}, "does not cover the 30 layers"),
        (family("qwen3") | {"layer_types": ["linear_attention"] * 30}, "layer_types[0] = "),
        (family("qwen3_next") | {"full_attention_interval": 4}, "= 4 calls for linear attention"),
        ({"index_topk": 2048}, "index_topk = 2048 calls for sparse attention"),
        ({"num_key_value_heads": 2}, "num_key_value_heads = 2 does not divide the 9 heads"),
        ({"hidden_size": "wide"}, 'hidden_size = "wide" is invalid'),
        ({"num_hidden_layers": 0}, "num_hidden_layers = 0 is invalid"),
        ({"num_hidden_layers": 10**9}, "it must be 4096 or fewer"),
        ({"head_dim": 7}, "odd head_dim of 7"),
        ({"dtype": "float8_e4m3fn"}, 'dtype = "float8_e4m3fn" is not implemented'),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, words):
    with pytest.raises(FatalError) as raised:
        parse_config(LLAMA | change)
    assert raised.value.cause is Cause.MODEL_LOAD_FAILED
    assert words in raised.value.message


def test_a_context_beyond_the_models_is_refused():
    with pytest.raises(FatalError, match="maxContextTokens: 9000 is beyond the model's 8192"):
        parse_config(LLAMA, max_context_tokens=9000)


@pytest.mark.parametrize(
    ("shape", "fault"),
    [
        (Shape(16, 1), "tensorParallel 16 is more than the model's 9 heads"),
        (Shape(1, 31), "pipelineParallel 31 is more than the model's 30 layers"),
    ],
)
def test_a_shape_that_cannot_work_is_told_those_that_can(shape, fault):
    with pytest.raises(FatalError) as raised:
        partition_of(parse_config(LLAMA), shape, 0)
    assert str(raised.value) == (
        f"InvalidTopology: {fault}; use tensorParallel 1 to 9 (1, 3, 9 split evenly) "
        "and pipelineParallel 1 to 30"
    )


@settings(deadline=None, derandomize=True, database=None)
@given(st.integers(1, 8), st.integers(1, 8), st.integers(64, 9000), st.data())
def test_a_stage_holds_everything_once_and_each_head_beside_its_kv_head(
    kv_heads, group, width, data
):
    heads = kv_heads * group
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 8}
    config = parse_config(LLAMA | sizes | {"vocab_size": width, "intermediate_size": width + 1})
    shape = Shape(data.draw(st.integers(1, heads)), 1)
    partitions = [partition_of(config, shape, rank) for rank in range(shape.ranks)]
    split = [partition.split_heads(heads, kv_heads) for partition in partitions]

    def assert_cover(parts, total):
        assert all(parts)
        assert [index for part in parts for index in part] == list(range(total))

    for total in config.vocab_size, config.intermediate_size:
        assert_cover([partition.split(total) for partition in partitions], total)
    assert_cover([queries.held for queries, _ in split], heads)
    assert_cover([kv.held for _, kv in split if not kv.replica], kv_heads)
    for rank, (queries, kv) in enumerate(split):
        each = len(queries.held) // len(kv.held)
        assert [head // group for head in queries.held] == sorted([*kv.held] * each)
        assert kv.held == shard_of(config.geometry(1), shape, rank).kv_heads


def test_every_family_is_checked_and_sized_without_importing_torch():
    counts = ["num_experts", "num_local_experts", "n_routed_experts"]
    widths = ["moe_intermediate_size", "shared_expert_intermediate_size"]
    fields = LLAMA | dict.fromkeys(counts + widths, 16)
    fields |= {"num_experts_per_tok": 2, "num_key_value_heads": 9}
    script = f"""
import sys
from pd_engine.models import FAMILIES
from pd_engine.models.config import parse_config, partition_of, weight_bytes
from pd_engine.protocol.topology import Shape
import pd_engine.rank.work

for name in FAMILIES:
    config = parse_config({fields} | dict(model_type=name, architectures=None), "auto", 100)
    assert config.geometry(16).layers == 30
    assert weight_bytes(config, partition_of(config, Shape(2, 2), 3)) > 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
