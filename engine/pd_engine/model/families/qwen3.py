"""Qwen3's dense models: a norm on each head's queries and keys."""

from pd_engine.model.families.traits import Traits
from pd_engine.model.options import Options


def traits(options: Options) -> Traits:
    options.only("use_sliding_window", False)
    bias = options.get("attention_bias", bool, False)
    return Traits(
        architecture="Qwen3ForCausalLM",
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        default_head_size=128,
    )
