"""Qwen3's dense models: Llama's layers, with a norm on each head's queries and keys."""

from typing import ClassVar

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.norm import PerHeadNorm
from pd_engine.layers.partition import Partition
from pd_engine.models.decoder import Family
from pd_engine.models.llama import LlamaLayer


class Qwen3(Family):
    architecture = "Qwen3ForCausalLM"
    defaults: ClassVar = {"head_dim": 128}

    def __init__(self, options: Options) -> None:
        options.only("use_sliding_window", False)
        self.bias = options.get("attention_bias", bool, False)

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> LlamaLayer:
        attention = Attention(
            f"{name}.self_attn",
            config,
            partition,
            qkv_bias=self.bias,
            output_bias=self.bias,
            qk_norm=PerHeadNorm,
        )
        return LlamaLayer(name, config, partition, attention)
