"""Qwen2 and Qwen2.5: Llama's layers, with biases on queries, keys and values."""

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.partition import Partition
from pd_engine.models.decoder import Family
from pd_engine.models.llama import LlamaLayer
from pd_engine.models.windows import FULL, SLIDING, qwen_windows


class Qwen2(Family):
    architecture = "Qwen2ForCausalLM"
    layer_types = FULL, SLIDING

    def __init__(self, options: Options) -> None:
        options.only("use_mrope", False)
        self.windows = qwen_windows(options)

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> LlamaLayer:
        attention = self.attention(f"{name}.self_attn", number, config, partition)
        return LlamaLayer(name, config, partition, attention)

    def attention(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> Attention:
        return Attention(name, config, partition, qkv_bias=True, window=self.windows.of(number))
