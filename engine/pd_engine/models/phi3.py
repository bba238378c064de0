"""Phi-3 and Phi-4: Llama's layers stored as fused matrices, with partial rotation and LongRoPE."""

from typing import ClassVar

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.partition import Partition
from pd_engine.models.decoder import Family
from pd_engine.models.llama import LlamaLayer
from pd_engine.models.windows import sliding_window


class Phi3(Family):
    architecture = "Phi3ForCausalLM"
    defaults: ClassVar = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
    # Early checkpoints have two other names for LongRoPE.
    rope_types: ClassVar = {"default": "default"} | dict.fromkeys(
        ["longrope", "su", "yarn"], "longrope"
    )
    partial_rotation = True

    def __init__(self, options: Options) -> None:
        self.window = sliding_window(options)
        if self.window:  # `transformers` gives it to every layer, whatever this says.
            options.only("layer_types")

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> LlamaLayer:
        attention = Attention(
            f"{name}.self_attn", config, partition, window=self.window, fused=True
        )
        return LlamaLayer(name, config, partition, attention, fused_mlp=True)
