"""DeepSeek V2, V3 and R1, and Kimi K2: latent attention, and routed experts beside shared ones."""

from typing import ClassVar

from pd_engine.checkpoint.options import Options
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.latent_attention import Latent, LatentAttention
from pd_engine.layers.partition import Partition
from pd_engine.models.decoder import Family
from pd_engine.models.deepseek_moe import DeepSeekMoE, prediction_layers, v3_blocks
from pd_engine.models.llama import LlamaLayer
from pd_engine.models.routing import read_routing, with_groups


class _DeepSeek(Family):
    blocks: DeepSeekMoE

    def __init__(self, options: Options) -> None:
        self.latent = Latent.read(options)
        self.head_size = self.latent.rope_size

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> LlamaLayer:
        attention = LatentAttention(f"{name}.self_attn", config, partition, self.latent)
        mlp = self.blocks.block(f"{name}.mlp", number, config, partition)
        return LlamaLayer(name, config, partition, attention, mlp)


class DeepSeekV2(_DeepSeek):
    architecture = "DeepseekV2ForCausalLM"
    defaults: ClassVar = {"n_shared_experts": 2}

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        options.only("rope_interleave", True)
        options.only("scoring_func", "softmax")
        # DeepSeek's own code and `transformers` disagree about what this does, and no model sets it.
        options.only("norm_topk_prob", False)
        options.only("topk_method", "greedy", "group_limited_greedy")
        routing = read_routing(options, "n_routed_experts", "num_experts")
        if options.fields.get("topk_method") == "group_limited_greedy":
            routing = with_groups(routing, options, leaders=1)
        self.blocks = DeepSeekMoE(options, routing, selection_bias=False)


class DeepSeekV3(_DeepSeek):
    architecture = "DeepseekV3ForCausalLM"
    defaults: ClassVar = {
        "first_k_dense_replace": 3,
        "n_group": 8,
        "topk_group": 4,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.5,
    }

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.blocks, self.unused_layers = v3_blocks(options), prediction_layers(options)
