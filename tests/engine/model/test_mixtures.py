"""What is particular to mixtures of experts. `test_families.py` compares them with `transformers`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from pd_engine.layers.partition import Partition
from pd_engine.models.config import parse_config, refuse_unused
from pd_engine.protocol.errors import FatalError
from tests.support import mixtures, reference
from tests.support.ranks import ask, generate, runner_for, tokens_of


def config_of(checkpoint, **changes):
    return parse_config(json.loads((checkpoint() / "config.json").read_text()) | changes)


@given(experts=st.integers(1, 40), width=st.integers(16, 300), ranks=st.integers(1, 16))
def test_the_ranks_hold_each_column_of_each_expert_once_and_split_none_without_need(
    experts, width, ranks
):
    parts = [
        Partition(
            layers=range(1), tensor_rank=rank, tensor_size=ranks, embeds=True, predicts=True
        ).split_experts(experts, width)
        for rank in range(ranks)
    ]

    held = [(expert, column) for own, columns in parts for expert in own for column in columns]
    assert held == [(expert, column) for expert in range(experts) for column in range(width)]
    assert all(own and columns for own, columns in parts)
    assert ranks > experts or all(len(columns) == width for _, columns in parts)


@pytest.mark.parametrize(
    ("checkpoint", "name"),
    [
        (mixtures.mixtral, "model.layers.0.block_sparse_moe.experts.2.w3.weight"),
        (mixtures.qwen3_moe, "model.layers.1.mlp.experts.8.up_proj.weight"),
        (mixtures.granite_moe, "model.layers.0.block_sparse_moe.input_linear.weight"),
        (mixtures.glm4_moe, "model.layers.1.mlp.gate.e_score_correction_bias"),
        (mixtures.gpt_oss, "model.layers.0.mlp.experts.gate_up_proj_bias"),
        (mixtures.llama4, "language_model.model.layers.0.feed_forward.experts.down_proj"),
    ],
)
def test_the_seeded_checkpoints_have_the_published_names_and_no_tensor_is_zero(checkpoint, name):
    with safe_open(checkpoint() / "model.safetensors", "pt") as file:
        assert file.get_tensor(name).all()


def test_kimi_k2_is_deepseek_v3_and_a_prediction_layer_is_left_over():
    prompt = reference.random_prompt(20)
    [samples] = generate(runner_for(mixtures.kimi_k2()).step, [ask(prompt, 3)])
    reference.assert_greedy(mixtures.deepseek_v3(), prompt, tokens_of(samples))


@pytest.mark.parametrize(
    ("checkpoint", "changes", "name"),
    [
        (mixtures.glm4_moe, {}, "model.layers.4.eh_proj.weight"),
        (mixtures.glm4_moe, {}, "model.layers.30.eh_proj.weight"),
        (mixtures.glm4_moe, {"num_nextn_predict_layers": 0}, "model.layers.3.eh_proj.weight"),
        (mixtures.glm4_moe, {}, "model.layers.2.mlp.experts.7.up_proj.weight"),
        (mixtures.mixtral, {}, "model.layers.3.input_layernorm.weight"),
    ],
)
def test_any_other_layer_or_expert_is_refused(checkpoint, changes, name):
    with pytest.raises(FatalError, match=f"{name} has no place"):
        refuse_unused([name], config_of(checkpoint, **changes))


@pytest.mark.parametrize(
    ("checkpoint", "key", "value", "words"),
    [
        (mixtures.mixtral, "num_local_experts", 1025, "it must be 1024 or fewer"),
        (mixtures.mixtral, "num_local_experts", 0, "it must be above 0"),
        (mixtures.mixtral, "num_experts", 4, "contradicts num_local_experts = 3"),
        (mixtures.mixtral, "num_experts_per_tok", 4, "it must be 3 or fewer"),
        (mixtures.qwen3_moe, "mlp_only_layers", "all", "is invalid"),
        (mixtures.qwen3_moe, "decoder_sparse_step", 0, "it must be above 0"),
        (mixtures.gpt_oss, "swiglu_limit", -1, "it must be above 0"),
        (mixtures.glm4_moe, "scoring_func", "softmax", "is not implemented"),
        (mixtures.glm4_moe, "n_shared_experts", -1, "it must be 0 or more"),
        (mixtures.deepseek_v2, "norm_topk_prob", True, "is not implemented"),
        (mixtures.deepseek_v2, "topk_method", "noaux_tc", "is not implemented"),
        (mixtures.deepseek_v2, "mlp_bias", True, "is not implemented"),
        (mixtures.deepseek_v3, "topk_method", "greedy", "is not implemented"),
        (mixtures.deepseek_v3, "moe_layer_freq", 2, "is not implemented"),
        (mixtures.deepseek_v3, "n_group", 4, "must divide the 15 experts"),
        (mixtures.deepseek_v3, "n_group", 15, "into groups of 2 or more"),
        (mixtures.deepseek_v3, "topk_group", 6, "it must be 5 or fewer"),
        (mixtures.deepseek_v3, "topk_group", 1, "fewer than the 4 experts that a token takes"),
    ],
)
def test_a_routing_that_cannot_be_honored_is_refused_by_its_key(checkpoint, key, value, words):
    with pytest.raises(FatalError) as refused:
        config_of(checkpoint, **{key: value})
    assert f"config.json: {key} = {json.dumps(value)} " in refused.value.message
    assert words in refused.value.message
