"""The torch kernels, which the tuned ones are held to, against the definitions written out."""

import pytest
import torch
import torch.nn.functional as F

from pd_engine.kernels import portable_attention
from pd_engine.kernels.cases import PADDING, AttentionShape, attention_case, random_attention_case
from pd_engine.kernels.interface import FP8
from pd_engine.kernels.portable import TorchKernels
from tests.support.kernel_checks import assert_close, check_fp8_numbers, check_linear_heads

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def rotated(heads, rope, interleaved):
    pairs = (heads[:, ::2], heads[:, 1::2]) if interleaved else heads.chunk(2, -1)
    turned = torch.complex(*pairs) * torch.complex(*rope.chunk(2))
    return torch.stack([turned.real, turned.imag], 2 if interleaved else 1).flatten(1)


def in_window(other, position, window):
    if window and window.chunked:
        return other // window.size == position // window.size
    return not window or position - other < window.size


def attend_token_by_token(case):
    cache, batch, options = case.cache, case.batch, case.options
    _, kv_heads, parts, block_size, head_size = cache.shape
    heads, scales = case.queries.shape[1], torch.tensor(options.cache_scales[:parts])[:, None]
    out = torch.zeros(len(case.qkv), heads, options.value_size or head_size)
    for sequence, table in enumerate(batch.block_tables):
        for token in range(batch.query_starts[sequence], batch.query_starts[sequence + 1]):
            slot, position = int(batch.slots[token]), int(batch.positions[token])
            if slot < 0:
                continue
            query, *kv = case.qkv[token].split([heads, *[kv_heads] * parts])
            query = rotated(query, case.rope[position], case.interleaved)
            if cache.dtype != FP8:
                kv[0] = rotated(kv[0], case.rope[position], case.interleaved)
            inverses = torch.tensor([1 / scale for scale in options.cache_scales[:parts]])[:, None]
            cache[slot // block_size, :, :, slot % block_size] = torch.stack(kv, 1) * inverses
            seen = [at for at in range(position + 1) if in_window(at, position, options.window)]
            seen = torch.tensor(seen)
            context = cache[table[seen // block_size], :, :, seen % block_size].float() * scales
            context = context.repeat_interleave(heads // kv_heads, dim=1)
            scores = torch.einsum("hd,thd->ht", query, context[:, :, 0]) / head_size**0.5
            if options.query_scales is not None:
                scores *= options.query_scales[position]
            if options.soft_cap:
                scores = options.soft_cap * (scores / options.soft_cap).tanh()
            if options.sinks is not None:
                scores = torch.cat([scores, options.sinks[:, None]], dim=1)
            values = context[:, :, -1, : options.value_size]
            out[token] = torch.einsum("ht,thd->hd", scores.softmax(-1)[:, : len(seen)], values)
    return out.flatten(1)


@pytest.mark.parametrize("plain", [True, False], ids=["plain", "with options"])
@pytest.mark.parametrize("seed", range(24))
def test_attention_equals_its_definition(seed, plain):
    case = random_attention_case(seed, DTYPES[seed % 3], longest=40, plain=plain)
    exact = case.copy(torch.float32)
    assert_close(case.run(TorchKernels()), attend_token_by_token(exact))
    assert_close(case.pool, exact.pool)


def test_each_head_is_multiplied_by_its_own_matrix():
    check_linear_heads(TorchKernels(), torch.float32, 5, 3, 20, 7, kept=4)


def test_fp8_is_rounded_to_the_nearest_even_and_read_exactly():
    check_fp8_numbers(TorchKernels(), torch.float32)


def test_one_long_context_does_not_multiply_the_memory_of_a_large_batch(monkeypatch):
    monkeypatch.setattr(portable_attention, "GATHERED_TOKENS", 128)
    shape = AttentionShape(heads=2, kv_heads=1, head_size=8, block_size=4)
    case = attention_case([(59, 1), *[(3, 1)] * 20, *[(2, 3), (0, 5)] * 3], torch.float32, shape)
    expected, gathered = attend_token_by_token(case.copy()), []

    def recording(queries, keys, *rest, attend=F.scaled_dot_product_attention, **options):
        gathered.append(keys.shape[0] * keys.shape[2])
        return attend(queries, keys, *rest, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", recording)
    assert_close(case.run(TorchKernels()), expected)
    assert max(gathered) <= 128


def test_a_long_chunk_holds_only_some_of_its_scores_at_a_time(monkeypatch):
    monkeypatch.setattr(portable_attention, "SCORES_AT_ONCE", 500)
    case = attention_case([(30, 41), (0, 5)], torch.float32, AttentionShape(2, 1, 8, 4))
    expected, held = attend_token_by_token(case.copy()), []

    def recording(*inputs, attend=F.scaled_dot_product_attention, **options):
        held.append(inputs[3].numel())
        return attend(*inputs, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", recording)
    assert_close(case.run(TorchKernels()), expected)
    assert max(held) <= 500


def test_a_batch_of_only_padding_stores_nothing():
    case = attention_case([PADDING] * 3, torch.float32, AttentionShape(2, 1, 8, 4))
    assert not case.run(TorchKernels()).any()
    assert case.pool.isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [0, 1, 19])
def test_packed_weights_multiply_as_plain_ones(dtype, tokens):
    torch.manual_seed(tokens)
    kernels = TorchKernels()
    x, bias = torch.randn(tokens, 45, dtype=dtype), torch.randn(70, dtype=dtype)
    gate, up = torch.randn(2, 70, 45, dtype=dtype) / 7
    gates, ups = x.float() @ gate.float().T, x.float() @ up.float().T
    assert_close(kernels.linear(x, kernels.pack(up), bias), ups + bias)
    assert_close(kernels.gated_linear(x, kernels.pack_gated(gate, up)), F.silu(gates) * ups)


@pytest.mark.parametrize("dtype", DTYPES)
def test_add_rms_norm_updates_the_residual_and_norms_the_sum(dtype):
    torch.manual_seed(0)
    x, residual = torch.randn(2, 5, 37, dtype=dtype)
    weight = torch.randn(37, dtype=dtype)
    total = x.float() + residual.float()
    out = TorchKernels().add_rms_norm(x, residual, weight, 0.1)
    assert_close(residual, total)
    assert_close(out, total / (total.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight)
