"""A model's `config.json`, reduced to what the engine computes with.

An option that would change the answers, and that is not implemented, is refused by name.
"""

from dataclasses import dataclass
from typing import Any

from pd_engine.model.families import FAMILIES
from pd_engine.model.families.traits import Traits
from pd_engine.model.options import Options, load_failed
from pd_engine.protocol.topology import Geometry

ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_frequency_factor: float
    high_frequency_factor: float
    original_context: int


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    traits: Traits
    dtype: str
    context_tokens: int
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    tied_head: bool

    def geometry(self, block_size: int) -> Geometry:
        item_bytes = ITEM_BYTES[self.dtype]
        return Geometry(self.layers, self.kv_heads, self.head_size, block_size, item_bytes)


def parse_config(
    fields: dict[str, Any], dtype: str = "auto", max_context_tokens: int | None = None
) -> ModelConfig:
    options = Options(fields)
    traits = _traits(options)
    _refuse_unimplemented(options)

    hidden_size = options.positive("hidden_size", int)
    heads = options.positive("num_attention_heads", int)
    kv_heads = options.positive("num_key_value_heads", int, heads)
    if heads % kv_heads:
        raise options.refusal("num_key_value_heads", f"does not divide the {heads} heads")
    head_size = options.positive("head_dim", int, traits.default_head_size or hidden_size // heads)
    if head_size % 2:
        raise load_failed(f"config.json: RoPE cannot rotate an odd head_dim of {head_size}")

    # `transformers` 5 moved rope_theta and rope_scaling into rope_parameters.
    rope = options.section("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")
    theta = rope.positive("rope_theta", float, options.positive("rope_theta", float, 10_000.0))
    return ModelConfig(
        traits=traits,
        dtype=_stored_dtype(options) if dtype == "auto" else dtype,
        context_tokens=_context_tokens(options, traits, max_context_tokens),
        vocab_size=options.positive("vocab_size", int),
        hidden_size=hidden_size,
        intermediate_size=options.positive("intermediate_size", int),
        layers=options.positive("num_hidden_layers", int),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_eps=options.get("rms_norm_eps", float, 1e-6),
        rope_theta=theta,
        rope_scaling=_rope_scaling(rope),
        tied_head=options.get("tie_word_embeddings", bool, False),
    )


def _traits(options: Options) -> Traits:
    family = FAMILIES.get(options.get("model_type", str))
    if family is None:
        reason = f"is an unsupported architecture; the engine runs {', '.join(FAMILIES)}"
        raise options.refusal("model_type", reason)
    traits = family(options)
    options.only("architectures", [traits.architecture])
    return traits


def _refuse_unimplemented(options: Options) -> None:
    options.only("quantization_config")
    options.only("dual_chunk_attention_config")
    options.only("hidden_act", "silu", "swish")
    options.only("partial_rotary_factor", 1)
    options.only("rope_interleaved", False)
    options.only("is_causal", True)
    if any(kind != "full_attention" for kind in options.get("layer_types", list, [])):
        raise options.refusal("layer_types", 'is not implemented; only "full_attention" is')


def _rope_scaling(rope: Options) -> Llama3Scaling | None:
    kind = "rope_type" if "rope_type" in rope.fields else "type"
    rope.only(kind, "default", "llama3")
    rope.only("partial_rotary_factor", 1)
    rope.only("mrope_section")
    if rope.fields.get(kind) != "llama3":
        return None
    return Llama3Scaling(
        rope.positive("factor", float),
        rope.positive("low_freq_factor", float),
        rope.positive("high_freq_factor", float),
        rope.positive("original_max_position_embeddings", int),
    )


def _stored_dtype(options: Options) -> str:
    name = "dtype" if options.fields.get("dtype") else "torch_dtype"
    options.only(name, *ITEM_BYTES)
    return options.get(name, str, "float32")


def _context_tokens(options: Options, traits: Traits, asked: int | None) -> int:
    own = options.positive("max_position_embeddings", int)
    context = asked or own
    if context > own:
        raise load_failed(
            f"spec.model.maxContextTokens: {context} is beyond the model's {own} positions; "
            f"use {own} or fewer"
        )
    window = traits.sliding_window
    if window is not None and window < context:
        raise load_failed(
            f"config.json: sliding_window = {window} is not implemented; set "
            f"spec.model.maxContextTokens to {window} or fewer, where the window changes nothing"
        )
    return context
