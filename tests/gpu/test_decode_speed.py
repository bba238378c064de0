"""A decode step of Llama 3 8B's shape, with random weights, against the time to read them once.

The ratio is printed, and not asserted. It needs 20 GB of GPU memory.
"""

import statistics
import time

import pytest
import torch

from pd_engine.kernels.select import select_kernels
from pd_engine.model.config import parse_config
from pd_engine.model.share import share_of, weight_bytes
from pd_engine.model.transformer import Transformer
from pd_engine.model.weights import load_weights
from pd_engine.protocol.topology import Shape
from pd_engine.rank.cache import Cache
from pd_engine.rank.graphs import DecodeGraphs, cuda_recorder
from pd_engine.rank.group import Group
from pd_engine.rank.runner import Runner
from pd_engine.rank.sampling.grammar import Grammars
from tests.support.checkpoints import EOS, tiny_llama
from tests.support.ranks import BLOCK_SIZE, BLOCKS, ask, generate, tokens_of
from tests.support.reference import random_prompt

pytestmark = pytest.mark.gpu

TARGET = 1.4
LLAMA_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


class RandomWeights:
    def __contains__(self, name):
        return True

    def read(self, name, shape, index, out):
        out.normal_(1 if "norm" in name else 0, 0.02)


def bytes_read_a_second():
    """The faster of a sum and a copy, which moves each byte twice."""
    data, copy = torch.zeros(2, 2**28, device="cuda")

    def seconds(work):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(20):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / 20

    times = [min(seconds(data.sum), seconds(lambda: copy.copy_(data)) / 2) for _ in range(3)]
    return data.nbytes / min(times)


def test_a_graph_decodes_an_8b_shape_as_eager_steps_do():
    device, group, config = torch.device("cuda"), Group(Shape(), 0), parse_config(LLAMA_8B)
    bandwidth = bytes_read_a_second()
    share, kernels = share_of(config, Shape(), 0), select_kernels(device, torch.bfloat16)
    weights = load_weights(RandomWeights(), config, share, kernels, device)
    model = Transformer(config, share, weights, kernels, device, group.summed)
    cache = Cache(model, BLOCK_SIZE, BLOCKS)
    grammars = Grammars((tiny_llama() / "tokenizer.json").read_bytes(), config.vocab_size, [EOS])

    def decode(graphs):
        runner, seconds = Runner(model, cache, group, grammars, graphs), []

        def timed(step):
            ended = runner.step(step)
            seconds.append(ended.seconds)
            return ended

        [samples] = generate(timed, [ask(random_prompt(128), 100)])
        return tokens_of(samples), statistics.median(seconds)

    eager_tokens, eager = decode(None)
    tokens, graphed = decode(DecodeGraphs(model, cache, [1], cuda_recorder()))

    floor = (weight_bytes(config, share) - weights.embedding.nbytes) / bandwidth
    ratio = graphed / floor
    print(
        f"\n{torch.cuda.get_device_name()}: a decode step takes {1000 * graphed:.2f} ms "
        f"({1000 * eager:.2f} without a graph), and reading the weights {1000 * floor:.2f} ms: "
        f"{ratio:.2f}×, so the target of {TARGET}× is {'met' if ratio <= TARGET else 'missed'}"
    )
    assert tokens == eager_tokens
