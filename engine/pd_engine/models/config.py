"""A model's `config.json`, and all that follows from it without torch and without the weights.

An option that would change the answers, and that is not implemented, is refused by name.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pd_engine.checkpoint.options import Options, load_failed
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.formats import read_weight_format
from pd_engine.layers.partition import Partition
from pd_engine.layers.rope_scaling import LongScaling
from pd_engine.layers.rotary import Rope, read_rope
from pd_engine.models import FAMILIES, wrappers
from pd_engine.models.decoder import Decoder, Family
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.topology import Geometry, Shape, part

if TYPE_CHECKING:
    from pd_engine.checkpoint.tensors import Checkpoint

ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
MAX_LAYERS = 4096
"""Every layer is built in order to size the model, so an absurd count must be refused first."""
MAX_HEADS = 4096
"""Each tensor parallel size up to the number of heads is tried, to list those that work."""

_LEFTOVER = re.compile(
    r"(^|\.)(rotary_emb\.\w*(inv_freq|_cached)|position_ids|causal_mask|masked_bias|_extra_state)$"
)
"""Some checkpoints hold tables that follow from the config, or the state of a training library."""

_OTHER_ATTENTION = {
    "full_attention_interval": "linear",
    "linear_attn_config": "linear",
    "linear_num_key_heads": "linear",
    "blocksparse_block_size": "sparse",
    "index_topk": "sparse",
    "sparse_attention_config": "sparse",
    "sparse_config": "sparse",
}
"""Keys that say more about why a model cannot be served than its `model_type` does."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig(LayerConfig):
    family: Family
    layers: int
    dtype: str
    context_tokens: int

    @cached_property
    def whole(self) -> Decoder:
        """All of the model's layers, unsharded. They describe it, and are never loaded."""
        return Decoder(self.family, self, partition_of(self, Shape(), 0))

    @property
    def variant(self) -> str:
        """All that the spec, and not the model's files, decides about the values of the KV."""
        scaling = self.rope.scaling
        variant = f"{self.dtype} {scaling.key}" if isinstance(scaling, LongScaling) else self.dtype
        extras = ["fp8 KV" * self.fp8_cache, self.weight_format.variant]
        return " ".join([variant, *filter(None, extras)])

    def geometry(self, block_size: int) -> Geometry:
        layers, kv = self.whole.cache_layers, self.whole.token_kv
        item_bytes = 1 if self.fp8_cache else ITEM_BYTES[self.dtype]
        return Geometry(layers, kv.heads, kv.head_size, block_size, item_bytes, kv.parts)


def parse_config(
    fields: dict[str, Any],
    dtype: str = "auto",
    max_context_tokens: int | None = None,
    kv_dtype: str = "auto",
    quantize: str | None = None,
) -> ModelConfig:
    outer = Options(fields)
    text = wrappers.text_model(outer)
    family, options = _family(text or outer)
    weight_format = read_weight_format(fields, options, quantize, kv_dtype == "fp8")
    _refuse_unimplemented(options, family)

    hidden_size = options.positive("hidden_size", int)
    heads = options.positive("num_attention_heads", int)
    if heads > MAX_HEADS:
        raise options.refusal("num_attention_heads", f"is invalid: it must be {MAX_HEADS} or fewer")
    kv_heads = options.positive("num_key_value_heads", int, heads)
    if heads % kv_heads:
        raise options.refusal("num_key_value_heads", f"does not divide the {heads} heads")
    head_size = family.head_size or options.positive("head_dim", int, hidden_size // heads)
    layers = options.positive("num_hidden_layers", int)
    if layers > MAX_LAYERS:
        raise options.refusal("num_hidden_layers", f"is invalid: it must be {MAX_LAYERS} or fewer")
    section, types = family.rope_section(options), family.rope_types
    rope = read_rope(
        options, section, head_size, max_context_tokens, types, family.partial_rotation
    )
    return ModelConfig(
        family=family,
        weight_format=weight_format,
        rope=replace(rope, interleaved=family.interleaved_rotation),
        fp8_cache=kv_dtype == "fp8",
        dtype=_stored_dtype(outer, options) if dtype == "auto" else dtype,
        context_tokens=_context_tokens(options, rope, max_context_tokens),
        vocab_size=options.positive("vocab_size", int),
        hidden_size=hidden_size,
        intermediate_size=options.positive("intermediate_size", int),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_eps=options.get("rms_norm_eps", float, 1e-6),
        tied_head=options.get("tie_word_embeddings", bool, False),
        tensor_prefix=wrappers.TEXT_PREFIX if text else "",
    )


def partition_of(config: ModelConfig, shape: Shape, rank: int) -> Partition:
    """Refuses a shape that cannot work."""
    _check_shape(config, shape)
    stage, tensor_rank = divmod(rank, shape.tensor)
    return Partition(
        layers=part(config.layers, shape.pipeline, stage),
        tensor_rank=tensor_rank,
        tensor_size=shape.tensor,
        embeds=stage == 0,
        predicts=stage == shape.pipeline - 1,
    )


def even_tensor_sizes(config: ModelConfig) -> list[int]:
    """Those that give every rank of a stage as many heads as the others."""
    return [
        tensor
        for tensor in range(1, config.heads + 1)
        if config.heads % tensor == 0 and 0 in (config.kv_heads % tensor, tensor % config.kv_heads)
    ]


def weight_bytes(config: ModelConfig, partition: Partition) -> int:
    layers = Decoder(config.family, config, partition).walk()
    item_bytes = ITEM_BYTES[config.dtype]
    return sum(piece.nbytes(item_bytes) for layer in layers for piece in layer.slices)


def refuse_unused(checkpoint: "Checkpoint", config: ModelConfig) -> None:
    """A tensor that no layer reads means that the model computes something that we do not.

    That does not hold for leftovers, nor for a module beside the decoder and its output head, such
    as a vision tower or the value head of reinforcement learning.
    """
    beyond = range(config.layers, config.layers + config.family.unused_layers)
    unused = tuple(f"{config.tensor_prefix}model.layers.{number}." for number in beyond)
    known: set[str] = set()
    for layer in config.whole.walk():
        known.update((piece.name for piece in layer.slices), layer.optional_tensors)
    modules = {"model", "lm_head", *(name.partition(".")[0] for name in known)}
    for name in checkpoint:
        beside = name.partition(".")[0] not in modules or name.startswith(unused)
        if name in known or beside or _LEFTOVER.search(name):
            continue
        # Quantizers leave these in layers that have none.
        idle = name.endswith((".bias", "_zero_point")) and checkpoint.is_zero(name)
        if not (idle or config.weight_format.has_no_use_for(name)):
            raise load_failed(f"the checkpoint's {name} has no place in the model of config.json")


def _family(options: Options) -> tuple[Family, Options]:
    """Also returns the options with the family's defaults filled in."""
    for key, attention in _OTHER_ATTENTION.items():
        if options.fields.get(key):
            reason = f"calls for {attention} attention, which is not implemented"
            raise options.refusal(key, f"{reason}; set spec.engine.name to Vllm")
    kind = FAMILIES.get(options.get("model_type", str))
    if kind is None:
        reason = (
            "is an unsupported architecture; set spec.engine.name to Vllm, or use one of "
            + ", ".join(FAMILIES)
        )
        raise options.refusal("model_type", reason)
    unset = {key: value for key, value in kind.defaults.items() if options.fields.get(key) is None}
    options = replace(options, fields={**options.fields, **unset})
    family = kind(options)
    options.only("architectures", [family.architecture])
    return family, options


def _refuse_unimplemented(options: Options, family: Family) -> None:
    options.only("dual_chunk_attention_config")
    options.only("hidden_act", *family.activations)
    options.only("is_causal", True)
    options.only("per_layer_config", {})
    options.each_only("layer_types", *family.layer_types)


def _stored_dtype(*sections: Options) -> str:
    for options in sections:
        for name in "dtype", "torch_dtype":
            if options.fields.get(name):
                options.only(name, *ITEM_BYTES)
                return options.get(name, str)
    return "float32"


def _context_tokens(options: Options, rope: Rope, asked: int | None) -> int:
    own = options.positive("max_position_embeddings", int)
    if rope.scaling:
        own = max(own, rope.scaling.positions)
    context = asked or own
    if context > own:
        raise load_failed(
            f"spec.model.maxContextTokens: {context} is beyond the model's {own} positions; "
            f"use {own} or fewer"
        )
    return context


def _check_shape(config: ModelConfig, shape: Shape) -> None:
    if shape.tensor > config.heads:
        fault = f"tensorParallel {shape.tensor} is more than the model's {config.heads} heads"
    elif shape.pipeline > config.layers:
        fault = f"pipelineParallel {shape.pipeline} is more than the model's {config.layers} layers"
    else:
        return
    even = ", ".join(map(str, even_tensor_sizes(config)))
    raise FatalError(
        Cause.INVALID_TOPOLOGY,
        f"{fault}; use tensorParallel 1 to {config.heads} ({even} split evenly) "
        f"and pipelineParallel 1 to {config.layers}",
    )
