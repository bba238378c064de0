"""Gemma 2: norms before and after each block, a GELU gate, alternating windows and soft caps."""

import math
from dataclasses import replace
from typing import ClassVar

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.layer import StepContext
from pd_engine.layers.mlp import GatedMLP
from pd_engine.layers.norm import RMSNorm
from pd_engine.layers.partition import Partition
from pd_engine.layers.residual import Residual
from pd_engine.models.decoder import DecoderLayer, Family
from pd_engine.models.windows import FULL, SLIDING, Windows, sliding_window


class GemmaLayer(DecoderLayer):
    def __init__(
        self, name: str, config: LayerConfig, partition: Partition, attention: Attention
    ) -> None:
        self.before_attention = RMSNorm(f"{name}.input_layernorm", config)
        self.attention = attention
        self.after_attention = RMSNorm(f"{name}.post_attention_layernorm", config)
        self.before_mlp = RMSNorm(f"{name}.pre_feedforward_layernorm", config)
        self.mlp = GatedMLP(f"{name}.mlp", config, partition)
        self.after_mlp = RMSNorm(f"{name}.post_feedforward_layernorm", config)

    def __call__(self, step: StepContext, residual: Residual) -> None:
        attended = self.attention(step, residual.normalized(self.before_attention))
        residual.add(self.after_attention(step.kernels, attended))
        fed_forward = self.mlp(step, residual.normalized(self.before_mlp))
        residual.add(self.after_mlp(step.kernels, fed_forward))


class Gemma2(Family):
    architecture = "Gemma2ForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 256_000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }
    activations = ("gelu_pytorch_tanh",)
    layer_types = FULL, SLIDING
    default_caps: ClassVar[tuple[float | None, float | None]] = 50.0, 30.0
    """On the scores and on the logits, for a config that lacks their keys."""

    def __init__(self, options: Options) -> None:
        options.only("hidden_activation", *self.activations)
        options.only("use_bidirectional_attention", False)
        self.bias = options.get("attention_bias", bool, False)
        self.scale = 1 / math.sqrt(options.positive("query_pre_attn_scalar", float, 256))
        self.score_cap = _cap(options, "attn_logit_softcapping", self.default_caps[0])
        self.logit_cap = _cap(options, "final_logit_softcapping", self.default_caps[1])
        self.windows = Windows(options, sliding_window(options, 4096), lambda n: n % 2 == 0)

    def adjust(self, config: LayerConfig) -> LayerConfig:
        return replace(
            config,
            embedding_scale=math.sqrt(config.hidden_size),
            norm_offset=1,
            gelu=True,
            attention_scale=self.scale,
            attention_soft_cap=self.score_cap,
            logits_soft_cap=self.logit_cap,
        )

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> GemmaLayer:
        attention = Attention(
            f"{name}.self_attn",
            config,
            partition,
            qkv_bias=self.bias,
            output_bias=self.bias,
            window=self.windows.of(number),
        )
        return GemmaLayer(name, config, partition, attention)


def _cap(options: Options, key: str, default: float | None) -> float | None:
    """`null` turns a cap off."""
    if options.fields.get(key, default) is None:
        return None
    return options.positive(key, float, default)
