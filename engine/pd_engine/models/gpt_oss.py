"""gpt-oss: attention with sinks and a window in every other layer, and clamped experts with biases."""

from dataclasses import replace
from typing import ClassVar

from pd_engine.checkpoint.options import Options
from pd_engine.kernels.expert_options import Gating
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.expert_storage import Stacked
from pd_engine.layers.experts import MixtureOfExperts, RoutedExperts
from pd_engine.layers.partition import Partition
from pd_engine.layers.router import Router
from pd_engine.models.decoder import Family
from pd_engine.models.llama import LlamaLayer
from pd_engine.models.routing import read_routing
from pd_engine.models.windows import FULL, SLIDING, Windows, sliding_window


class GptOss(Family):
    architecture = "GptOssForCausalLM"
    defaults: ClassVar = {
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    }
    layer_types = FULL, SLIDING

    def __init__(self, options: Options) -> None:
        self.bias = options.get("attention_bias", bool, True)
        self.windows = Windows(
            options, sliding_window(options, 128), lambda number: number % 2 == 0
        )
        self.routing = replace(read_routing(options, "num_local_experts"), normalized=True)
        self.gating = Gating(
            sharpness=options.positive("swiglu_alpha", float, 1.702),
            limit=options.positive("swiglu_limit", float, 7.0),
            offset=1,
        )

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> LlamaLayer:
        attention = Attention(
            f"{name}.self_attn",
            config,
            partition,
            qkv_bias=self.bias,
            output_bias=self.bias,
            window=self.windows.of(number),
            sinks=True,
        )
        router = Router(f"{name}.mlp.router", config, self.routing, bias=True)
        experts, width = f"{name}.mlp.experts", config.intermediate_size
        storage = Stacked(
            f"{experts}.gate_up_proj", f"{experts}.down_proj", transposed=True, interleaved=True
        )
        routed = RoutedExperts(
            router, storage, width, config, partition, gating=self.gating, biases=True
        )
        return LlamaLayer(name, config, partition, attention, MixtureOfExperts(routed, partition))
