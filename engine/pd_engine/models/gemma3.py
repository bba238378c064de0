"""Gemma 3: Gemma 2 with norms on queries and keys, and a RoPE of their own for windowed layers."""

from dataclasses import replace
from typing import ClassVar

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.norm import PerHeadNorm
from pd_engine.layers.partition import Partition
from pd_engine.layers.rotary import read_rope
from pd_engine.models.gemma2 import Gemma2, GemmaLayer
from pd_engine.models.windows import FULL, SLIDING, Windows, sliding_window


class Gemma3(Gemma2):
    architecture = "Gemma3ForCausalLM"
    defaults: ClassVar = Gemma2.defaults | {
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
    }
    rope_types: ClassVar = {name: name for name in ("default", "linear", "llama3", "yarn")}
    default_caps = None, None

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        # `transformers` reads these and does not apply them, so it is unclear what they would mean.
        options.only("attn_logit_softcapping")
        if options.path:  # Only in a multimodal wrapper.
            options.only("final_logit_softcapping")

        period = options.positive("sliding_window_pattern", int, 6)
        window = sliding_window(options, 4096)
        if window is None:
            raise options.refusal("sliding_window", "is invalid: Gemma 3 needs a window")
        self.windows = Windows(options, window, lambda number: (number + 1) % period != 0)
        section = _section(options, SLIDING, "rope_local_base_freq", 10_000.0)
        head_size = options.positive("head_dim", int)
        self.windowed_rope = read_rope(options, section, head_size, None, self.rope_types)

    def rope_section(self, options: Options) -> Options:
        """`rope_scaling` and `rope_theta` apply only to the layers that see everything."""
        section, scaling = (
            _section(options, FULL, "rope_theta", 1e6),
            options.section("rope_scaling"),
        )
        if not scaling.fields:
            return section
        return replace(scaling, fields={**section.fields, **scaling.fields})

    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> GemmaLayer:
        window = self.windows.of(number)
        attention = Attention(
            f"{name}.self_attn",
            replace(config, rope=self.windowed_rope) if window else config,
            partition,
            qkv_bias=self.bias,
            output_bias=self.bias,
            qk_norm=PerHeadNorm,
            window=window,
        )
        return GemmaLayer(name, config, partition, attention)


def _section(options: Options, layer_type: str, theta_key: str, theta: float) -> Options:
    """`transformers` 5 has a section for each type of layer. Before it, each theta had a key."""
    sections = options.section("rope_parameters")
    for key in sections.fields.keys() - {FULL, SLIDING}:
        sections.only(key)
    section = sections.section(layer_type)
    if section.fields.get("rope_theta") is not None:
        return section
    theta = options.positive(theta_key, float, theta)
    return replace(section, fields={**section.fields, "rope_theta": theta})
