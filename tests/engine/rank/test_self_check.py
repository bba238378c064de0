"""Faults are planted in the native kernels, and the self-check must name each one."""

from dataclasses import replace

import pytest
import torch

from pd_engine.checkpoint.files import locate
from pd_engine.kernels.comparison import ComparedKernels
from pd_engine.kernels.interface import KernelError
from pd_engine.kernels.portable import TorchKernels
from pd_engine.kernels.quantized_cases import random_quantized
from pd_engine.kernels.select import tuned_kernels
from pd_engine.kernels.timing import recorder
from pd_engine.layers.formats.rounded import SCHEMES
from pd_engine.models.config import parse_config, partition_of
from pd_engine.protocol.topology import Shape
from pd_engine.rank.graphs import StepGraphs
from pd_engine.rank.self_check import check_graphs, check_kernels
from tests.support import families, mixtures, reference
from tests.support.checkpoints import tiny_llama, tiny_qwen3
from tests.support.ranks import ask, generate, poisoned_cache, start, tokens_of

CPU = torch.device("cpu")


def check(plant=None, dtype="bfloat16", record=None, block_size=16, model=tiny_qwen3, **changes):
    fields, kv_dtype = locate(str(model())).config() | changes, changes.get("kv_dtype", "auto")
    config = parse_config(fields, dtype, kv_dtype=kv_dtype)
    kernels = tuned_kernels(CPU, getattr(torch, dtype))
    if plant:
        operation, wrong = plant
        right = getattr(kernels, operation)
        setattr(kernels, operation, lambda *inputs: wrong(right, *inputs))
    check_kernels(config, partition_of(config, Shape(), 0), kernels, CPU, block_size, record)


def last_column_zeroed(out):
    out[:, -1] = 0
    return out


def long_contexts_cut(attend, queries, cache, batch, *rest):
    lengths = batch.lengths.where(batch.lengths < 300, 256)
    return attend(queries, cache, replace(batch, lengths=lengths), *rest)


def one_head_too_many(rotate, heads, *rest):
    tokens, count, size = heads.shape
    rotate(heads.as_strided((tokens, count + 1, size), heads.stride()), *rest)


def replay_that_skips_the_cache(record, *inputs):
    replay = record(*inputs)
    return lambda hidden, batch, cache, all_reduce: replay(
        hidden, batch, torch.zeros_like(cache), all_reduce
    )


PLANTED = [
    ("linear", lambda right, *inputs: last_column_zeroed(right(*inputs))),
    ("linear", lambda right, x, *rest: right(x, *rest) * (1.1 if len(x) == 1 else 1)),
    ("gated_linear", lambda right, *inputs: right(*inputs) * 0.95),
    ("add", lambda right, x, residual: None),
    ("rms_norm", lambda right, x, weight, eps: right(x, torch.ones_like(weight), eps)),
    ("add_rms_norm", lambda right, x, residual, *rest: right(x, residual.clone(), *rest)),
    ("rms_norm_heads", lambda right, heads, *rest: right(heads[:, 1:], *rest)),
    ("rotate", lambda right, heads, rope, at, *rest: right(heads, rope, at + 1, *rest)),
    ("rotate", one_head_too_many),
    ("store", lambda right, keys, values, *rest: right(values, keys, *rest)),
    ("attend", long_contexts_cut),
    ("attend", lambda right, *inputs: right(*inputs).fill_(torch.nan)),
    ("noise", lambda right, keys, *rest: right(keys & (2**32 - 1), *rest)),
    ("cutoffs", lambda right, weights, k, p: right(weights, k, torch.ones_like(p))),
]


@pytest.mark.parametrize("block_size", [1, 16])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_right_kernels_and_graphs_pass(dtype, block_size):
    assert check(dtype=dtype, record=recorder(CPU), block_size=block_size) is None


@pytest.mark.parametrize("plant", PLANTED, ids=[name for name, _ in PLANTED])
def test_a_wrong_kernel_is_named(plant):
    with pytest.raises(KernelError, match=f"kernel `{plant[0]}` is wrong on"):
        check(plant)


def without(option):
    return lambda attend, *inputs: attend(*inputs[:4], replace(inputs[4], **{option: None}))


@pytest.mark.parametrize(
    ("model", "changes", "plant"),
    [
        (families.qwen2_with_a_window, {"sliding_window": 4000}, ("attend", without("window"))),
        (families.gemma2, {}, ("attend", without("soft_cap"))),
        (families.gemma2, {}, ("gated_linear", lambda right, x, weight, gelu: right(x, weight))),
        (mixtures.gpt_oss, {}, ("attend", without("sinks"))),
        (mixtures.llama4_text, {}, ("attend", without("query_scales"))),
        (mixtures.llama4_text, {}, ("rotate", lambda right, *inputs: right(*inputs[:3]))),
        (mixtures.deepseek_v3, {}, ("linear_heads", lambda right, *inputs: right(*inputs) * 0.95)),
        (mixtures.deepseek_v3, {}, ("experts", lambda right, *inputs: right(*inputs) * 0.95)),
        (tiny_qwen3, {"kv_dtype": "fp8"}, ("store", lambda right, *inputs: right(*inputs[:4]))),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else None,
)
def test_each_kind_of_layer_is_checked_with_its_options(model, changes, plant):
    """The first layer has no window in Qwen2, no temperature in Llama 4, and no experts in DeepSeek."""
    check(model=model, record=recorder(CPU), **changes)
    with pytest.raises(KernelError, match=f"kernel `{plant[0]}` is wrong on"):
        check(plant, "float32", model=model, **changes)


def test_a_kernel_that_takes_the_wrong_one_of_stacked_experts_is_caught():
    def next_expert(right, x, choices, weights):
        return right(x, choices._replace(experts=(choices.experts + 1) % 5), weights)

    with pytest.raises(KernelError, match="kernel `experts` is wrong on"):
        check(("experts", next_expert), "float32", model=mixtures.granite_moe)


def test_a_wrong_replay_is_caught():
    name = tuned_kernels(CPU, torch.bfloat16).name
    with pytest.raises(KernelError, match=f"the replay of the {name} kernels is wrong"):
        check(("record", replay_that_skips_the_cache))


@pytest.mark.parametrize(("stale", "name"), [((2, False), "decode"), ((32, True), "prefill")])
def test_a_graph_that_replays_something_else_is_named(stale, name):
    with pytest.raises(KernelError, match=f"the {name} graph of {stale[0]} tokens is wrong"):
        check(record=lambda work: (lambda: None) if work.args == stale else work)


def test_a_loaded_models_graphs_are_all_run_even_after_one_is_wrong():
    startup, replayed = start(tiny_llama(), max_context_tokens=64), []
    cache = poisoned_cache(startup)

    def record(work):
        return lambda: (replayed.append(work.args), work.args == (1, False) or work())

    graphs = StepGraphs(startup.model, cache.blocks, 64, 4, record)
    with pytest.raises(KernelError, match="the decode graph of 1 tokens"):
        check_graphs(startup.model, cache.blocks, graphs)
    assert [size for size, _ in replayed] == [1, 2, 4, 16, 32, 64]


def test_a_kernel_that_crashes_leaves_torch_to_serve(monkeypatch):
    def crash(*_):
        raise RuntimeError("illegal\ninstruction")

    monkeypatch.setattr(type(tuned_kernels(CPU, torch.float32)), "attend", crash)
    startup, prompt = start(tiny_llama()), reference.random_prompt(20)

    assert startup.fallback.endswith("crashed with RuntimeError: illegal instruction")
    assert isinstance(startup.model.kernels, TorchKernels)
    [samples] = generate(startup.runner(poisoned_cache(startup), None).step, [ask(prompt)])
    reference.assert_greedy(tiny_llama(), prompt, tokens_of(samples))


@pytest.mark.parametrize("quantize", ["Int8", "Int4"])
@pytest.mark.parametrize("seed", range(10))
def test_rounded_activations_pass_and_a_small_fault_beside_them_does_not(quantize, seed):
    torch.manual_seed(seed)
    kernels = tuned_kernels(CPU, torch.bfloat16)
    compared, scheme = ComparedKernels(kernels), SCHEMES[quantize]
    gate, up = (random_quantized(scheme, 64, 128, range(128), CPU) for _ in range(2))
    packed, x = compared.pack_gated(gate, up), torch.randn(300, 128).bfloat16()
    compared.gated_linear(x, packed)
    right = kernels.gated_linear
    kernels.gated_linear = lambda *inputs: right(*inputs) * 0.95
    with pytest.raises(KernelError, match="gated_linear"):
        compared.gated_linear(x, packed)
