"""One native call for all layers, against the same kernels called one operation at a time."""

from array import array

import pytest
import torch

from pd_engine.kernels.native import DTYPES, NativeKernels, instruction_sets
from pd_engine.model.checkpoint import Checkpoint
from pd_engine.model.config import parse_config
from pd_engine.model.files import locate
from pd_engine.model.share import share_of
from pd_engine.model.transformer import Transformer
from pd_engine.model.weights import load_weights
from pd_engine.protocol.topology import Shape
from pd_engine.rank.batch import Span, lay_out
from pd_engine.rank.cache import Cache
from tests.support import checkpoints, reference

CPU, BLOCK_SIZE = torch.device("cpu"), 16


class Unfused(NativeKernels):
    def record(self, layers, hidden_size, kv_shape):
        return None


def load(model, kernels, dtype):
    files = locate(str(model))
    config = parse_config(files.config(), str(dtype).removeprefix("torch."), None)
    share = share_of(config, Shape(), 0)
    weights = load_weights(Checkpoint(files.weights()), config, share, kernels, CPU)
    return Transformer(config, share, weights, kernels, CPU, lambda x: x), weights


def step(model, cache, *spans):
    """A span is its start, its number of tokens and the first of its ten blocks."""
    laid_out = [
        Span(start, reference.random_prompt(count), array("i", range(block, block + 10)))
        for start, count, block in spans
    ]
    return model.forward(*lay_out(laid_out, BLOCK_SIZE, CPU), cache)


def results(model):
    cache = Cache(model, BLOCK_SIZE, blocks=20).blocks.zero_()
    prompt = step(model, cache, (0, 140, 0))
    mixed = step(model, cache, (140, 1, 0), (0, 21, 10))
    return prompt, mixed, cache


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("instructions", instruction_sets())
@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("llama", {"attention_bias": True}), ("qwen2", {}), ("qwen3", {})],
)
def test_both_ways_give_the_same_bits(family, options, instructions, dtype):
    model = checkpoints.tiny_checkpoint(family, **options)
    fused, _ = load(model, NativeKernels(instructions, dtype, threads=4), dtype)
    fused.kernels.attend = None
    unfused, _ = load(model, Unfused(instructions, dtype, threads=4), dtype)
    for ours, expected in zip(results(fused), results(unfused), strict=True):
        assert ours.any()
        assert torch.equal(ours, expected)


def test_a_width_of_half_a_word_is_left_to_the_single_operations():
    model, dtype = checkpoints.tiny_checkpoint("llama", intermediate_size=51), torch.bfloat16
    instructions = instruction_sets()[0]
    chosen, _ = load(model, NativeKernels(instructions, dtype, threads=4), dtype)
    unfused, _ = load(model, Unfused(instructions, dtype, threads=4), dtype)
    assert all(map(torch.equal, results(chosen), results(unfused)))


def test_a_cache_or_a_layer_of_another_shape_is_refused():
    kernels = NativeKernels(instruction_sets()[0], torch.float32, threads=4)
    model, _ = load(checkpoints.tiny_qwen3(), kernels, torch.float32)
    cache = Cache(model, BLOCK_SIZE, blocks=10).blocks.zero_()
    for wrong in cache[:, :, 1:], cache[:, 1:]:
        with pytest.raises(ValueError, match="does not fit"):
            step(model, wrong, (0, 5, 0))
    assert not cache.any()
