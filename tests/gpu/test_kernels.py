"""The Triton kernels on a real GPU: against torch, inside a CUDA graph, and in a very large cache."""

from dataclasses import fields, replace

import pytest
import torch

from pd_engine.kernels.select import select_kernels
from tests.support.kernel_cases import PADDING, assert_close, attention_case, random_attention_case
from tests.support.kernel_checks import TORCH, check_attention, check_linear, check_norms

pytestmark = pytest.mark.gpu

LLAMA_8B = {"heads": 32, "kv_heads": 8, "head_size": 128, "block_size": 16, "device": "cuda"}


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def kernels(dtype):
    kernels = select_kernels(torch.device("cuda"), dtype)
    assert kernels.name == "triton"
    return kernels


@pytest.mark.parametrize("shape", [(1, 1536, 576), (33, 70, 45)], ids=str)
def test_linear_matches_torch(kernels, dtype, shape):
    check_linear(kernels, dtype, *shape, device="cuda")


@pytest.mark.parametrize("shape", [(1, 4096), (50, 37), (3, 8, 128)], ids=str)
def test_norms_match_torch(kernels, dtype, shape):
    check_norms(kernels, dtype, shape, device="cuda")


@pytest.mark.parametrize("seed", range(3))
def test_attention_matches_torch_on_random_batches(kernels, dtype, seed):
    check_attention(kernels, random_attention_case(seed, dtype, device="cuda"))


def test_attention_matches_torch_on_long_contexts(kernels, dtype):
    sequences = [(8000, 1), (63, 1), (64, 1), PADDING, (0, 513), (3000, 200)]
    check_attention(kernels, attention_case(sequences, dtype, **LLAMA_8B))


def test_a_graph_captured_on_padding_replays_a_real_batch(kernels, dtype):
    case = attention_case([(2000, 1), (0, 1), (77, 1), PADDING], dtype, **LLAMA_8B)
    exact = case.copy(torch.float32)
    names = [field.name for field in fields(case.batch) if field.type is torch.Tensor]
    static = replace(case.batch, **{name: getattr(case.batch, name).clone() for name in names})
    static.slots.fill_(-1)
    static.lengths.zero_()

    replace(case, batch=static).run(kernels)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = replace(case, batch=static).run(kernels)
    for name in names:
        getattr(static, name).copy_(getattr(case.batch, name))
    graph.replay()

    assert_close(out, exact.run(TORCH))
    assert_close(case.pool, exact.pool)


def test_blocks_beyond_two_billion_elements_are_reached(kernels, dtype):
    case = attention_case([(100, 1), (20, 40)], dtype, **LLAMA_8B)
    skipped = 2**31 // case.pool.stride(0) + 1
    pool = case.pool.new_empty(skipped + len(case.pool), *case.pool.shape[1:])
    pool[skipped:] = case.pool
    batch = replace(
        case.batch,
        slots=case.batch.slots + skipped * LLAMA_8B["block_size"],
        block_tables=case.batch.block_tables + skipped,
    )
    far = replace(case, pool=pool, batch=batch)
    assert_close(far.run(kernels), case.copy(torch.float32).run(TORCH))
