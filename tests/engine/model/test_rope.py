"""Each RoPE scaling's table, against that of `transformers` at a published model's size."""

import copy

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from pd_engine.models.config import parse_config

MODEL = {
    "model_type": "llama",
    "vocab_size": 1000,
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 6000,
    "rope_theta": 1e6,
}
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 2048}
LONG = {
    "short_factor": [1.0] * 64,
    "long_factor": [1 + pair / 3 for pair in range(64)],
    "original_max_position_embeddings": 2048,
}


@pytest.mark.parametrize(
    "change",
    [
        {"rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_scaling": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 3.0}},
        {"rope_scaling": YARN, "original_max_position_embeddings": 512},
        {"rope_parameters": YARN | {"factor": None, "rope_theta": 5e4}},
        {"rope_parameters": YARN | {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0}},
        {"rope_parameters": YARN | {"truncate": False, "beta_fast": 2.0, "beta_slow": 2.0}},
        {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
        {"rope_parameters": YARN | {"mscale": 0.7}},
        {"rope_parameters": YARN | {"attention_factor": 0.9}},
        {"rope_scaling": LONG | {"type": "longrope"}},
        {"rope_scaling": LONG | {"type": "longrope", "attention_factor": 1.1}},
        {"rope_scaling": LONG | {"type": "su"}, "model_type": "phi3"},
        {"rope_scaling": LONG | {"type": "yarn"}, "model_type": "phi3"},
    ],
)
def test_the_table_has_the_bits_of_transformers(change):
    fields, positions = MODEL | change, 6000
    theirs = LlamaRotaryEmbedding(AutoConfig.for_model(**copy.deepcopy(fields)))
    cos, sin = theirs(torch.empty(0), torch.arange(positions)[None])
    expected = torch.cat([cos[0, :, :64], sin[0, :, :64]], dim=1)
    assert torch.equal(parse_config(fields).rope.table(positions), expected)


@pytest.mark.parametrize(
    ("scaling", "context"),
    [(YARN, 6144), (YARN | {"factor": 2}, 6000), ({"type": "linear", "factor": 3}, 6000)],
)
def test_only_yarn_extends_the_context_by_itself(scaling, context):
    assert parse_config(MODEL | {"rope_scaling": scaling}).context_tokens == context
