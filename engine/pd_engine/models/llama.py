"""Llama 2 and 3, and the many models that share their architecture, such as SmolLM2."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.layer import StepContext
from pd_engine.layers.mlp import GatedMLP
from pd_engine.layers.norm import RMSNorm
from pd_engine.layers.partition import Partition
from pd_engine.layers.residual import Residual
from pd_engine.models.decoder import DecoderLayer, Family

if TYPE_CHECKING:
    from torch import Tensor


class Block(Protocol):
    """A layer whose result is added to the residual stream."""

    def __call__(self, step: StepContext, x: Tensor) -> Tensor: ...


class LlamaLayer(DecoderLayer):
    """Attention and then an MLP, by default a SwiGLU one, each with an RMS norm on its input."""

    def __init__(
        self,
        name: str,
        config: LayerConfig,
        partition: Partition,
        attention: Block,
        mlp: Block | None = None,
        *,
        fused_mlp: bool = False,
    ) -> None:
        self.attention_norm = RMSNorm(f"{name}.input_layernorm", config)
        self.attention = attention
        self.mlp_norm = RMSNorm(f"{name}.post_attention_layernorm", config)
        self.mlp = mlp or GatedMLP(f"{name}.mlp", config, partition, fused=fused_mlp)

    def __call__(self, step: StepContext, residual: Residual) -> None:
        residual.add(self.attention(step, residual.normalized(self.attention_norm)))
        residual.add(self.mlp(step, residual.normalized(self.mlp_norm)))


class Llama(Family):
    architecture = "LlamaForCausalLM"

    def __init__(self, options: Options) -> None:
        options.only("mlp_bias", False)
        self.bias = options.get("attention_bias", bool, False)

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> LlamaLayer:
        attention = Attention(
            f"{name}.self_attn", config, partition, qkv_bias=self.bias, output_bias=self.bias
        )
        return LlamaLayer(name, config, partition, attention)
