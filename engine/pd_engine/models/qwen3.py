"""Qwen3's dense models: Llama's layers, with a norm on each head's queries and keys."""

from typing import ClassVar

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.norm import PerHeadNorm
from pd_engine.layers.partition import Partition
from pd_engine.models.decoder import Family
from pd_engine.models.llama import LlamaLayer
from pd_engine.models.windows import FULL, SLIDING, qwen_windows


class Qwen3(Family):
    architecture = "Qwen3ForCausalLM"
    defaults: ClassVar = {"head_dim": 128}
    layer_types = FULL, SLIDING

    def __init__(self, options: Options) -> None:
        self.bias = options.get("attention_bias", bool, False)
        self.windows = qwen_windows(options)

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> LlamaLayer:
        attention = self.attention(f"{name}.self_attn", number, config, partition)
        return LlamaLayer(name, config, partition, attention)

    def attention(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> Attention:
        return Attention(
            name,
            config,
            partition,
            qkv_bias=self.bias,
            output_bias=self.bias,
            qk_norm=PerHeadNorm,
            window=self.windows.of(number),
        )
