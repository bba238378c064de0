"""Mistral: Llama's layers, with a sliding window unless the config sets it to null."""

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.partition import Partition
from pd_engine.models.decoder import Family
from pd_engine.models.llama import LlamaLayer
from pd_engine.models.windows import FULL, SLIDING, Windows, sliding_window


class Mistral(Family):
    architecture = "MistralForCausalLM"
    layer_types = FULL, SLIDING

    def __init__(self, options: Options) -> None:
        self.windows = Windows(options, sliding_window(options, 4096))

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> LlamaLayer:
        attention = self.attention(f"{name}.self_attn", number, config, partition)
        return LlamaLayer(name, config, partition, attention)

    def attention(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> Attention:
        return Attention(name, config, partition, window=self.windows.of(number))
