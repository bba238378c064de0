"""Granite's mixtures of experts: its dense layers, with experts in place of each MLP."""

from dataclasses import replace

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.expert_storage import Stacked
from pd_engine.layers.experts import MixtureOfExperts, RoutedExperts
from pd_engine.layers.partition import Partition
from pd_engine.layers.router import Router
from pd_engine.models.granite import Granite
from pd_engine.models.llama import LlamaLayer
from pd_engine.models.routing import read_routing


class GraniteMoe(Granite):
    architecture = "GraniteMoeForCausalLM"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.routing = replace(read_routing(options, "num_local_experts"), normalized=True)

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> LlamaLayer:
        attention = Attention(
            f"{name}.self_attn", config, partition, qkv_bias=self.bias, output_bias=self.bias
        )
        block = f"{name}.block_sparse_moe"
        router = Router(f"{block}.router.layer", config, self.routing)
        storage = Stacked(f"{block}.input_linear", f"{block}.output_linear")
        routed = RoutedExperts(router, storage, config.intermediate_size, config, partition)
        return LlamaLayer(name, config, partition, attention, MixtureOfExperts(routed, partition))
