"""GLM-4.5 and 4.6: attention that rotates half of each head, and the experts of DeepSeek V3."""

from typing import ClassVar

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.norm import PerHeadNorm
from pd_engine.layers.partition import Partition
from pd_engine.models.decoder import Family
from pd_engine.models.deepseek_moe import prediction_layers, v3_blocks
from pd_engine.models.llama import LlamaLayer


class Glm4Moe(Family):
    architecture = "Glm4MoeForCausalLM"
    defaults: ClassVar = {
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "n_shared_experts": 1,
    }
    partial_rotation = True

    def __init__(self, options: Options) -> None:
        self.bias = options.get("attention_bias", bool, False)
        self.qk_norm = PerHeadNorm if options.get("use_qk_norm", bool, False) else None
        self.blocks, self.unused_layers = v3_blocks(options), prediction_layers(options)

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> LlamaLayer:
        attention = Attention(
            f"{name}.self_attn", config, partition, qkv_bias=self.bias, qk_norm=self.qk_norm
        )
        mlp = self.blocks.block(f"{name}.mlp", number, config, partition)
        return LlamaLayer(name, config, partition, attention, mlp)
