"""SmolLM3: Llama's layers, of which every fourth has no position embedding (NoPE)."""

from collections.abc import Callable
from typing import ClassVar

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.partition import Partition
from pd_engine.models.decoder import Family
from pd_engine.models.llama import LlamaLayer
from pd_engine.models.windows import FULL, SLIDING, Windows, sliding_window


class SmolLM3(Family):
    architecture = "SmolLM3ForCausalLM"
    defaults: ClassVar = {"rope_theta": 2e6, "tie_word_embeddings": True}
    layer_types = FULL, SLIDING

    def __init__(self, options: Options) -> None:
        options.only("mlp_bias", False)
        self.bias = options.get("attention_bias", bool, False)
        self.rotates = rotating_layers(options)
        window = sliding_window(options) if options.get("use_sliding_window", bool, False) else None
        self.windows = Windows(options, window, lambda number: not self.rotates(number))

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> LlamaLayer:
        attention = Attention(
            f"{name}.self_attn",
            config,
            partition,
            qkv_bias=self.bias,
            output_bias=self.bias,
            rotates=self.rotates(number),
            window=self.windows.of(number),
        )
        return LlamaLayer(name, config, partition, attention)


def rotating_layers(options: Options) -> Callable[[int], bool]:
    """Despite its name, `no_rope_layers` holds 1 for each layer that does rotate."""
    rotates = options.get("no_rope_layers", list[int], [])
    if not rotates:
        interval = options.positive("no_rope_layer_interval", int, 4)
        return lambda number: (number + 1) % interval != 0
    if len(rotates) < (layers := options.positive("num_hidden_layers", int)):
        raise options.refusal("no_rope_layers", f"does not cover the {layers} layers")
    return lambda number: bool(rotates[number])
