"""Shows that a rank's tuned kernels and graphs compute what torch does, before it serves anything.

The kernels are tried on one layer of each kind that the rank has, with seeded weights. So the check
takes the same short time for any depth of model, and it knows nothing about any family.
"""

from array import array
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pd_engine.checkpoint.seeded import SeededTensors
from pd_engine.kernels.comparison import ComparedKernels, disagreement
from pd_engine.kernels.interface import Batch, KernelError, Kernels
from pd_engine.kernels.timing import Recorder
from pd_engine.layers.formats.seeded import seeded_format
from pd_engine.layers.partition import Partition
from pd_engine.models.config import ModelConfig
from pd_engine.models.model import Model, load_model
from pd_engine.protocol.sampling import Sampling
from pd_engine.protocol.topology import blocks_for
from pd_engine.rank.batch import SequenceTokens, lay_out
from pd_engine.rank.cache import Cache
from pd_engine.rank.graphs import StepGraphs
from pd_engine.rank.sampling.draw import draw, draw_settings

_MIXED_STEP = [(300, 1), (16, 1), (270, 5), (0, 19)]
"""Each sequence's cached and new tokens. The long contexts are past what attention takes at once."""
_SINGLE_DECODE = [(40, 1)]
_GRAPH_TOKENS = 32
_CPU_HEAD_ROWS = 1024
"""A CPU would take longer to pack a whole output head than over all the rest. So there the head is
shortened by a multiple of this, which leaves it the same partial tile at its end."""


@torch.inference_mode()
def check_kernels(
    config: ModelConfig,
    partition: Partition,
    kernels: Kernels,
    device: torch.device,
    block_size: int,
    record: Recorder | None,
) -> None:
    """Raises `KernelError`. It needs no other rank. With `record`, steps will run as graphs."""
    kinds = _first_of_each_kind(config, partition)
    vocab_size = head_rows = config.vocab_size
    if device.type == "cpu":
        head_rows = min(vocab_size, _CPU_HEAD_ROWS + vocab_size % _CPU_HEAD_ROWS)
    config = replace(config, context_tokens=max(map(sum, _MIXED_STEP)), vocab_size=head_rows)
    config = replace(config, weight_format=seeded_format(config.weight_format))

    def load(layers: range, kernels: Kernels, predicts: bool, embeds: bool = False) -> Model:
        part = replace(partition, layers=layers, embeds=embeds, predicts=predicts)
        return load_model(config, part, SeededTensors(), kernels, device, lambda tensor: tensor)

    torch.manual_seed(0)
    for number in kinds:
        predicts = partition.predicts and number == kinds[-1]
        embeds = partition.embeds and number == kinds[-1]
        model = load(range(number, number + 1), ComparedKernels(kernels), predicts, embeds)
        for step in _SINGLE_DECODE, _MIXED_STEP:
            hidden = model.forward(*_random_step(model, step, block_size, padded=bool(record)))
        if predicts:
            model.logits(hidden[:2])
            _check_sampling(model.kernels, vocab_size, device)
        del model

    # Where the rank has several kinds of layer, these two differ.
    before_last = max(0, partition.layers.index(kinds[-1]) - 1)
    model = load(partition.layers[before_last:][:2], kernels, predicts=False)
    if model.replays:
        hidden, batch, cache = _random_step(model, _MIXED_STEP, block_size, padded=False)
        expected = model.forward(hidden.clone(), batch, cache.clone(), replay=False)
        if fault := disagreement(model.forward(hidden, batch, cache), expected):
            raise KernelError(f"the replay of the {kernels.name} kernels is wrong: {fault}")
    if record:
        scratch = Cache(model, block_size, blocks_for(_GRAPH_TOKENS, block_size)).blocks
        check_graphs(model, scratch, StepGraphs(model, scratch, _GRAPH_TOKENS, 2, record))


@torch.inference_mode()
def check_graphs(model: Model, blocks: Tensor, graphs: StepGraphs) -> None:
    """Compares every graph with the same step run call by call. It overwrites the first blocks.

    It raises `KernelError` only after the last graph, so that the ranks' collectives stay in step.
    """
    block_size = blocks.shape[-2]
    room = min(len(blocks) * block_size, model.config.context_tokens)
    steps = [(size, False) for size in graphs.decode_sizes]
    steps += [(size, True) for size in graphs.prefill_sizes if room > 1]
    faults = []
    for size, prefill in steps:
        # One short text is computed either as a prompt or as a decode for each of its tokens.
        count = min(size, room, _GRAPH_TOKENS + 1)
        ids = [(7 * position + size) % model.config.vocab_size for position in range(count)]
        table = array("i", range(blocks_for(count, block_size)))
        decodes = [SequenceTokens(position, [token], table) for position, token in enumerate(ids)]
        sequences = [SequenceTokens(0, ids, table)] if prefill else decodes
        inputs, batch = lay_out(sequences, block_size, model.device, size)
        if not model.partition.embeds:
            inputs = _random_hidden(model, size)
        blocks[: len(table)] = 0
        replayed = graphs.forward(inputs[:count], batch)
        if fault := disagreement(replayed, model.forward(inputs, batch, blocks)[:count]):
            kind = "prefill" if prefill else "decode"
            faults.append(f"the {kind} graph of {size} tokens is wrong: {fault}")
    if faults:
        raise KernelError(faults[0])


def _first_of_each_kind(config: ModelConfig, partition: Partition) -> list[int]:
    """Layers are of one kind if they have the same parts, sizes, weight formats and variants."""
    firsts: dict[object, int] = {}
    for number in partition.layers:
        kind = tuple(
            (type(part), part.variant, *((piece.shape, piece.becomes) for piece in part.slices))
            for part in config.whole.layers[number].walk()
        )
        firsts.setdefault(kind, number)
    return list(firsts.values())


def _random_step(
    model: Model, step: list[tuple[int, int]], block_size: int, padded: bool
) -> tuple[Tensor, Batch, Tensor]:
    """The inputs, the batch and a cache that is full of random KV."""
    sequences, blocks = [], 0
    for cached, new in step:
        first, blocks = blocks, blocks + blocks_for(cached + new, block_size)
        sequences.append(SequenceTokens(cached, [0] * new, array("i", range(first, blocks)[::-1])))
    size = sum(new for _, new in step) + 1 if padded else 0
    ids, batch = lay_out(sequences, block_size, model.device, size)
    cache = Cache(model, block_size, blocks).blocks
    cache.copy_(torch.randn_like(cache, dtype=model.dtype))
    if model.partition.embeds:
        return torch.randint_like(ids, model.config.vocab_size), batch, cache
    return _random_hidden(model, len(ids)), batch, cache


def _random_hidden(model: Model, tokens: int) -> Tensor:
    return torch.randn(tokens, model.config.hidden_size, dtype=model.dtype, device=model.device)


def _check_sampling(kernels: Kernels, vocab_size: int, device: torch.device) -> None:
    limits = [(0, 0.9), (50, 1.0), (1000, 0.5)]
    settings = [
        draw_settings(Sampling(max_tokens=1, temperature=1, top_k=k, top_p=p, seed=2**62 + k))
        for k, p in limits
    ]
    logits = 3 * np.random.default_rng(0).standard_normal((len(limits), vocab_size), np.float32)
    gaps = torch.from_numpy(logits - logits.max(1, keepdims=True)).to(device)
    draw(gaps, settings, range(len(limits)), kernels)
