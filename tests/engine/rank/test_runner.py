"""One rank's steps and copies, on the tiny model."""

import itertools
import json

import pytest
import torch
from tokenizers import Tokenizer

from pd_engine.kernels.portable import TorchKernels
from pd_engine.protocol.commands import Copy, CopyEnded, Slice, Step
from pd_engine.protocol.errors import Code
from pd_engine.protocol.topology import Shape
from pd_engine.rank import budget
from pd_engine.rank.graphs import StepGraphs, decode_sizes, prefill_sizes
from pd_engine.rank.group import Group
from pd_engine.rank.runner import SCORED_ROWS, Runner
from pd_engine.rank.sampling.grammar import Grammars
from tests.support import reference
from tests.support.checkpoints import EOS, VOCAB_SIZE, tiny_llama, tiny_qwen3
from tests.support.ranks import (
    ask,
    generate,
    poisoned_cache,
    runner_for,
    settings_for,
    start,
    tokens_of,
)
from tests.support.reference import random_prompt

SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["small", "größer", "巨大"]}, "open": {"type": "boolean"}},
    "required": ["size", "open"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
GRAMMAR = f"start: %json {json.dumps(SCHEMA)}"


@pytest.fixture
def runner():
    return runner_for(tiny_llama())


def grammars():
    return Grammars((tiny_llama() / "tokenizer.json").read_bytes(), VOCAB_SIZE, [EOS])


def answer_after(runner, prompt, blocks, sequence):
    """Eight tokens after a prompt of 49, all of which but the last are in `blocks` already."""
    piece = Slice(sequence, 48, prompt[48:], [*blocks, 100 + sequence], sample=True)
    steps = [Step(0, [piece], {sequence: ask(prompt)})]
    steps += [Step(0, [Slice(sequence, start, [], [], sample=True)]) for start in range(49, 56)]
    return [runner.step(step).samples[sequence].token for step in steps]


def computed(prompt, blocks, **cache_options):
    startup = start(tiny_llama())
    cache = poisoned_cache(startup, **cache_options)
    runner = startup.runner(cache, None)
    runner.step(Step(0, [Slice(0, 0, prompt, blocks, sample=False)], {0: ask(prompt)}))
    return runner, cache


def copy(cache, command):
    cache.start_copy(command)
    return cache.finish_copy()


def test_a_swapped_block_changes_the_answer():
    prompt = random_prompt(49)
    runner, _ = computed(prompt[:48] + random_prompt(16), [0, 1, 2, 3])
    expected = reference.greedy(tiny_llama(), prompt, 8)

    assert answer_after(runner, prompt, [0, 1, 2], sequence=1) == expected
    assert answer_after(runner, prompt, [0, 3, 2], sequence=2) != expected


def test_the_cache_is_laid_out_as_the_topology_says():
    prompt = random_prompt(32)
    _, cache = computed(prompt, [7, 3])

    with torch.inference_mode():
        model = reference.load(str(tiny_llama())).model
        layer = model.layers[0]
        values = layer.self_attn.v_proj(layer.input_layernorm(model.embed_tokens.weight[prompt]))
    by_block_and_head = values.view(2, 16, 3, 32).transpose(1, 2)
    torch.testing.assert_close(cache.blocks[[7, 3], :, 0, 1], by_block_and_head)
    assert cache.blocks.is_contiguous()


def test_a_copy_offloads_before_it_restores():
    prompt = random_prompt(49)
    runner, cache = computed(prompt[:48], [0, 1, 2], slots=4)

    assert copy(cache, Copy(1, [(0, 3), (1, 2)], [])) == CopyEnded(1, ok=True)
    cache.blocks[:2] = torch.nan
    assert copy(cache, Copy(2, [(2, 0)], [(3, 2), (2, 0), (0, 1)])).ok

    assert answer_after(runner, prompt, [2, 0, 1], 1) == reference.greedy(tiny_llama(), prompt, 8)


def test_a_copy_that_fails_says_so():
    _, cache = computed([5], [0], slots=1)
    assert copy(cache, Copy(9, [(0, 1)], [])) == CopyEnded(9, ok=False)


def test_digests_are_taken_after_the_step_has_written():
    startup = start(tiny_llama())
    cache = poisoned_cache(startup)
    runner = startup.runner(
        cache, lambda blocks: [cache.blocks[b].numpy().tobytes() for b in blocks]
    )
    prompt = random_prompt(32)

    ended = runner.step(Step(0, [Slice(4, 0, prompt, [8, 9], False, digest=[9])], {4: ask(prompt)}))

    assert ended.digests == {4: [cache.blocks[9].numpy().tobytes()]}
    assert cache.blocks[9].isfinite().all()


@pytest.mark.parametrize("chunk", [1, 7, 2 * SCORED_ROWS])
def test_prompt_logprobs_come_whole_with_token_one(runner, chunk):
    prompt = random_prompt(SCORED_ROWS + 30)
    [[first, second]] = generate(runner.step, [ask(prompt, 2, prompt_logprobs=2)], chunk)

    logprobs = reference.logprobs(tiny_llama(), prompt)[:-1]
    expected = logprobs[range(len(logprobs)), prompt[1:]].tolist()
    assert [row.chosen for row in first.prompt_logprobs] == pytest.approx(expected, abs=1e-3)
    tops = [[token for token, _ in row.top] for row in first.prompt_logprobs]
    assert tops == logprobs.topk(2).indices.tolist()
    assert second.prompt_logprobs is None


def test_prompt_logprobs_are_not_repeated_after_a_resume(runner):
    [[sample]] = generate(runner.step, [ask([5, 6, 7], 2, generated=[8], prompt_logprobs=0)])
    assert sample.prompt_logprobs is None


def test_prompt_logprobs_with_a_gap_are_a_failure_and_never_a_short_list():
    prompt = random_prompt(20)
    runner, _ = computed(prompt[:16], [0])
    piece = Slice(1, 16, prompt[16:], [0, 1], sample=True)
    ended = runner.step(Step(0, [piece], {1: ask(prompt, prompt_logprobs=0)}))
    assert ended.failures[1].code is Code.INTERNAL_ERROR


def test_a_grammar_holds_from_token_one_and_across_a_resume(runner):
    settings = {"grammar": GRAMMAR, "temperature": 1, "stop_tokens": (EOS,)}
    asked = [ask([5, 6], 80, seed=seed, **settings) for seed in range(12)]
    answers = [tokens_of(samples) for samples in generate(runner.step, asked)]

    tokenizer = Tokenizer.from_file(str(tiny_llama() / "tokenizer.json"))
    objects = [json.loads(tokenizer.decode(tokens)) for tokens in answers]
    assert {tokens[-1] for tokens in answers} == {EOS}
    sizes = {found["size"] for found in objects}
    assert len(sizes) > 1 and sizes <= {"small", "größer", "巨大"}
    assert {type(found["open"]) for found in objects} == {bool}

    resumed = [ask([5, 6], 80, t[: s + 1], seed=s, **settings) for s, t in enumerate(answers)]
    rests = [tokens_of(samples) for samples in generate(runner.step, resumed)]
    assert rests == [tokens[seed + 1 :] for seed, tokens in enumerate(answers)]


@pytest.mark.parametrize(
    "bad",
    [
        {"grammar": "start: ("},
        {"grammar": 'start: %json {"type": "thing"}'},
        {"grammar": 'start: "a"', "generated": [100]},
    ],
)
def test_a_bad_grammar_fails_its_own_sequence_alone(runner, bad):
    prompt = random_prompt(10)
    [failure], samples = generate(runner.step, [ask([5], **bad), ask(prompt)])

    assert (failure.code, failure.param) == (Code.INVALID_REQUEST, "response_format")
    reference.assert_greedy(tiny_llama(), prompt, tokens_of(samples))


def test_steps_planned_past_an_ending_are_harmless():
    runner = runner_for(tiny_llama(), max_context_tokens=4)
    admitted = {
        0: ask([5], grammar='start: "a"', stop_tokens=(EOS,), min_tokens=3),
        1: ask([5], grammar="start: ("),
    }
    steps = [Step(0, [Slice(n, 0, [5], [n], sample=True) for n in admitted], admitted)]
    steps += [Step(0, [Slice(n, start, [], [], True) for n in admitted]) for start in range(1, 6)]

    reports = [runner.step(step) for step in steps]

    assert [report.samples[0].token for report in reports[1:]] == [EOS] * 5
    assert all(list(report.failures) == [1] for report in reports)


def test_retired_sequences_are_forgotten(runner):
    runner.step(Step(0, [Slice(1, 0, [5], [0], sample=True)], {1: ask([5])}))
    assert runner.step(Step(1, [], retired=[1, 2])).samples == {}
    with pytest.raises(KeyError):
        runner.step(Step(2, [Slice(1, 1, [], [], sample=True)]))


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_padded_steps_on_static_buffers_give_the_same_answers_and_store_nothing_else(
    monkeypatch, kernels
):
    if kernels == "torch":
        monkeypatch.setattr("pd_engine.rank.startup.tuned_kernels", lambda *_: TorchKernels())
    startup, replayed = start(tiny_llama(), max_context_tokens=160), []
    cache = poisoned_cache(startup)

    def record(work):
        work()
        return lambda: (replayed.append(work.args), work())

    graphs = StepGraphs(startup.model, cache.blocks, 32, 6, record)
    assert cache.blocks.isnan().all()
    runner = Runner(startup.model, cache, Group(Shape(), 0), grammars(), graphs)
    prompts = [random_prompt(length) for length in (100, 1, 15, 16, 17, 31, 40, 60)]
    asked = [ask(prompt, 38 - 3 * index) for index, prompt in enumerate(prompts)]

    for prompt, samples in zip(prompts, generate(runner.step, asked, chunk=14), strict=True):
        reference.assert_greedy(tiny_llama(), prompt, tokens_of(samples))
    assert set(replayed) == {*((size, False) for size in (1, 2, 4, 6)), (16, True), (32, True)}
    stored = int(cache.blocks[:, 0, 0, 0, :, 0].isfinite().sum())
    assert stored == sum(len(each.prompt) + each.sampling.max_tokens - 1 for each in asked)


@pytest.mark.parametrize("limit", [1, 3, 16, 100, 256, 2000])
def test_graph_sizes_reach_the_batch_limit_with_little_padding(limit):
    sizes = decode_sizes(limit)
    assert (sizes[0], sizes[-1]) == (1, min(limit, 512))
    assert all(b <= 2 * a and b - a <= 32 for a, b in itertools.pairwise(sizes))
    assert prefill_sizes(limit)[-1:] == [min(limit, 512)] * (limit > 1)


@pytest.mark.parametrize(("tokens", "seats", "context"), [(100, 8, 40), (4, 8, 40), (100, 1, 40)])
def test_the_profile_runs_the_largest_steps_that_the_limits_allow(tokens, seats, context):
    model, shapes = start(tiny_llama(), max_context_tokens=context).model, []
    forward = model.forward

    def watched(inputs, batch, caches):
        shapes.append((len(inputs), len(batch.lengths), batch.max_query))
        return forward(inputs, batch, caches)

    model.forward = watched
    settings = settings_for(tiny_llama(), max_batch_tokens=tokens, max_batch_requests=seats)
    budget.profile_run(model, Group(Shape(), 0), grammars(), settings)

    largest = [max(column) for column in zip(*shapes, strict=True)]
    assert largest == [min(tokens, seats * context), min(seats, tokens), min(tokens, context)]


@pytest.mark.parametrize("length", [1, 20])
def test_a_step_reads_nothing_from_the_device_before_its_one_wait(monkeypatch, length):
    """A tensor on the `meta` device has no values, so any read of one raises."""

    class Waited(Exception):
        pass

    def synchronize(event):
        raise Waited

    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    for module in ("runner", "sampling.sampler", "sampling.scores"):
        monkeypatch.setattr(f"pd_engine.rank.{module}.download", lambda tensor: tensor)
    monkeypatch.setattr(torch.cpu.Event, "synchronize", synchronize)
    startup = start(tiny_qwen3(), device="meta")
    cache = poisoned_cache(startup)
    graphs = StepGraphs(startup.model, cache.blocks, 4, 4, lambda work: work)
    runner = Runner(startup.model, cache, Group(Shape(), 0), grammars(), graphs)
    everything = {"temperature": 1, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "grammar": GRAMMAR}
    everything |= {"repetition_penalty": 2, "logit_bias": ((1, 1),), "logprobs": 2}
    everything |= {"prompt_logprobs": 2, "min_tokens": 2, "stop_tokens": (EOS,)}

    with pytest.raises(Waited):
        generate(runner.step, [ask(random_prompt(length), **everything), ask([5])])
