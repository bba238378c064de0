"""Which part of a model one rank holds. Query heads follow the KV heads of `shard_of`."""

from dataclasses import dataclass

from pd_engine.model.config import ITEM_BYTES, ModelConfig
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.topology import Shape, part, shard_of

_ALIGNMENT = 64
"""Matrix multiplications are fastest on widths that are multiples of this."""


@dataclass(frozen=True)
class Share:
    """Ranges in the whole model's numbering."""

    layers: range
    heads: range
    kv_heads: range
    intermediate: range
    vocab: range
    embeds: bool
    """On the first pipeline stage."""
    predicts: bool
    """On the last: it holds the final norm, and its part of the output head."""


def share_of(config: ModelConfig, shape: Shape, rank: int) -> Share:
    _check_shape(config, shape)
    stage, index = divmod(rank, shape.tensor)
    layers, kv_heads = shard_of(config.geometry(block_size=1), shape, rank)
    group = config.heads // config.kv_heads
    heads = range(kv_heads.start * group, kv_heads.stop * group)
    if shape.tensor > config.kv_heads:
        holders = part(shape.tensor, config.kv_heads, kv_heads.start)
        mine = part(group, len(holders), index - holders.start)
        heads = heads[mine.start : mine.stop]
    return Share(
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        intermediate=aligned_part(config.intermediate_size, shape.tensor, index),
        vocab=aligned_part(config.vocab_size, shape.tensor, index),
        embeds=stage == 0,
        predicts=stage == shape.pipeline - 1,
    )


def aligned_part(total: int, parts: int, index: int) -> range:
    unit = _ALIGNMENT if total >= _ALIGNMENT * parts else 1
    units = part(-(-total // unit), parts, index)
    return range(units.start * unit, min(units.stop * unit, total))


def weight_bytes(config: ModelConfig, share: Share) -> int:
    """Of the matrices; norms and biases add a thousandth at most."""
    attention = 2 * (len(share.heads) + len(share.kv_heads)) * config.head_size
    ends = 1 if config.tied_head and share.embeds else share.embeds + share.predicts
    rows = len(share.layers) * (attention + 3 * len(share.intermediate)) + ends * len(share.vocab)
    return rows * config.hidden_size * ITEM_BYTES[config.dtype]


def _check_shape(config: ModelConfig, shape: Shape) -> None:
    if shape.tensor > config.heads:
        fault = f"tensorParallel {shape.tensor} is more than the model's {config.heads} heads"
    elif shape.pipeline > config.layers:
        fault = f"pipelineParallel {shape.pipeline} is more than the model's {config.layers} layers"
    else:
        return
    even = [
        str(tensor)
        for tensor in range(1, config.heads + 1)
        if config.heads % tensor == 0 and 0 in (config.kv_heads % tensor, tensor % config.kv_heads)
    ]
    raise FatalError(
        Cause.INVALID_TOPOLOGY,
        f"{fault}; use tensorParallel 1 to {config.heads} ({', '.join(even)} split evenly) "
        f"and pipelineParallel 1 to {config.layers}",
    )
