"""Qwen3's mixtures of experts: Qwen3's attention, and routed experts with no shared one."""

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.norm import PerHeadNorm
from pd_engine.layers.partition import Partition
from pd_engine.models.decoder import Family
from pd_engine.models.llama import LlamaLayer
from pd_engine.models.qwen2_moe import QwenBlocks
from pd_engine.models.routing import read_routing
from pd_engine.models.windows import sliding_window


class Qwen3Moe(Family):
    architecture = "Qwen3MoeForCausalLM"

    def __init__(self, options: Options) -> None:
        self.bias = options.get("attention_bias", bool, False)
        windowed = options.get("use_sliding_window", bool, False)
        self.window = sliding_window(options, 4096) if windowed else None
        routing = read_routing(options, "num_experts", "num_local_experts")
        self.blocks = QwenBlocks(options, routing, shared_width=None)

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
            window=self.window,
        )
        mlp = self.blocks.block(f"{name}.mlp", number, config, partition)
        return LlamaLayer(name, config, partition, attention, mlp)
