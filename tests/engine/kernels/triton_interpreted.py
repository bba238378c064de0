"""The Triton kernels against torch. test_triton.py runs this file with TRITON_INTERPRET=1.

bfloat16 is left to the GPU tests, because the interpreter multiplies and rounds it wrongly.
"""

import pytest
import torch

from pd_engine.kernels.cuda import TritonKernels
from tests.support.kernel_cases import PADDING, attention_case, random_attention_case
from tests.support.kernel_checks import check_attention, check_linear, check_norms

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)

KERNELS = TritonKernels(multiprocessors=4)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 70, 45), (2, 1100, 16)], ids=str)
def test_linear(dtype, shape):
    check_linear(KERNELS, dtype, *shape)


@pytest.mark.parametrize("shape", [(1, 576), (5, 37), (2, 3, 64)], ids=str)
def test_norms(dtype, shape):
    check_norms(KERNELS, dtype, shape)


@pytest.mark.parametrize("seed", range(5))
def test_attention_on_random_batches(dtype, seed):
    check_attention(KERNELS, random_attention_case(seed + 5 * dtype.itemsize, dtype, longest=24))


@pytest.mark.parametrize(
    "sequences",
    [[(700, 1)], [(63, 1), (64, 1), (0, 1), PADDING], [(100, 50), (0, 2), (9, 1)]],
    ids=["every split full", "empty splits", "several tiles of rows and keys"],
)
def test_attention_across_tiles(dtype, sequences):
    torch.manual_seed(0)
    check_attention(
        KERNELS, attention_case(sequences, dtype, heads=3, kv_heads=1, head_size=64, block_size=16)
    )
