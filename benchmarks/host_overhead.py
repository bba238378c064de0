"""The time that a rank's host thread spends on one decode step of 256 sequences, as on a GPU."""

import logging
import time
from statistics import median

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.figure import Figure
from pd_engine.checkpoint.seeded import SeededTensors
from pd_engine.kernels.portable import TorchKernels
from pd_engine.models.config import parse_config, partition_of
from pd_engine.models.model import load_model
from pd_engine.protocol.commands import Slice, Step
from pd_engine.protocol.sampling import Sampling, SequenceData
from pd_engine.protocol.topology import Shape
from pd_engine.rank.cache import Cache
from pd_engine.rank.graphs import StepGraphs
from pd_engine.rank.group import Group
from pd_engine.rank.runner import Runner
from pd_engine.rank.sampling.grammar import Grammars

_BATCH, _CONTEXT, _BLOCK_SIZE, _STEPS = 256, 1024, 16, 400
_CPU = torch.device("cpu")
_NARROW = {
    "model_type": "llama",
    "vocab_size": 16,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 8192,
}
"""What the host does is the same for any width of model. With this one, a call of torch costs the
CPU its dispatch and next to no arithmetic, as a launch on a GPU does."""


class _DeviceSampling(TorchKernels):
    """On a GPU each of these two is one launch, so here they compute nothing."""

    def noise(self, keys: NDArray[np.int64], count: int, device: torch.device) -> Tensor:
        return torch.ones(len(keys), count)

    def cutoffs(self, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        return torch.zeros(len(weights))


def run(rounds: int) -> list[Figure]:
    torch.set_num_threads(1)
    logging.getLogger(
        Grammars.__module__
    ).disabled = True  # It would warn that there is no tokenizer.
    samplings = {
        "greedy": Sampling(max_tokens=_STEPS),
        "with `top_p`": Sampling(max_tokens=_STEPS, temperature=1, top_p=0.9),
    }
    return [
        Figure(
            f"A step at batch {_BATCH} and contexts of {_CONTEXT:,}, {name}",
            "ms",
            [1000 * _seconds_a_step(sampling) for _ in range(rounds)],
            at_most=1,
        )
        for name, sampling in samplings.items()
    ]


def _seconds_a_step(sampling: Sampling) -> float:
    """From the leader's message to the report's bytes. A graph's replay does nothing here."""
    config, group = parse_config(_NARROW), Group(Shape(), 0)
    partition = partition_of(config, Shape(), 0)
    model = load_model(
        config, partition, SeededTensors(), _DeviceSampling(), _CPU, group.all_reduce
    )
    cache = Cache(model, _BLOCK_SIZE, blocks=1)
    graphs = StepGraphs(model, cache.blocks, _BATCH, _BATCH, record=lambda work: lambda: None)
    runner = Runner(model, cache, group, Grammars(b"{}", config.vocab_size, []), graphs)
    decoder, times = msgspec.msgpack.Decoder(Step), []
    for number in range(_STEPS):
        message = msgspec.msgpack.encode(_step(number, sampling))
        started = time.perf_counter()
        msgspec.msgpack.encode(runner.start(decoder.decode(message)))
        times.append(time.perf_counter() - started)
    return median(times)


def _step(number: int, sampling: Sampling) -> Step:
    """The sequences' lengths differ, so that in every step some of them take a new block."""
    step = Step(number, [], {})
    for sequence in range(_BATCH):
        start = _CONTEXT + sequence % _BLOCK_SIZE + number
        blocks = int(start % _BLOCK_SIZE == 0) if number else start // _BLOCK_SIZE + 1
        step.slices.append(Slice(sequence, start, [], [0] * blocks, sample=True))
        if not number:
            step.admitted[sequence] = SequenceData([1] * (start + 1), [], sampling)
    return step
