"""SmolLM3: Llama's layers, of which every fourth has no position embedding (NoPE)."""

from typing import ClassVar

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.partition import Partition
from pd_engine.models.decoder import Family
from pd_engine.models.llama import LlamaLayer


class SmolLM3(Family):
    architecture = "SmolLM3ForCausalLM"
    defaults: ClassVar = {"rope_theta": 2e6, "tie_word_embeddings": True}

    def __init__(self, options: Options) -> None:
        options.only("mlp_bias", False)
        options.only("use_sliding_window", False)
        self.bias = options.get("attention_bias", bool, False)
        # Despite its name, `no_rope_layers` holds 1 for each layer that does rotate.
        self.rotates: list[int] | None = None
        if options.fields.get("no_rope_layers") is None:
            self.interval = options.positive("no_rope_layer_interval", int, 4)
            return
        self.rotates = options.get("no_rope_layers", list[int])
        if len(self.rotates) < (layers := options.positive("num_hidden_layers", int)):
            raise options.refusal("no_rope_layers", f"does not cover the {layers} layers")

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> LlamaLayer:
        rotates = self.rotates[number] if self.rotates else (number + 1) % self.interval
        attention = Attention(
            f"{name}.self_attn",
            config,
            partition,
            qkv_bias=self.bias,
            output_bias=self.bias,
            rotates=bool(rotates),
        )
        return LlamaLayer(name, config, partition, attention)
