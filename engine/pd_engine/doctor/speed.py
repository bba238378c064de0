"""Steps of the seeded model, against the limits that this device is measured to have."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from pd_engine.doctor.check import Check, Context, guarded, ok
from pd_engine.doctor.local_rank import (
    BLOCK_SIZE,
    ask,
    numbers,
    scattered_blocks,
    serving_kernels,
    start_rank,
)
from pd_engine.doctor.seeded_model import random_prompt, seeded_model
from pd_engine.doctor.workload import Workload, against_target, workload_for
from pd_engine.kernels.timing import seconds
from pd_engine.protocol.commands import Slice, Step
from pd_engine.protocol.topology import blocks_for
from pd_engine.rank.cache import Cache
from pd_engine.rank.runner import Runner

ONE_SEQUENCE_TARGET, LARGEST_BATCH_TARGET, PREFILL_TARGET = 1.2, 1.35, 0.65

_WARM_STEPS, _TIMED_STEPS, _TIMED_PREFILLS = 6, 26, 3
_SAMPLINGS: dict[str, dict[str, float]] = {"greedy": {}, "top_p": {"temperature": 1, "top_p": 0.9}}
_VALUE_BYTES = 2
_REMEDY = (
    "see in nvidia-smi that the GPU is not shared or throttled, and compare attention's speed in "
    "the kernels stage"
)


def decode_name(batch: int, sampling: str = "greedy") -> str:
    return f"batch {batch}, {sampling}"


def checks(context: Context) -> Iterator[Check]:
    workload, device = workload_for(context), torch.device(context.device)
    bandwidth, matrix_rate = _bandwidth(workload, device), _matrix_rate(workload, device)
    yield ok(
        "limits",
        f"the device reads {bandwidth / 1e9:.0f} GB/s, and multiplies matrices at "
        f"{matrix_rate / 1e12:.3g} TFLOP/s",
        bytesPerSecond=bandwidth,
        flopsPerSecond=matrix_rate,
    )
    largest = workload.batches[-1]
    startup, cache = start_rank(
        seeded_model(context, workload.config),
        context.device,
        kv_cache_tokens=max(largest * _blocks_each(workload) * BLOCK_SIZE, workload.prefill_tokens),
        max_batch_tokens=workload.prefill_tokens,
        max_batch_requests=largest,
    )
    runner = startup.runner(cache, None)
    yield serving_kernels(context, startup, workload.name)
    cache.blocks.normal_()  # This stands for the contexts, which would take long to compute.
    for batch in workload.batches:
        for sampling in _SAMPLINGS:
            timed = partial(_decode, context, workload, runner, cache, batch, sampling, bandwidth)
            yield from guarded(decode_name(batch, sampling), timed)
    yield from guarded("prefill", partial(_prefill, context, workload, runner, cache, matrix_rate))


def _bandwidth(workload: Workload, device: torch.device) -> float:
    """The faster of a sum and a copy, which moves each byte twice."""
    data, copy = torch.empty(2, workload.copy_bytes // 4, device=device).normal_()
    return int(data.nbytes) / min(
        seconds(data.sum, device), seconds(lambda: copy.copy_(data), device) / 2
    )


def _matrix_rate(workload: Workload, device: torch.device) -> float:
    """In bfloat16 or, on a CPU that has no instructions for that, in float32."""

    def rate(dtype: torch.dtype) -> float:
        size = workload.matrix_size
        left, right, out = torch.randn(3, size, size, dtype=dtype, device=device)
        return 2.0 * size * size * size / seconds(lambda: torch.mm(left, right.T, out=out), device)

    return max(rate(torch.bfloat16), rate(torch.float32))


def _blocks_each(workload: Workload) -> int:
    return blocks_for(workload.context_tokens + _WARM_STEPS + _TIMED_STEPS, BLOCK_SIZE)


def _decode(
    context: Context,
    workload: Workload,
    runner: Runner,
    cache: Cache,
    batch: int,
    sampling: str,
    bandwidth: float,
) -> Check:
    step = _decode_seconds(workload, runner, cache, batch, _SAMPLINGS[sampling])
    mean_context = workload.context_tokens + _WARM_STEPS + _TIMED_STEPS // 2
    values, what = _layer_weights(workload.config) + _head_weights(workload.config), "the weights"
    if batch > 1:
        values, what = values + batch * mean_context * _kv_values(workload.config), "weights and KV"
    floor = values * _VALUE_BYTES / bandwidth
    name, ratio = decode_name(batch, sampling), step / floor
    found = f"a step takes {1e3 * step:.2f} ms, {ratio:.2f} times as long as reading {what}"
    figures = {"stepSeconds": step, "limitSeconds": floor, "timesLimit": ratio}
    targets = {
        (1, "greedy"): ONE_SEQUENCE_TARGET,
        (workload.batches[-1], "top_p"): LARGEST_BATCH_TARGET,
    }
    if most := targets.get((batch, sampling)):
        target = f"{most} times"
        return against_target(context, name, found, target, ratio <= most, _REMEDY, **figures)
    return ok(name, found, **figures)


def _decode_seconds(
    workload: Workload, runner: Runner, cache: Cache, batch: int, sampling: dict[str, float]
) -> float:
    """Steps overlap as they do in a worker, so the host's share counts only if it is not hidden."""
    prompt, free = random_prompt(workload.config, workload.context_tokens), scattered_blocks(cache)
    steps, last = _WARM_STEPS + _TIMED_STEPS, len(prompt) - 1
    admitted = {next(numbers): ask(prompt, 1 + steps, seed=n, **sampling) for n in range(batch)}
    tables = {number: [free.pop() for _ in range(_blocks_each(workload))] for number in admitted}
    first = [Slice(number, last, prompt[last:], table, True) for number, table in tables.items()]
    following = [
        Step(next(numbers), [Slice(number, len(prompt) + n, [], [], True) for number in admitted])
        for n in range(steps)
    ]
    runner.start(Step(next(numbers), first, admitted))
    ends = []
    for step in following:
        runner.start(step)  # It returns when the step before this one has ended.
        ends.append(time.perf_counter())
    runner.finish()
    runner.step(Step(next(numbers), [], retired=list(admitted)))
    return (ends[-1] - ends[-1 - _TIMED_STEPS]) / _TIMED_STEPS


def _prefill(
    context: Context, workload: Workload, runner: Runner, cache: Cache, matrix_rate: float
) -> Check:
    config, tokens = workload.config, workload.prefill_tokens
    prompt = random_prompt(config, tokens)
    blocks, times = scattered_blocks(cache)[: blocks_for(tokens, BLOCK_SIZE)], []
    for _ in range(1 + _TIMED_PREFILLS):
        number = next(numbers)
        step = Step(number, [Slice(number, 0, prompt, blocks, True)], {number: ask(prompt, 1)})
        started = time.perf_counter()
        runner.step(step)
        times.append(time.perf_counter() - started)
        runner.step(Step(next(numbers), [], retired=[number]))
    step_seconds = statistics.median(times[1:])
    # Attention is two products over the causal half of a square, and only the last token is sampled.
    width = config["num_hidden_layers"] * config["num_attention_heads"] * config["head_dim"]
    flops = 2 * (tokens * _layer_weights(config) + tokens**2 * width + _head_weights(config))
    share = flops / step_seconds / matrix_rate
    found = f"{tokens} tokens take {1e3 * step_seconds:.1f} ms, at {share:.0%} of the matrix rate"
    figures = {"stepSeconds": step_seconds, "shareOfMatrixRate": share}
    target, met = f"{PREFILL_TARGET:.0%}", share >= PREFILL_TARGET
    return against_target(context, "prefill", found, target, met, _REMEDY, **figures)


def _layer_weights(config: dict[str, Any]) -> int:
    heads = 2 * (config["num_attention_heads"] + config["num_key_value_heads"])
    rows = heads * config["head_dim"] + 3 * config["intermediate_size"]
    return int(config["num_hidden_layers"] * rows * config["hidden_size"])


def _head_weights(config: dict[str, Any]) -> int:
    """The embedding is as large, but a step reads only one row of it for each token."""
    return int(config["vocab_size"] * config["hidden_size"])


def _kv_values(config: dict[str, Any]) -> int:
    """For one token."""
    return int(2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"])
