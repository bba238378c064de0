"""Granite's dense models: Llama, with multipliers on the embedding, scores, blocks and logits."""

from dataclasses import replace

from pd_engine.checkpoint.options import Options
from pd_engine.layers.config import LayerConfig
from pd_engine.models.llama import Llama


class Granite(Llama):
    architecture = "GraniteForCausalLM"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.embedding = options.positive("embedding_multiplier", float, 1.0)
        self.attention = options.positive("attention_multiplier", float, 1.0)
        self.residual = options.positive("residual_multiplier", float, 1.0)
        self.logits = options.positive("logits_scaling", float, 1.0)

    def adjust(self, config: LayerConfig) -> LayerConfig:
        """Granite computes `h += r * block(norm(h))`. Here the residual stream holds `h / r`.

        A block's output is then added as it is, and no weight is rounded again. Only RMS norms read
        the stream, and they give the same result for `h / r` once their epsilon is divided by `r²`.
        """
        return replace(
            config,
            embedding_scale=self.embedding / self.residual,
            norm_eps=config.norm_eps / self.residual**2,
            attention_scale=self.attention,
            logits_divisor=self.logits,
        )
