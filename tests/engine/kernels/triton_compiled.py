"""Compiles for sm_90 exactly what the CUDA kernels would launch. test_triton.py runs this file."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from pd_engine.kernels import attention_tuning
from pd_engine.kernels.attention_options import AttentionOptions, Window
from pd_engine.kernels.cases import PADDING, AttentionShape, attention_case
from pd_engine.kernels.cuda import TritonKernels
from pd_engine.kernels.cuda_attention import GpuAttention
from pd_engine.kernels.expert_cases import AWKWARD_MIXTURES, Mixture, MixtureShape
from pd_engine.kernels.expert_options import Routing, Scoring
from pd_engine.kernels.quantized_cases import SCHEMES, random_quantized

# The least that a block may use on any GPU since Ampere.
SHARED_MEMORY = 99 << 10
DEEPSEEK = AttentionShape(heads=128, kv_heads=1, head_size=576, block_size=16, value_size=512)


@pytest.fixture
def compiled(monkeypatch):
    """The binaries of each kernel, by name. A launch compiles, and stops short of the device."""
    binaries, launch = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        binary = launch(self, *args, warmup=True, **kwargs)
        binaries.setdefault(binary.name, {})[binary.hash] = binary

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return binaries


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_size"),
    [(torch.bfloat16, 32, 8, 128), (torch.float32, 3, 3, 22)],
    ids=["Llama 8B", "tiny and odd"],
)
def test_each_kernel_compiles_once_for_all_batches(compiled, dtype, heads, kv_heads, head_size):
    kernels, hidden = TritonKernels(multiprocessors=132, autotune=False), heads * head_size
    weight = torch.ones(hidden, dtype=dtype)
    shape = AttentionShape(heads, kv_heads, head_size, block_size=16)
    for sequences in [(0, 2)], [(0, 1)], [(230, 1), (7, 30)], [PADDING] * 96 + [(0, 16)]:
        case = attention_case(sequences, dtype, shape)
        x = case.run(kernels)
        kernels.add_rms_norm(x, x.clone(), weight, 1e-5)
        kernels.rms_norm(x, weight, 1e-5)
        kernels.gated_linear(x, kernels.pack_gated(*weight.expand(2, 48, hidden)))
        rows = len(sequences)
        kernels.noise(np.zeros((rows, 3), np.int64), hidden, x.device)
        kernels.cutoffs(torch.ones(rows, 32 * hidden), *torch.ones(2, rows))

    assert {name: len(binaries) for name, binaries in compiled.items()} == {
        "rms_norm": 2,
        "silu_product": 1,
        "rotate": 1,
        "store": 1,
        "attend": 2,
        "noise": 1,
        "cutoffs": 1,
        "merge": 1,
    }
    assert_fit_sm_90(compiled)


DEEPSEEK_V3 = Routing(
    experts=256, chosen=8, scoring=Scoring.SIGMOID, groups=8, chosen_groups=4, group_leaders=2
)
DEEPSEEK_V3_RANK = MixtureShape(DEEPSEEK_V3, range(32, 64), 7168, 2048, selection_bias=True)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (DEEPSEEK_V3_RANK, torch.bfloat16),
        *[
            pytest.param(shape, torch.float32, marks=pytest.mark.soak)
            for shape in AWKWARD_MIXTURES.values()
        ],
    ],
)
def test_the_experts_compile_once_for_few_tokens_and_once_for_many(compiled, shape, dtype):
    """Tensors on the meta device have no values, so waiting for one fails, as it would in a graph."""
    kernels = TritonKernels(multiprocessors=132, autotune=False)
    mixture = Mixture(shape, dtype, torch.device("meta"))
    packed = mixture.pack(kernels)
    for tokens in 1, 16, 35, 256, 1001:
        mixture.run(kernels, mixture.tokens(tokens), packed)

    once = dict.fromkeys(["router_logits", "route", "sort_pairs", "expert_gating", "combine"], 1)
    assert {name: len(each) for name, each in compiled.items()} == once | {"grouped_linear": 4}
    assert_fit_sm_90(compiled)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *[(name, torch.bfloat16) for name in ("AWQ", "NVFP4")],
        *[
            pytest.param(name, dtype, marks=pytest.mark.soak)
            for name in SCHEMES
            for dtype in (torch.bfloat16, torch.float32)
        ],
    ],
)
def test_a_quantized_weight_compiles_once_for_all_batches(compiled, name, dtype):
    kernels = TritonKernels(multiprocessors=132, autotune=False)
    weight = kernels.pack(random_quantized(SCHEMES[name], 128, 1024))
    for tokens in 1, 16, 35, 1001:
        kernels.linear(torch.ones(tokens, 1024, dtype=dtype), weight)

    assert len(compiled["quantized_linear"]) == 1
    assert_fit_sm_90(compiled)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("MXFP4", 1),
        *[pytest.param(name, n, marks=pytest.mark.soak) for name in SCHEMES for n in (1, 300)],
    ],
)
def test_quantized_experts_compile(compiled, name, tokens):
    shape = MixtureShape(DEEPSEEK_V3, range(3), 512, 512, selection_bias=True, scheme=SCHEMES[name])
    kernels, mixture = TritonKernels(132, autotune=False), Mixture(shape, torch.bfloat16)
    mixture.run(kernels, mixture.tokens(tokens), mixture.pack(kernels))

    assert len(compiled["grouped_linear"]) == 2
    assert_fit_sm_90(compiled)


def assert_fit_sm_90(compiled, shared_memory=SHARED_MEMORY):
    for name, binaries in compiled.items():
        for binary in binaries.values():
            assert binary.asm["cubin"].startswith(b"\x7fELF")
            assert ".target sm_90" in binary.asm["ptx"]
            assert binary.metadata.shared <= shared_memory, name


def test_attention_compiles_with_every_option_and_once_for_all_windows(compiled):
    kernels = TritonKernels(multiprocessors=132, autotune=False)
    shape = AttentionShape(heads=8, kv_heads=1, head_size=64, block_size=16, fp8=True)
    tensors = {"sinks": torch.zeros(8), "query_scales": torch.ones(99)}
    for size in 1, 128, 37:
        options = AttentionOptions(window=Window(size), soft_cap=50.0, **tensors)
        case = attention_case([(5, 1)], torch.bfloat16, shape, options=options)
        replace(case, interleaved=True).run(kernels)
    chunks = AttentionOptions(window=Window(8192, chunked=True))
    attention_case([(5, 1)], torch.bfloat16, DEEPSEEK, options=chunks).run(kernels)
    kernels.gated_linear(*torch.ones(2, 16, 16, dtype=torch.bfloat16), gelu=True)

    assert len(compiled["attend"]) == 2
    assert_fit_sm_90(compiled)


@pytest.mark.soak
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [DEEPSEEK, AttentionShape(8, 4, 256, 16)], ids=str)
def test_wide_heads_fit_any_gpu_at_first_and_an_h100_when_tuned(compiled, shape, dtype, fp8):
    shape, options = shape._replace(fp8=fp8), AttentionOptions(window=Window(99), soft_cap=50.0)
    case = attention_case([(5, 1), (0, 2)], dtype, shape, options=options)
    for number, tilings in enumerate(zip(*attention_tuning.tilings(shape, dtype), strict=True)):
        GpuAttention(132, *tilings)(case.queries, case.cache, case.batch, case.scale, case.options)
        assert_fit_sm_90(compiled, 227 << 10 if number else SHARED_MEMORY)


@pytest.mark.soak
def test_every_candidate_of_the_tuning_compiles_and_fits_an_h100(compiled):
    shape = AttentionShape(heads=32, kv_heads=8, head_size=128, block_size=16)
    case = attention_case([(5, 1), (0, 2)], torch.bfloat16, shape)
    decodes, prefills = attention_tuning.tilings(shape, torch.bfloat16)
    for decode, prefill in zip(decodes, 2 * prefills, strict=False):
        GpuAttention(132, decode, prefill)(case.queries, case.cache, case.batch, case.scale)

    assert len(compiled["attend"]) == len({tiling[:4] for tiling in decodes + prefills})
    assert max(binary.metadata.shared for binary in compiled["attend"].values()) <= 227 << 10
