"""Qwen2 and Qwen2.5: Llama's layers, with biases on queries, keys and values."""

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.partition import Partition
from pd_engine.models.decoder import Family
from pd_engine.models.llama import LlamaLayer


class Qwen2(Family):
    architecture = "Qwen2ForCausalLM"

    def __init__(self, options: Options) -> None:
        options.only("use_sliding_window", False)
        options.only("use_mrope", False)

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> LlamaLayer:
        attention = Attention(f"{name}.self_attn", config, partition, qkv_bias=True)
        return LlamaLayer(name, config, partition, attention)
