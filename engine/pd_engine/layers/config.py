"""The sizes and options of a model that its layers are built from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pd_engine.layers.formats.interface import WeightFormat
    from pd_engine.layers.rotary import Rope


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """Sizes are those of the whole model."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    rope: Rope
    weight_format: WeightFormat
    tied_head: bool
    """The output head is the embedding, unless the checkpoint has one of its own."""
    tensor_prefix: str = ""
    """What a multimodal checkpoint puts before the names of its text model's tensors."""
    embedding_scale: float = 1
    attention_scale: float | None = None
    """It multiplies the scores. If it is unset, it is the inverse root of the head size."""
    attention_soft_cap: float | None = None
    logits_divisor: float = 1
    logits_soft_cap: float | None = None
    norm_offset: float = 0
    """It is added to the weight of every norm."""
    gelu: bool = False
    """An MLP's gate has GELU's tanh approximation in place of SiLU."""
    fp8_cache: bool = False
