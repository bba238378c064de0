"""`kvCache.dtype: fp8` on one rank. `test_topologies.py` moves such a cache between workers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from pd_engine.kernels.portable import TorchKernels
from pd_engine.protocol.commands import Copy, Slice, Step
from pd_engine.protocol.errors import FatalError
from tests.support import checkpoints, families, reference
from tests.support.fp8_cache import assert_rounded_as_fp8
from tests.support.ranks import ask, generate, poisoned_cache, runner_for, start, tokens_of


def answers_of(model, **settings):
    """Each one's tokens, and the logprobs of all but the first."""
    prompts = [reference.random_prompt(length) for length in (15, 17, 29, 30, 40)]
    asked = [ask(prompt, 4, logprobs=0, prompt_logprobs=0) for prompt in prompts]
    answers = generate(runner_for(model, **settings).step, asked, chunk=16)
    return [
        (
            prompt + tokens_of(samples),
            [each.chosen for each in (*samples[0].prompt_logprobs, *(s.logprobs for s in samples))],
        )
        for prompt, samples in zip(prompts, answers, strict=True)
    ]


def with_scales(folder, **scales):
    shutil.copytree(checkpoints.tiny_llama(), folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    for layer in range(checkpoints.LAYERS):
        for name, scale in scales.items():
            tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(scale)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("checkpoint", [checkpoints.tiny_llama, families.gemma2])
def test_it_matches_transformers_with_a_cache_that_rounds_to_fp8(checkpoint):
    assert_rounded_as_fp8(checkpoint(), answers_of(checkpoint(), kv_cache_dtype="fp8"))


@pytest.mark.parametrize("names", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale")])
def test_a_checkpoints_scales_apply_to_an_fp8_cache_and_to_no_other(tmp_path, names):
    scales, plain = (0.007, 0.3), checkpoints.tiny_llama()
    model = with_scales(tmp_path, **dict(zip(names, scales, strict=True)))
    assert_rounded_as_fp8(plain, answers_of(model, kv_cache_dtype="fp8"), scales)
    assert answers_of(model) == answers_of(plain)


@pytest.mark.parametrize(("scale", "words"), [(0.0, "is 0.0"), ([1.0, 2, 3], "has the shape")])
def test_a_scale_that_cannot_be_applied_is_refused(tmp_path, scale, words):
    with pytest.raises(FatalError, match=rf"layers\.0\.self_attn\.k_scale {words}"):
        start(with_scales(tmp_path, k_scale=scale), kv_cache_dtype="fp8")


def test_it_halves_a_block_and_changes_the_fingerprint():
    wide, narrow = (
        start(checkpoints.tiny_llama(), dtype="bfloat16", kv_cache_dtype=dtype)
        for dtype in ("auto", "fp8")
    )
    facts, cache = narrow.report().model, poisoned_cache(narrow, slots=1)

    assert narrow.model.replays and not isinstance(narrow.model.kernels, TorchKernels)
    assert facts.fingerprint != wide.report().model.fingerprint
    assert facts.geometry.block_bytes == cache.blocks[0].nbytes == cache.slots[0].nbytes
    assert 2 * cache.blocks[0].nbytes == poisoned_cache(wide).blocks[0].nbytes


def test_a_block_that_was_offloaded_and_restored_gives_the_same_answer():
    startup = start(checkpoints.tiny_llama(), kv_cache_dtype="fp8")
    cache, prompt = poisoned_cache(startup, slots=1), reference.random_prompt(20)
    runner, asked = startup.runner(cache, None), ask(prompt, logprobs=0)
    whole = runner.step(Step(1, [Slice(1, 0, prompt, [7, 3], sample=True)], {1: asked}))

    cache.start_copy(Copy(2, offloads=[(7, 0)], restores=[(0, 9)]))
    assert cache.finish_copy().ok
    rest = runner.step(Step(3, [Slice(2, 16, prompt[16:], [9, 5], sample=True)], {2: asked}))

    assert rest.samples[2] == whole.samples[1]
