"""Qwen2 and Qwen2.5: biases on queries, keys and values."""

from pd_engine.model.families.traits import Traits
from pd_engine.model.options import Options


def traits(options: Options) -> Traits:
    options.only("use_sliding_window", False)
    options.only("use_mrope", False)
    return Traits(architecture="Qwen2ForCausalLM", qkv_bias=True)
