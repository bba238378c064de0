"""Mistral: Llama's layers, with a sliding window unless the config sets it to null."""

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.partition import Partition
from pd_engine.models.decoder import Family
from pd_engine.models.llama import LlamaLayer


class Mistral(Family):
    architecture = "MistralForCausalLM"

    def __init__(self, options: Options) -> None:
        if options.fields.get("sliding_window", True) is not None:
            self.sliding_window = options.positive("sliding_window", int, 4096)

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> LlamaLayer:
        attention = Attention(f"{name}.self_attn", config, partition)
        return LlamaLayer(name, config, partition, attention)
