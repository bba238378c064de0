"""A replay of recorded kernel calls, against the same calls made one at a time."""

import subprocess
import sys
from array import array
from dataclasses import replace

import pytest
import torch

from pd_engine.checkpoint.files import locate
from pd_engine.checkpoint.tensors import Checkpoint
from pd_engine.kernels import _native
from pd_engine.kernels.interface import KVShape
from pd_engine.kernels.native import DTYPES, NativeKernels, instruction_sets
from pd_engine.models.config import parse_config, partition_of
from pd_engine.models.model import load_model
from pd_engine.protocol.topology import Shape
from pd_engine.rank.batch import SequenceTokens, lay_out
from tests.support import checkpoints, reference

CPU, BLOCK_SIZE = torch.device("cpu"), 16
WIDTH, KV = 16, KVShape(kv_heads=2, layers=2, head_size=8)
ONES = torch.ones(WIDTH)


@pytest.fixture
def kernels():
    return NativeKernels(instruction_sets()[0], torch.float32, threads=4)


def load(folder, dtype=torch.float32, instructions=None, tensor=1, all_reduce=None):
    files = locate(str(folder))
    config = parse_config(files.config(), str(dtype).removeprefix("torch."))
    kernels = NativeKernels(instructions or instruction_sets()[0], dtype, threads=4)
    partition = partition_of(config, Shape(tensor), 0)
    return load_model(config, partition, Checkpoint(files.weights()), kernels, CPU, all_reduce)


def cache_of(model):
    return torch.zeros(20, *model.block_shape(BLOCK_SIZE), dtype=model.dtype)


def step(model, cache, *spans, replay=True):
    """A span is its start, its number of tokens and the first of its ten blocks."""
    laid_out = [
        SequenceTokens(start, reference.random_prompt(count), array("i", range(block, block + 10)))
        for start, count, block in spans
    ]
    return model.forward(*lay_out(laid_out, BLOCK_SIZE, CPU), cache, replay)


def results(model, replay):
    cache = cache_of(model)
    steps = [[(0, 140, 0)], [(140, 1, 0), (0, 21, 10)], [(21, 1, 10)]]
    return [*(step(model, cache, *spans, replay=replay) for spans in steps), cache]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("instructions", instruction_sets())
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("olmo2", {}),
    ],
)
def test_both_ways_give_the_same_bits(family, options, instructions, dtype):
    model = load(checkpoints.tiny_checkpoint(family, **options), dtype, instructions)
    assert model.replays
    for replayed, expected in zip(results(model, True), results(model, False), strict=True):
        assert replayed.any()
        assert torch.equal(replayed, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_sharded_replay_stops_for_each_all_reduce(dtype):
    sizes = []

    def all_reduce(x):
        sizes.append(x.shape)
        return x.mul_(2)

    model = load(checkpoints.tiny_qwen3(), dtype, tensor=2, all_reduce=all_reduce)
    assert model.replays and not sizes
    assert all(map(torch.equal, results(model, True), results(model, False)))
    # One for the embedding and two for each layer, in three steps that run both ways.
    each_step = 1 + 2 * checkpoints.LAYERS
    assert sizes == [(tokens, 96) for tokens in (140, 22, 1) for _ in range(each_step)] * 2


def test_an_all_reduce_of_a_part_of_an_activation_prevents_a_replay(kernels):
    def record(part):
        def layers(kernels, hidden, batch, cache, all_reduce):
            all_reduce(part(kernels.rms_norm(hidden, ONES, 0.1)))

        return kernels.record(layers, WIDTH, KV)

    assert record(lambda x: x) is not None
    assert record(lambda x: x[:, :4]) is None


def test_a_step_is_one_native_call_after_the_embedding(monkeypatch):
    model, calls = load(checkpoints.tiny_qwen3()), []
    monkeypatch.setattr(_native, "run", lambda *a, run=_native.run: calls.append(run(*a)))
    step(model, cache_of(model), (0, 5, 0))
    assert len(calls) == 2
    step(model, cache_of(model), (0, 5, 0), replay=False)
    assert len(calls) > 10 * checkpoints.LAYERS


def test_more_layers_take_no_more_buffers(kernels):
    weight = kernels.pack(torch.ones(WIDTH, WIDTH))

    def buffers(count):
        def layers(kernels, hidden, batch, cache, all_reduce):
            for _ in range(count):
                kernels.add(kernels.linear(kernels.rms_norm(hidden, ONES, 0.1), weight), hidden)

        return kernels.record(layers, WIDTH, KV).row_bytes

    assert buffers(30) == buffers(1)


def test_a_width_of_half_a_word_is_left_to_the_single_calls():
    model = load(checkpoints.tiny_checkpoint("llama", intermediate_size=51), torch.bfloat16)
    assert not model.replays
    assert all(map(torch.equal, results(model, True), results(model, False)))


def heads(hidden):
    return hidden.view(-1, KV.kv_heads, KV.head_size)


CONSTANT_ROWS, OTHER_LENGTHS = torch.ones(100, WIDTH), torch.ones(1, dtype=torch.int32)
NOT_REPLAYABLE = {
    "a change in place": lambda k, x, batch, cache: x.mul_(2),
    "a new tensor": lambda k, x, batch, cache: k.add(x * 2, x),
    "a view that copies": lambda k, x, batch, cache: k.add(heads(x).mT.reshape(-1, WIDTH), x),
    "a value read on the host": lambda k, x, batch, cache: int(batch.lengths[0]),
    "a write to the cache": lambda k, x, batch, cache: cache.zero_(),
    "some of the tokens": lambda k, x, batch, cache: k.add(x[:1], x[1:2]),
    "rows of a constant": lambda k, x, batch, cache: k.add(CONSTANT_ROWS[: len(x)], x),
    "an activation as a weight": lambda k, x, batch, cache: k.rms_norm(x, x[0], 0.1),
    "a part of the cache": lambda k, x, batch, cache: k.attend(heads(x), cache[1:, :, 0], batch, 1),
    "another batch": lambda k, x, batch, cache: k.attend(
        heads(x), cache[:, :, 0], replace(batch, lengths=OTHER_LENGTHS), 1
    ),
}


@pytest.mark.parametrize("inference_mode", [False, True])
@pytest.mark.parametrize("case", NOT_REPLAYABLE)
def test_what_a_replay_could_not_repeat_prevents_it(kernels, case, inference_mode):
    def record(middle):
        def layers(kernels, hidden, batch, cache, all_reduce):
            kernels.add(kernels.attend(heads(hidden), cache[:, :, 1], batch, 1), hidden)
            middle(kernels, hidden, batch, cache)

        with torch.inference_mode(inference_mode):
            return kernels.record(layers, WIDTH, KV)

    assert record(lambda *arguments: None) is not None
    assert record(NOT_REPLAYABLE[case]) is None


def test_a_cache_or_a_weight_of_another_shape_is_refused(kernels):
    model = load(checkpoints.tiny_qwen3())
    cache = cache_of(model)
    for wrong in cache[:, :, 1:], cache[:, 1:]:
        with pytest.raises(ValueError, match="does not fit"):
            step(model, wrong, (0, 5, 0))
    assert not cache.any()

    narrow = kernels.pack(torch.ones(WIDTH, 4))
    with pytest.raises(ValueError, match=r"\[3, 4\] on the CPU, not .* \[3, 16\]"):
        kernels.record(lambda k, x, *step: k.linear(x, narrow), WIDTH, KV)
    with pytest.raises(ValueError, match=r"on the CPU, not .* \[3\]"):
        kernels.record(lambda k, x, *step: k.rms_norm(x, ONES[:3], 0.1), WIDTH, KV)


def test_recording_does_not_import_the_compiler_of_torch():
    script = """
import sys, torch
from pd_engine.kernels.interface import KVShape
from pd_engine.kernels.native import NativeKernels, instruction_sets

kernels = NativeKernels(instruction_sets()[0], torch.float32, threads=1)
assert kernels.record(lambda k, x, *step: k.add(x.view(-1, 8), x), 8, KVShape(1, 1, 8))
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
