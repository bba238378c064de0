"""Mistral: Llama, with a sliding window unless the config sets it to null."""

from pd_engine.model.families.traits import Traits
from pd_engine.model.options import Options


def traits(options: Options) -> Traits:
    windowed = options.fields.get("sliding_window", True) is not None
    window = options.positive("sliding_window", int, 4096) if windowed else None
    return Traits(architecture="MistralForCausalLM", sliding_window=window)
