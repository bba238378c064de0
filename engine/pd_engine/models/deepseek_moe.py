"""The feed-forward blocks of DeepSeek and GLM-4.5: a few dense layers, then many small experts."""

from dataclasses import replace

from pd_engine.checkpoint.options import Options
from pd_engine.kernels.expert_options import Routing, Scoring
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.expert_storage import Separate
from pd_engine.layers.experts import MixtureOfExperts, RoutedExperts
from pd_engine.layers.mlp import GatedMLP
from pd_engine.layers.partition import Partition
from pd_engine.layers.router import Router
from pd_engine.models.routing import read_count, read_routing, with_groups


class DeepSeekMoE:
    def __init__(self, options: Options, routing: Routing, *, selection_bias: bool) -> None:
        options.only("moe_layer_freq", 1)
        options.only("mlp_bias", False)
        scale = options.positive("routed_scaling_factor", float, 1.0)
        self._routing, self._selection_bias = replace(routing, scale=scale), selection_bias
        self._dense_layers = read_count(options, "first_k_dense_replace", 0)
        self._width = options.positive("moe_intermediate_size", int)
        self._shared_width = read_count(options, "n_shared_experts") * self._width

    def block(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> GatedMLP | MixtureOfExperts:
        if number < self._dense_layers:
            return GatedMLP(name, config, partition)
        router = Router(f"{name}.gate", config, self._routing, selection_bias=self._selection_bias)
        storage = Separate(f"{name}.experts.{{}}")
        routed, shared = RoutedExperts(router, storage, self._width, config, partition), None
        if width := self._shared_width:
            shared = GatedMLP(
                f"{name}.shared_experts", config, partition, width=width, summed=False
            )
        return MixtureOfExperts(routed, partition, shared)


def v3_blocks(options: Options) -> DeepSeekMoE:
    """From V3 on, scores are sigmoids, and a bias on the choice keeps the experts' loads even."""
    options.only("scoring_func", "sigmoid")
    options.only("topk_method", "noaux_tc")
    routing = read_routing(options, "n_routed_experts", "num_local_experts")
    normalized = options.get("norm_topk_prob", bool, "norm_topk_prob" not in options.fields)
    routing = replace(routing, scoring=Scoring.SIGMOID, normalized=normalized)
    return DeepSeekMoE(options, with_groups(routing, options, leaders=2), selection_bias=True)


def prediction_layers(options: Options) -> int:
    """How many layers for multi-token prediction follow the model's own in its checkpoint."""
    name = "num_nextn_predict_layers"
    count = read_count(options, name, read_count(options, "num_mtp_layers", 1))
    return min(count, options.positive("num_hidden_layers", int))
