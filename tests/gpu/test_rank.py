"""A rank on a real GPU: graphs, sampling, host slots, the sizing of the cache, and its one wait."""

import pytest
import torch

from pd_engine.protocol.commands import Allocate, Copy, Slice, Step
from pd_engine.protocol.topology import Shape
from tests.support import checkpoints, reference
from tests.support.checkpoints import EOS, tiny_llama
from tests.support.fleet import running_fleet
from tests.support.rank_pool import RankPool
from tests.support.ranks import ask, generate, poisoned_cache, runner_for, start, tokens_of
from tests.support.reference import random_prompt

pytestmark = pytest.mark.gpu

LIMITS = {"max_batch_tokens": 512, "max_batch_requests": 16}
PROMPTS = [random_prompt(length) for length in (1, 15, 16, 17, 65, 300, 700)]
EVERY_KIND_OF_SAMPLING = [
    {"temperature": 1, "seed": 1, "logprobs": 3, "prompt_logprobs": 2},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "seed": 2},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": ((9, 4),)},
    {"min_tokens": 5, "stop_tokens": (EOS,), "logit_bias": ((EOS, 100),)},
    {"temperature": 1, "grammar": "start: /[a-z]{40}/", "stop_tokens": (EOS,)},
]


def assert_matches_transformers(model, run_step, **options):
    """The answers end one by one, so the steps pass through each size of graph."""
    asked = [ask(prompt, 20 + 3 * index) for index, prompt in enumerate(PROMPTS)]
    for prompt, samples in zip(PROMPTS, generate(run_step, asked, **options), strict=True):
        reference.assert_greedy(model, prompt, tokens_of(samples))


@pytest.mark.parametrize(
    "checkpoint",
    [tiny_llama, checkpoints.tiny_llama3, checkpoints.tiny_qwen2, checkpoints.tiny_qwen3],
)
def test_a_family_matches_transformers(checkpoint):
    assert_matches_transformers(
        checkpoint(), runner_for(checkpoint(), device="cuda", **LIMITS).step
    )


def test_sampling_equals_the_cpus_and_a_step_waits_only_at_its_end():
    asked = [ask(random_prompt(70), 12, **settings) for settings in EVERY_KIND_OF_SAMPLING]
    runner = runner_for(tiny_llama(), device="cuda", **LIMITS)

    torch.cuda.set_sync_debug_mode("error")  # which allows a wait on an event, and no other
    try:
        answers = generate(runner.step, asked)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    expected = generate(runner_for(tiny_llama()).step, asked)
    assert list(map(tokens_of, answers)) == list(map(tokens_of, expected))
    ours, theirs = ([*s[0].prompt_logprobs, s[0].logprobs] for s in (answers[0], expected[0]))
    assert [row.chosen for row in ours] == pytest.approx([row.chosen for row in theirs], abs=1e-3)


def test_blocks_come_back_from_pinned_host_slots():
    cache = poisoned_cache(start(tiny_llama(), device="cuda"), slots=3)
    saved = cache.blocks[:2].normal_().clone()

    assert cache.copy(Copy(1, [(0, 2), (1, 0)], [(2, 8), (0, 9)])).ok

    assert torch.equal(cache.blocks[8:10], saved)
    assert cache.slots.is_pinned()


def test_the_profiled_cache_takes_most_of_the_gpu_and_leaves_room_for_the_largest_step():
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    startup = start(tiny_llama(), device="cuda")
    blocks = startup.report().blocks
    cache = startup.allocate(Allocate(blocks, 0))
    runner = startup.runner(cache, None)

    prompt, step = random_prompt(32), Step(0, [], {})
    for n in range(256):
        step.admitted[n] = ask(prompt, temperature=1, top_p=0.9, logprobs=20)
        step.slices.append(Slice(n, 0, prompt, [blocks - 2 * n - 1, blocks - 2 * n - 2], True))

    assert len(runner.step(step).samples) == 256
    assert cache.blocks.nbytes > 0.7 * free


@pytest.mark.parametrize("transport", ["Nixl", "Tcp"])
def test_a_fleet_hands_kv_between_device_memories(transport):
    torch.cuda.empty_cache()
    settings = {"device": "Cuda", "transport": transport, "verify_checksums": True, **LIMITS}
    with running_fleet(environment={"UCX_TLS": "all"}, **settings) as fleet:
        for answer in fleet.complete_all(PROMPTS, 20):
            reference.assert_greedy(fleet.model, answer.prompt, answer.tokens)
        fleet.assert_settled()
        assert fleet.view(fleet.decode)["device"] == "Cuda"


def pytest_generate_tests(metafunc):
    if "shape" in metafunc.fixturenames:
        shapes = [Shape(1, 1), Shape(2, 1), Shape(1, 2), Shape(2, 2), Shape(4, 1)]
        fitting = [shape for shape in shapes if shape.ranks <= max(1, torch.cuda.device_count())]
        metafunc.parametrize("shape", fitting, ids=lambda s: f"{s.tensor}x{s.pipeline}")


def test_each_shape_that_this_machine_has_gpus_for_matches_transformers(shape):
    torch.cuda.empty_cache()
    pool = RankPool(shape.ranks, device="cuda")
    try:
        pool.load(tiny_llama(), shape, **LIMITS)
        assert_matches_transformers(tiny_llama(), pool.step, feed_back=shape.pipeline > 1)
    finally:
        pool.close()
