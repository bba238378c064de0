"""The native kernels, in every instruction set that this CPU has, against the torch ones."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from pd_engine.kernels.attention_options import AttentionOptions, Window
from pd_engine.kernels.cases import PADDING, AttentionShape, attention_case, random_attention_case
from pd_engine.kernels.interface import KVShape
from pd_engine.kernels.native import DTYPES, NativeKernels, instruction_sets
from pd_engine.kernels.portable import TorchKernels
from tests.support.kernel_checks import (
    assert_close,
    check_attention,
    check_fp8_numbers,
    check_linear,
    check_linear_heads,
    check_norms,
)

SMOLLM = AttentionShape(heads=9, kv_heads=3, head_size=64, block_size=16)


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=instruction_sets())
def kernels(request, dtype):
    # More threads than a small machine has cores, so that helpers are descheduled mid-job.
    return NativeKernels(request.param, dtype, threads=4)


def test_linear_matches_torch_on_random_shapes(kernels, dtype):
    choose = random.Random(0)
    for tokens in [*range(27), 100, 333]:
        check_linear(kernels, dtype, tokens, choose.randint(1, 200), choose.randint(1, 300))


@pytest.mark.parametrize(
    "shape", [(1, 960, 576), (16, 1536, 576), (200, 70, 1536), (1, 1, 1)], ids=str
)
def test_linear_matches_torch_on_a_models_shapes(kernels, dtype, shape):
    check_linear(kernels, dtype, *shape)


@pytest.mark.parametrize("width", [1, 37, 576])
def test_a_vocabulary_gives_its_rows_back_and_logits_that_are_not_rounded(kernels, dtype, width):
    weight, x = torch.randn(101, width, dtype=dtype), torch.randn(3, width, dtype=dtype)
    packed, tokens = kernels.pack_vocabulary(weight), torch.randperm(101).int()
    assert torch.equal(kernels.look_up(tokens, packed, dtype), weight[tokens])
    torch.testing.assert_close(
        kernels.logits(x, packed), x.float() @ weight.float().T, rtol=0, atol=1e-3
    )
    for outside in -1, 101:
        with pytest.raises(ValueError, match="outside the vocabulary"):
            kernels.look_up(torch.tensor([outside]).int(), packed, dtype)


def test_the_gate_saturates_without_overflow(kernels, dtype):
    x = torch.tensor([[-1e4], [-100], [-20], [0], [20], [100], [1e4], [torch.nan]], dtype=dtype)
    one = torch.ones(1, 1, dtype=dtype)
    out = kernels.gated_linear(x, kernels.pack_gated(one, one))
    assert_close(out, torch.nn.functional.silu(x.float()) * x.float())


def test_results_are_rounded_to_the_nearest_even(kernels, dtype):
    torch.manual_seed(0)
    x, residual = torch.randn(2, 64, 100, dtype=dtype)
    expected = x + residual
    kernels.add_rms_norm(x, residual, torch.ones(100, dtype=dtype), 1e-5)
    assert torch.equal(residual, expected)


@pytest.mark.parametrize("shape", [(0, 8), (1, 576), (50, 37), (3, 5, 64), (2, 1)], ids=str)
def test_norms_match_torch(kernels, dtype, shape):
    check_norms(kernels, dtype, shape)


def test_attention_matches_torch_on_random_batches(kernels, dtype):
    for seed in range(30):
        check_attention(kernels, random_attention_case(seed, dtype))


def test_attention_matches_torch_with_any_mix_of_options(kernels, dtype):
    for seed in range(30):
        check_attention(kernels, random_attention_case(seed, dtype, plain=False))


def test_attention_takes_deepseeks_latent(kernels, dtype):
    shape = AttentionShape(heads=100, kv_heads=1, head_size=576, block_size=16, value_size=512)
    check_attention(kernels, attention_case([(130, 1), (5, 2), PADDING], dtype, shape))


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1, 0), (5, 3, 20, 7, 4), (101, 2, 512, 128, 64)], ids=str
)
def test_each_head_is_multiplied_by_its_own_matrix(kernels, dtype, shape):
    check_linear_heads(kernels, dtype, *shape)


def test_fp8_is_rounded_to_the_nearest_even_and_read_exactly(kernels, dtype):
    check_fp8_numbers(kernels, dtype)


def test_attention_matches_torch_on_both_sides_of_every_edge(kernels, dtype):
    edges = [length + step for length in (16, 32, 64, 128, 256) for step in (-1, 0, 1)]
    check_attention(kernels, attention_case([(length - 1, 1) for length in edges], dtype, SMOLLM))
    check_attention(kernels, attention_case([(0, length) for length in edges[6:12]], dtype, SMOLLM))


def test_attention_takes_the_largest_heads_and_groups(kernels, dtype):
    shape = AttentionShape(heads=200, kv_heads=1, head_size=1024, block_size=16)
    check_attention(kernels, attention_case([(130, 1), (5, 2), PADDING], dtype, shape))


def test_attention_survives_scores_that_would_overflow_exp(kernels, dtype):
    case = attention_case([(300, 1), (200, 20)], dtype, SMOLLM)
    case.rope[:] = torch.tensor([1.0, 0.0]).repeat_interleave(32)
    case.qkv[:, :9] *= 32
    expected = case.copy(torch.float32).run(TorchKernels())
    torch.testing.assert_close(case.run(kernels).float(), expected, rtol=2e-2, atol=2e-2)


def test_a_token_has_the_same_bits_in_any_batch(kernels, dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(100, 576, dtype=dtype), kernels.pack(torch.randn(96, 576, dtype=dtype))
    together = kernels.linear(x, weight)
    for size in (1, 7, 16):
        assert torch.equal(
            torch.cat([kernels.linear(part, weight) for part in x.split(size)]), together
        )


@pytest.mark.parametrize("window", [None, Window(75), Window(141, chunked=True)], ids=str)
@pytest.mark.parametrize("chunk", [1, 37])
def test_attention_has_the_same_bits_however_a_prompt_is_cut(kernels, dtype, chunk, window):
    case = attention_case([(0, 300)], dtype, SMOLLM, options=AttentionOptions(window=window))
    whole, parts = case.copy().run(kernels), []
    for start in range(0, 300, chunk):
        end = min(start + chunk, 300)
        batch = replace(
            case.batch,
            positions=case.batch.positions[start:end],
            slots=case.batch.slots[start:end],
            query_starts=torch.tensor([0, end - start], dtype=torch.int32),
            lengths=torch.tensor([end], dtype=torch.int32),
        )
        parts.append(replace(case, qkv=case.qkv[start:end], batch=batch).run(kernels))
    assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("slots", 10**6, "a slot is outside the cache"),
        ("positions", 10**6, "a position is outside the rope table"),
        ("positions", -1, "a position is outside the rope table"),
        ("block_tables", 10**6, "a block is outside the cache"),
        ("block_tables", -1, "a block is outside the cache"),
        ("lengths", 10**6, "a length is beyond its block table"),
        ("lengths", 2, "from one token to its length"),
        ("query_starts", 1, "query_starts must run from 0"),
    ],
)
def test_an_index_out_of_range_is_refused_before_any_write(kernels, dtype, field, value, message):
    case = attention_case([(0, 5)], dtype, SMOLLM)
    getattr(case.batch, field)[0] = value

    def layers(kernels, hidden, batch, cache, all_reduce):
        heads = hidden.unflatten(1, (-1, 64))
        kernels.store(heads[:, 9:12], heads[:, 12:], cache[:, :, 1], batch.slots)
        kernels.rotate(heads, case.rope, batch.positions)
        kernels.attend(heads[:, :9], cache[:, :, 1], batch, 0.125)

    replay = kernels.record(layers, case.qkv[0].numel(), KVShape(3, 2, 64))
    with pytest.raises(ValueError, match=message):
        replay(case.qkv.flatten(1), case.batch, case.pool, None)
    assert case.pool.isnan().all()
    with pytest.raises(ValueError, match=message):
        case.run(kernels)


def test_a_wrong_shape_or_dtype_is_refused(kernels, dtype):
    weight = kernels.pack(torch.ones(4, 8, dtype=dtype))
    with pytest.raises(ValueError, match=r"\[2, 8\] on the CPU, not .* \[2, 6\]"):
        kernels.linear(torch.ones(2, 6, dtype=dtype), weight)
    with pytest.raises(ValueError, match=r"not torch\.float16"):
        kernels.linear(torch.ones(2, 8, dtype=torch.float16), weight)
    with pytest.raises(ValueError, match="with dense blocks"):
        case = attention_case([(0, 5)], dtype, SMOLLM)
        replace(case, pool=case.pool[..., ::2, :]).run(kernels)


def test_callers_on_several_threads_each_get_their_own_result(kernels, dtype):
    torch.manual_seed(0)
    weight = kernels.pack(torch.randn(512, 128, dtype=dtype))

    def stays_right(x):
        first = kernels.linear(x, weight)
        return all(torch.equal(kernels.linear(x, weight), first) for _ in range(500))

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(stays_right, torch.randn(3, 2, 128, dtype=dtype)))


def test_idle_helpers_go_to_sleep(kernels, dtype):
    def helper_states():
        states = set()
        for task in Path("/proc/self/task").iterdir():
            with suppress(OSError):
                _, name, state, *_ = (task / "stat").read_text().split()
                if name == "(pd-kernels)":
                    states.add(state)
        return states

    check_linear(kernels, dtype, 4, 512, 128)
    deadline = time.monotonic() + 60
    while helper_states() != {"S"}:
        assert time.monotonic() < deadline, helper_states()
        time.sleep(0.01)
