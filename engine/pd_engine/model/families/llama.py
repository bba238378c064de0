"""Llama 2 and 3, and the many models that share their architecture, such as SmolLM2."""

from pd_engine.model.families.traits import Traits
from pd_engine.model.options import Options


def traits(options: Options) -> Traits:
    options.only("mlp_bias", False)
    bias = options.get("attention_bias", bool, False)
    return Traits(architecture="LlamaForCausalLM", qkv_bias=bias, output_bias=bias)
