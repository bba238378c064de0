"""The Triton kernels against torch. test_triton.py runs this file with TRITON_INTERPRET=1.

bfloat16 is left to `pd-engine doctor` on a GPU, because the interpreter multiplies it wrongly.
"""

from array import array
from dataclasses import replace

import numpy as np
import pytest
import torch

from pd_engine.kernels import attention_tuning, cuda_attention, cuda_experts, triton_attention
from pd_engine.kernels.attention_options import AttentionOptions, CacheScales, Window
from pd_engine.kernels.cases import PADDING, AttentionShape, attention_case, random_attention_case
from pd_engine.kernels.comparison import ComparedKernels
from pd_engine.kernels.cuda import TritonKernels
from pd_engine.kernels.cuda_attention import Tiling
from pd_engine.kernels.expert_cases import AWKWARD_MIXTURES, Mixture
from pd_engine.kernels.quantized_cases import SCHEMES
from pd_engine.rank.batch import SequenceTokens, lay_out
from tests.support.cutoff_cases import check_cutoffs
from tests.support.expert_checks import check_ties_and_nans, check_unchosen_experts_are_not_read
from tests.support.kernel_checks import (
    TORCH,
    assert_close,
    check_attention,
    check_fp8_numbers,
    check_linear,
    check_linear_heads,
    check_norms,
)
from tests.support.quantized_checks import (
    check_every_code_and_scale,
    check_quantized_experts,
    check_quantized_linear,
)

KERNELS = TritonKernels(multiprocessors=2, autotune=False)
SHAPE = AttentionShape(heads=3, kv_heads=1, head_size=64, block_size=16)
CPU = torch.device("cpu")


@pytest.fixture(params=[torch.float32, torch.float16], ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def splits(monkeypatch):
    """After a call of attention, into how many parts each token's context was split."""
    counts, merge = [], triton_attention.merge.run

    def watched(parts, log_totals, part_ranges, out, **options):
        counts[:] = part_ranges.view(len(out), -1, 2)[:, 0, 1].tolist()
        assert (part_ranges[part_ranges[:, 1] > 1].sum(1) <= len(parts)).all()
        return merge(parts, log_totals, part_ranges, out, **options)

    monkeypatch.setattr(triton_attention.merge, "run", watched)
    return counts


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
    ids=["one long decode", "short decodes", "several tiles of rows and keys"],
)
def test_attention_across_tiles(dtype, sequences):
    check_attention(KERNELS, attention_case(sequences, dtype, SHAPE))


def attention(dtype, shape=SHAPE, multiprocessors=2, **fields):
    return replace(attention_tuning.untuned(shape, dtype, multiprocessors), **fields)


def assert_attends_as_torch(attend, case):
    inputs = case.queries, case.filled_cache()
    rest = case.batch, case.scale, case.options
    assert_close(attend(*inputs, *rest), TORCH.attend(*(x.float() for x in inputs), *rest))


@pytest.mark.parametrize("seed", range(5))
def test_attention_with_any_mix_of_options(dtype, seed):
    case = random_attention_case(seed + 5 * dtype.itemsize, dtype, longest=12, plain=False)
    check_attention(KERNELS, case)


def test_a_latent_is_multiplied_in_two_runs_of_features():
    shape = AttentionShape(heads=3, kv_heads=1, head_size=40, block_size=4, value_size=32)
    check_attention(KERNELS, attention_case([(40, 1), (7, 5)], torch.float16, shape))
    check_linear_heads(KERNELS, torch.float16, 5, 3, 32, 7, kept=8)


def test_fp8_is_rounded_to_the_nearest_even_and_read_exactly():
    check_fp8_numbers(KERNELS, torch.float16)


@pytest.mark.parametrize("chunked", [False, True])
def test_only_a_window_is_split_and_a_sink_counts_once(splits, chunked):
    options = AttentionOptions(window=Window(301, chunked), sinks=torch.tensor([5.0, 0, -5]))
    case = attention_case([(3000, 1), (595, 12)], torch.float16, SHAPE, options=options)
    assert_attends_as_torch(attention(torch.float16, multiprocessors=16), case)
    assert set(splits) == {3}


def test_one_long_context_is_split_however_many_decodes_run_beside_it(splits):
    case = attention_case([*[(9, 1)] * 20, (2600, 1), *[(9, 1)] * 20], torch.float16, SHAPE)
    assert_attends_as_torch(attention(torch.float16, multiprocessors=4), case)
    assert splits == [1] * 20 + [21] + [1] * 20


def test_a_batch_that_fills_the_gpu_evenly_is_not_split(splits):
    case = attention_case([(200, 1)] * 8, torch.float16, SHAPE)
    assert_attends_as_torch(attention(torch.float16, multiprocessors=1), case)
    assert splits == [1] * 8


@pytest.mark.parametrize("chunk", [(600, 7), (130, 60), (0, 140)], ids=str)
def test_a_prefill_that_would_leave_the_gpu_idle_is_split(splits, chunk):
    """The early rows of the later two see nothing of their last split."""
    shape = AttentionShape(heads=2, kv_heads=2, head_size=16, block_size=16)
    case = attention_case([(300, 1), chunk, (140, 2)], torch.float16, shape)
    assert_attends_as_torch(attention(torch.float16, shape, multiprocessors=16), case)
    assert min(splits) > 1


def test_more_sequences_than_one_launch_takes(monkeypatch):
    monkeypatch.setattr(cuda_attention, "SEQUENCES_A_LAUNCH", 2)
    case = attention_case([(200, 1), (3, 1), (300, 1), (150, 4), (260, 3)], torch.float16, SHAPE)
    assert_attends_as_torch(attention(torch.float16), case)


def test_a_prefill_that_is_padded_for_a_graph(dtype):
    sequences = [
        SequenceTokens(20, [0], array("i", [3, 1])),
        SequenceTokens(2, [0] * 9, array("i", [2])),
    ]
    _, batch = lay_out(sequences, 16, CPU, size=16)
    queries, cache = torch.randn(16, 3, 64, dtype=dtype), torch.randn(4, 1, 2, 16, 64, dtype=dtype)

    out = KERNELS.attend(queries, cache, replace(batch, decodes=0, max_query=16), 0.125)

    unpadded = lay_out(sequences, 16, CPU)[1]
    assert_close(out[:10], TORCH.attend(queries[:10].float(), cache.float(), unpadded, 0.125))
    assert not out[10:].any()


def test_torchs_fused_attention_takes_the_whole_prompts_that_it_is_faster_for(monkeypatch, dtype):
    monkeypatch.setattr(cuda_attention, "PROMPT_PADDING", 32)
    fused, attend_fused = [], cuda_attention.attend_fused
    monkeypatch.setattr(
        cuda_attention, "attend_fused", lambda *a: (fused.append(a[3].tokens), attend_fused(*a))[1]
    )
    case = attention_case([(5, 1), (0, 25), (0, 10), (7, 25), (0, 40), (0, 32)], dtype, SHAPE)

    assert_attends_as_torch(attention(dtype, fused_from={32: 20}), case)

    assert fused == [25, 32]
    only_prompts = attention_case([(0, 30), (0, 21)], dtype, SHAPE)
    assert_attends_as_torch(attention(dtype, fused_from={32: 20}), only_prompts)
    assert fused[2:] == [30, 21]
    options = AttentionOptions(window=Window(25), cache_scales=CacheScales(0.5, 2))
    case = attention_case([(0, 26), (0, 25)], dtype, SHAPE._replace(fp8=True), options=options)
    assert_attends_as_torch(attention(dtype, fused_from={32: 20}), case)
    assert fused[4:] == [25]


@pytest.fixture
def tune(monkeypatch, tmp_path):
    """Tunes on tiny batches, where a tiling takes as many seconds as it has keys."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(attention_tuning, "DECODE_BATCH", [(20, 1)])
    monkeypatch.setattr(attention_tuning, "PREFILL_BATCH", [(20, 3)])
    monkeypatch.setattr(attention_tuning, "FUSED_LENGTHS", [])
    monkeypatch.setattr(attention_tuning, "TUNING_SECONDS", 60)
    candidates = [Tiling(16, keys, 4, 1, 1) for keys in (128, 64, 32, 16)]
    monkeypatch.setattr(attention_tuning, "tilings", lambda *_: (candidates, candidates))
    launched, paged = [], cuda_attention.GpuAttention._paged

    def planted(self, queries, cache, batch, scale, options):
        launched.append(keys := (self.decode if batch.max_query == 1 else self.prefill).keys)
        if keys == 32:
            raise RuntimeError("out of resource: shared memory")
        return paged(self, queries, cache, batch, scale * (2 if keys == 16 else 1), options)

    monkeypatch.setattr(cuda_attention.GpuAttention, "_paged", planted)
    monkeypatch.setattr(attention_tuning.timing, "seconds", lambda *_: launched[-1])

    def tune():
        launched.clear()
        attention_tuning.untuned.cache_clear()
        best = attention_tuning.tuned.__wrapped__(SHAPE, torch.float32, CPU, 1)
        attention_tuning.untuned.cache_clear()
        return best.decode.keys, best.prefill.keys, set(launched)

    return tune


def test_tuning_keeps_the_fastest_tiling_that_fits_and_is_right(tune):
    assert tune() == (64, 64, {128, 64, 32, 16})
    assert tune() == (64, 64, set())


def test_tuning_tries_nothing_new_once_its_time_is_up_and_goes_on_at_the_next_start(
    tune, monkeypatch
):
    monkeypatch.setattr(attention_tuning, "TUNING_SECONDS", 0)
    assert tune() == (128, 128, {128})
    monkeypatch.setattr(attention_tuning, "TUNING_SECONDS", 60)
    assert tune()[:2] == (64, 64)


def test_tuning_gives_torch_the_prompt_lengths_at_which_it_is_faster(monkeypatch):
    monkeypatch.setattr(cuda_attention, "PROMPT_PADDING", 8)
    monkeypatch.setattr(attention_tuning, "FUSED_LENGTHS", [8, 16, 24])
    times = iter([1, 4, 9, 16, 5, 4])  # Torch's and then ours, from the longest length down.
    monkeypatch.setattr(attention_tuning.timing, "seconds", lambda *_: next(times))
    ours = attention(torch.float32)
    assert attention_tuning._fused_from(ours, SHAPE, torch.float32, CPU) == {24: 12, 16: 12}


def check_mixture(shape, dtype, tokens):
    torch.manual_seed(0)
    mixture, compared = Mixture(shape, dtype), ComparedKernels(KERNELS)
    assert mixture.run(compared, mixture.tokens(tokens), mixture.pack(compared)).any()


@pytest.mark.parametrize("name", AWKWARD_MIXTURES)
def test_experts(name):
    check_mixture(AWKWARD_MIXTURES[name], torch.float32, tokens=6)


def test_experts_across_tiles(monkeypatch):
    """An expert has several tiles of pairs, and there are more pairs than a sort takes at once."""
    monkeypatch.setattr(cuda_experts, "_ROW_TILE", 32)
    monkeypatch.setattr(cuda_experts, "_FEW_TOKENS", cuda_experts._Tiling(16, 32, 64, 4))
    shape = AWKWARD_MIXTURES["clamped"]
    routing = replace(shape.routing, experts=3)
    check_mixture(replace(shape, routing=routing, held=range(1, 3)), torch.float16, tokens=28)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_experts_with_ties_and_nans():
    check_ties_and_nans(KERNELS)
    check_unchosen_experts_are_not_read(KERNELS, torch.float32)


@pytest.mark.parametrize("name", SCHEMES)
def test_quantized_linear(name):
    part = (140, range(37, 106)) if "int" in name or "order" in name else (256, range(96, 176))
    check_quantized_linear(KERNELS, torch.float16, SCHEMES[name], 3, 20, part)


def test_quantized_linear_across_tiles():
    check_quantized_linear(KERNELS, torch.float32, SCHEMES["NVFP4"], 70, 66, (48, range(48)))


def test_every_code_and_scale_has_its_value():
    check_every_code_and_scale(KERNELS)


@pytest.mark.parametrize("name", ["GPTQ in activation order", "NVFP4"])
def test_quantized_experts(name):
    check_quantized_experts(KERNELS, torch.float32, SCHEMES[name], tokens=2)


def test_the_noise_has_the_bits_of_the_hosts():
    keys = np.array([[0, 0, 0], [2**63 - 1, 127, 131_071]])
    assert torch.equal(KERNELS.noise(keys, 45, CPU), TORCH.noise(keys, 45, CPU))


@pytest.mark.parametrize(("size", "count"), [(1, 3), (50, 16), (5000, 6)])
def test_cutoffs_keep_the_tokens_of_the_definition(size, count):
    check_cutoffs(KERNELS.cutoffs, size, count)


def test_cutoffs_tell_apart_weights_that_differ_in_their_last_bits():
    weights = torch.rand(3, 500, generator=torch.Generator().manual_seed(0)) ** 8
    weights[:, :2] = torch.tensor([1, 1 - 2**-24])
    limits = torch.tensor([[1, 37, 2**24], [1, 0.7, 0.9]])
    assert torch.equal(KERNELS.cutoffs(weights, *limits), TORCH.cutoffs(weights, *limits))
