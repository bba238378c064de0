"""What every family shares: an embedding, a stack of the family's layers, a norm and a head."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from pd_engine.checkpoint.options import Options
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.embedding import Embedding, OutputHead
from pd_engine.layers.layer import Layer, StepContext
from pd_engine.layers.norm import RMSNorm
from pd_engine.layers.partition import Partition
from pd_engine.layers.residual import Residual
from pd_engine.layers.rotary import ROPE_TYPES, rope_section
from pd_engine.models.windows import FULL


class DecoderLayer(Layer, ABC):
    @abstractmethod
    def __call__(self, step: StepContext, residual: Residual) -> None:
        """Adds this layer's results to the residual stream."""


class Family(ABC):
    architecture: ClassVar[str]
    """The one entry that `architectures` in `config.json` may have."""
    defaults: ClassVar[Mapping[str, object]] = {}
    """What `transformers` gives the keys that a config leaves unset, where Llama's differ."""
    rope_types: ClassVar[Mapping[str, str]] = ROPE_TYPES
    partial_rotation: ClassVar[bool] = False
    """Whether `partial_rotary_factor` applies. If not, a config that sets it is refused."""
    interleaved_rotation: ClassVar[bool] = False
    activations: ClassVar[tuple[str, ...]] = "silu", "swish"
    """What `hidden_act` may be."""
    layer_types: ClassVar[tuple[str, ...]] = (FULL,)
    """What the entries of `layer_types` may be."""
    head_size: int | None = None
    """The size that RoPE is made for, if `head_dim` does not state it."""
    unused_layers: int = 0
    """How many layers a checkpoint may have after the model's own, which serving does not need."""

    @abstractmethod
    def __init__(self, options: Options) -> None:
        """Reads the options that only this family has, and refuses those that it cannot honor."""

    @abstractmethod
    def layer(
        self, name: str, number: int, config: LayerConfig, partition: Partition
    ) -> DecoderLayer:
        """`name` is what the names of the layer's tensors start with, such as `model.layers.0`."""

    def rope_section(self, options: Options) -> Options:
        return rope_section(options)

    def adjust(self, config: LayerConfig) -> LayerConfig:
        """Returns what all the layers are built from, the embedding and the head included."""
        return config


class Decoder(Layer):
    """One rank's part of a model. What belongs to another pipeline stage is None."""

    def __init__(self, family: Family, config: LayerConfig, partition: Partition) -> None:
        config, prefix = family.adjust(config), config.tensor_prefix
        embedding = Embedding(f"{prefix}model.embed_tokens", config, partition)
        self.embedding = embedding if partition.embeds else None
        self.layers = [
            family.layer(f"{prefix}model.layers.{number}", number, config, partition)
            for number in partition.layers
        ]
        self.norm = self.head = None
        if partition.predicts:
            self.norm = RMSNorm(f"{prefix}model.norm", config)
            self.head = OutputHead(f"{prefix}lm_head", config, partition, embedding)

        storing = [(layer, layer.stores) for layer in self.walk() if layer.stores]
        for index, (layer, _) in enumerate(storing):
            layer.cache_layer = index
        self.cache_layers = len(storing)
        # The cache is one tensor, so all layers must store the same for a token.
        [self.token_kv] = {stores for _, stores in storing}
