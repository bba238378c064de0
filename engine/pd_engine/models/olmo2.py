"""OLMo 2: norms on the outputs of each block, and on the queries and keys of all heads together."""

from typing import ClassVar

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.layer import StepContext
from pd_engine.layers.mlp import GatedMLP
from pd_engine.layers.norm import AllHeadsNorm, RMSNorm
from pd_engine.layers.partition import Partition
from pd_engine.layers.residual import Residual
from pd_engine.models.decoder import DecoderLayer, Family


class Olmo2Layer(DecoderLayer):
    def __init__(self, name: str, config: LayerConfig, partition: Partition, bias: bool) -> None:
        self.attention = Attention(
            f"{name}.self_attn",
            config,
            partition,
            qkv_bias=bias,
            output_bias=bias,
            qk_norm=AllHeadsNorm,
        )
        self.attention_norm = RMSNorm(f"{name}.post_attention_layernorm", config)
        self.mlp = GatedMLP(f"{name}.mlp", config, partition)
        self.mlp_norm = RMSNorm(f"{name}.post_feedforward_layernorm", config)

    def __call__(self, step: StepContext, residual: Residual) -> None:
        residual.add(self.attention_norm(step.kernels, self.attention(step, residual.value())))
        residual.add(self.mlp_norm(step.kernels, self.mlp(step, residual.value())))


class Olmo2(Family):
    architecture = "Olmo2ForCausalLM"
    defaults: ClassVar = {"rms_norm_eps": 1e-5}

    def __init__(self, options: Options) -> None:
        self.bias = options.get("attention_bias", bool, False)

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> Olmo2Layer:
        return Olmo2Layer(name, config, partition, self.bias)
