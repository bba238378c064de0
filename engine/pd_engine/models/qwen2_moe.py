"""Qwen1.5-MoE and Qwen2-MoE: Qwen2's attention, and routed experts beside a gated shared one."""

from dataclasses import replace

from pd_engine.checkpoint.options import Options
from pd_engine.kernels.expert_options import Routing, Scoring
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.expert_storage import Separate
from pd_engine.layers.experts import MixtureOfExperts, RoutedExperts
from pd_engine.layers.mlp import GatedMLP
from pd_engine.layers.partition import Partition
from pd_engine.layers.router import Router
from pd_engine.models.decoder import Family
from pd_engine.models.llama import LlamaLayer
from pd_engine.models.routing import read_routing
from pd_engine.models.windows import FULL, SLIDING, Windows, sliding_window

_SHARED_GATE = Routing(experts=1, chosen=1, scoring=Scoring.SIGMOID)
"""The shared expert's result is multiplied by a sigmoid, which makes it a mixture of one."""


class QwenBlocks:
    """The feed-forward blocks of both Qwen families. Some layers may be dense."""

    def __init__(self, options: Options, routing: Routing, shared_width: int | None) -> None:
        self._routing = replace(routing, normalized=options.get("norm_topk_prob", bool, False))
        self._width = options.positive("moe_intermediate_size", int)
        self._shared_width = shared_width
        self._interval = options.positive("decoder_sparse_step", int, 1)
        self._dense_layers = set(options.get("mlp_only_layers", list[int], []))

    def block(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> GatedMLP | MixtureOfExperts:
        if number in self._dense_layers or (number + 1) % self._interval:
            return GatedMLP(name, config, partition)
        router = Router(f"{name}.gate", config, self._routing)
        storage = Separate(f"{name}.experts.{{}}")
        routed, shared = RoutedExperts(router, storage, self._width, config, partition), None
        if width := self._shared_width:
            gate = Router(f"{name}.shared_expert_gate", config, _SHARED_GATE)
            shared = RoutedExperts(
                gate, Separate(f"{name}.shared_expert"), width, config, partition
            )
        return MixtureOfExperts(routed, partition, shared)


class Qwen2Moe(Family):
    architecture = "Qwen2MoeForCausalLM"
    layer_types = FULL, SLIDING

    def __init__(self, options: Options) -> None:
        self.bias = options.get("qkv_bias", bool, True)
        window, end = None, 0
        if options.get("use_sliding_window", bool, False):
            window, end = sliding_window(options, 4096), options.get("max_window_layers", int, 28)
        self.windows = Windows(options, window, lambda number: number % 2 == 0 and number < end)
        shared_width = options.positive("shared_expert_intermediate_size", int)
        self.blocks = QwenBlocks(options, read_routing(options, "num_experts"), shared_width)

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> LlamaLayer:
        window = self.windows.of(number)
        attention = Attention(
            f"{name}.self_attn", config, partition, qkv_bias=self.bias, window=window
        )
        mlp = self.blocks.block(f"{name}.mlp", number, config, partition)
        return LlamaLayer(name, config, partition, attention, mlp)
