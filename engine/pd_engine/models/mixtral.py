"""Mixtral: Mistral's layers, with experts in place of each MLP."""

from dataclasses import replace
from typing import ClassVar

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.expert_storage import Separate
from pd_engine.layers.experts import MixtureOfExperts, RoutedExperts
from pd_engine.layers.partition import Partition
from pd_engine.layers.router import Router
from pd_engine.models.decoder import Family
from pd_engine.models.llama import LlamaLayer
from pd_engine.models.routing import read_routing
from pd_engine.models.windows import sliding_window


class Mixtral(Family):
    architecture = "MixtralForCausalLM"
    defaults: ClassVar = {"rms_norm_eps": 1e-5, "rope_theta": 1e6}

    def __init__(self, options: Options) -> None:
        self.window = sliding_window(options)
        routing = read_routing(options, "num_local_experts", "num_experts")
        self.routing = replace(routing, normalized=True)

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> LlamaLayer:
        attention = Attention(f"{name}.self_attn", config, partition, window=self.window)
        router = Router(f"{name}.block_sparse_moe.gate", config, self.routing)
        storage = Separate(f"{name}.block_sparse_moe.experts.{{}}", ("w1", "w3", "w2"))
        routed = RoutedExperts(router, storage, config.intermediate_size, config, partition)
        return LlamaLayer(name, config, partition, attention, MixtureOfExperts(routed, partition))
