"""Llama 4's text model: a shared expert and a routed one, whose score multiplies its input."""

from dataclasses import replace
from typing import ClassVar

from pd_engine.checkpoint.options import Options
from pd_engine.kernels.expert_options import Gating, Scoring
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.expert_storage import Separate, Stacked
from pd_engine.layers.experts import MixtureOfExperts, RoutedExperts
from pd_engine.layers.mlp import GatedMLP
from pd_engine.layers.partition import Partition
from pd_engine.layers.router import Router
from pd_engine.models.decoder import Family
from pd_engine.models.llama import LlamaLayer
from pd_engine.models.llama4_attention import Llama4Attention
from pd_engine.models.routing import read_routing
from pd_engine.models.windows import CHUNKED, FULL

_GATING = Gating(weighs_inputs=True)


class Llama4(Family):
    architecture = "Llama4ForCausalLM"
    defaults: ClassVar = {"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 500_000.0}
    layer_types = FULL, CHUNKED
    interleaved_rotation = True

    def __init__(self, options: Options) -> None:
        self.attention = Llama4Attention(options)
        self.routing = replace(read_routing(options, "num_local_experts"), scoring=Scoring.SIGMOID)
        self.dense_width = options.positive("intermediate_size_mlp", int, 16_384)
        self.interval = options.positive("interleave_moe_layer_step", int, 1)
        listed = options.fields.get("moe_layers") is not None
        self.mixtures = set(options.get("moe_layers", list[int])) if listed else None

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> LlamaLayer:
        attention = self.attention.layer(f"{name}.self_attn", number, config, partition)
        mlp = self._block(f"{name}.feed_forward", number, config, partition)
        return LlamaLayer(name, config, partition, attention, mlp)

    def _block(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> GatedMLP | MixtureOfExperts:
        dense = (
            (number + 1) % self.interval if self.mixtures is None else number not in self.mixtures
        )
        if dense:
            return GatedMLP(name, config, partition, width=self.dense_width)
        router, experts = Router(f"{name}.router", config, self.routing), f"{name}.experts"
        stacked = Stacked(f"{experts}.gate_up_proj", f"{experts}.down_proj", transposed=True)
        storage = Separate(f"{experts}.{{}}") if config.weight_format.splits_experts else stacked
        width = config.intermediate_size
        routed = RoutedExperts(router, storage, width, config, partition, gating=_GATING)
        shared = GatedMLP(f"{name}.shared_expert", config, partition, summed=False)
        return MixtureOfExperts(routed, partition, shared)
