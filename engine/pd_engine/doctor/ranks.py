"""What else a rank does on this device: other families, sampling, host memory, and several ranks.

The models are small and in float32, so that the results must be nearly exact.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from pd_engine.doctor import reference
from pd_engine.doctor.check import REPORT_A_BUG, Check, Context, failed, guarded, ok
from pd_engine.doctor.local_fleet import Answer, local_fleet
from pd_engine.doctor.local_rank import BLOCK_SIZE, ask, generate, numbers, room_for, start_rank
from pd_engine.doctor.seeded_model import random_prompt, seeded_model
from pd_engine.doctor.workload import SMALL_LLAMA, workload_for
from pd_engine.kernels.streams import record_event
from pd_engine.protocol.commands import Copy, Slice, Step
from pd_engine.protocol.topology import Shape

LOGPROB_ERROR, TIE = 1e-3, 1e-4
CACHE_SHARE = 0.7
"""Of a GPU's free memory, the least that a rank with a small model must take for its cache."""

_LLAMA = SMALL_LLAMA | {"dtype": "float32"}
_END = _LLAMA["eos_token_id"]
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_FAMILIES: dict[str, dict[str, Any]] = {
    "Llama": {},
    "Llama 3": {"rope_scaling": _LLAMA3_ROPE, "tie_word_embeddings": True},
    "Mistral": {"model_type": "mistral", "sliding_window": 100},
    "Qwen2": {"model_type": "qwen2"},
    "Qwen3": {"model_type": "qwen3"},
}
_SAMPLINGS: list[dict[str, Any]] = [
    {"temperature": 1, "seed": 1, "logprobs": 3, "prompt_logprobs": 2},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "seed": 2},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": ((9, 4),)},
    {"min_tokens": 5, "stop_tokens": (_END,), "logit_bias": ((_END, 100),)},
    {"temperature": 1, "grammar": "start: /[a-z]{40}/", "stop_tokens": (_END,)},
]
_PROMPTS = [random_prompt(_LLAMA, length) for length in (1, 15, 16, 17, 65, 300, 700)]
_LIMITS: dict[str, Any] = {"max_batch_tokens": 512, "max_batch_requests": 16}
_CHUNK = 64


def checks(context: Context) -> Iterator[Check]:
    for family, changes in _FAMILIES.items():
        yield from guarded(family, partial(_family, context, family, _LLAMA | changes))
    yield from guarded("sampling", partial(_sampling, context))
    yield from guarded("host cache", partial(_host_cache, context))
    yield from guarded("cache size", partial(_cache_size, context))
    reference.release_memory()
    for prefill, decode in workload_for(context).topologies:
        name = (
            f"prefill {prefill.tensor}×{prefill.pipeline}, decode {decode.tensor}×{decode.pipeline}"
        )
        yield from guarded(name, partial(_topology, context, name, prefill, decode))


def _verdict(name: str, right: bool, found: str) -> Check:
    return ok(name, found) if right else failed(name, found, REPORT_A_BUG)


def _family(context: Context, name: str, config: dict[str, Any]) -> Check:
    model = seeded_model(context, config)
    # The answers end one by one, so that the steps pass through each size of graph.
    asked = [ask(p, 20 + 3 * n, logprobs=2, prompt_logprobs=2) for n, p in enumerate(_PROMPTS)]
    startup, cache = start_rank(model, context.device, kv_cache_tokens=room_for(asked), **_LIMITS)
    answers = generate(startup.runner(cache, None), cache, asked, _CHUNK)
    exact, shortfall = reference.expected(reference.load_reference(model, context.device), answers)
    error = float((torch.cat(reference.reported(answers)) - torch.cat(exact)).abs().max())
    found = (
        f"with the {startup.model.kernels.name} kernels, logprobs are within {error:.1g} of those "
        f"of transformers, and each token within {shortfall:.1g} of its choice"
    )
    if startup.fallback and context.cuda:
        return failed(name, f"{found}: {startup.fallback}", "see the devices and kernels stages")
    return _verdict(name, error <= LOGPROB_ERROR and shortfall <= TIE, found)


def _sampling(context: Context) -> Check:
    """Every kind of sampling in one batch on the device, against each of them alone on the CPU."""
    model = seeded_model(context, _LLAMA)
    asked = [ask(random_prompt(_LLAMA, 70), 12, **sampling) for sampling in _SAMPLINGS]
    startup, cache = start_rank(model, context.device, kv_cache_tokens=room_for(asked), **_LIMITS)
    runner = startup.runner(cache, None)
    with _no_hidden_waits(context):
        ours = generate(runner, cache, asked, _CHUNK)
    startup, cache = start_rank(model, "cpu", kv_cache_tokens=room_for(asked), **_LIMITS)
    runner = startup.runner(cache, None)
    theirs = [generate(runner, cache, [data], _CHUNK)[0] for data in asked]

    for sampling, one, other in zip(_SAMPLINGS, ours, theirs, strict=True):
        if one.tokens != other.tokens:
            found = f"with {sampling}, it draws {one.tokens}, and the CPU {other.tokens}"
            return failed("sampling", found, REPORT_A_BUG)
    left, right = (torch.cat(reference.reported(answers)) for answers in (ours, theirs))
    error = float((left - right).abs().max())
    found = f"a batch draws what the CPU draws one by one, with logprobs within {error:.1g}"
    return _verdict("sampling", error <= LOGPROB_ERROR, found)


@contextlib.contextmanager
def _no_hidden_waits(context: Context) -> Iterator[None]:
    """Makes torch raise when the host waits for a GPU, except on an event, as a step's end does."""
    if context.cuda:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if context.cuda:
            torch.cuda.set_sync_debug_mode("default")


def _host_cache(context: Context) -> Check:
    model = seeded_model(context, _LLAMA)
    _, cache = start_rank(model, context.device, 3, kv_cache_tokens=10 * BLOCK_SIZE, **_LIMITS)
    saved = cache.blocks.normal_()[:2].clone()
    record_event(saved.device).synchronize()  # A copy has a stream of its own.
    cache.start_copy(Copy(1, offloads=[(0, 2), (1, 0)], restores=[(2, 8), (0, 9)]))
    if not (cache.finish_copy().ok and torch.equal(cache.blocks[8:10], saved)):
        return failed("host cache", "blocks do not come back from host memory", REPORT_A_BUG)
    if context.cuda and not cache.slots.is_pinned():
        return failed("host cache", "its memory is not pinned", REPORT_A_BUG)
    return ok("host cache", "blocks come back from host memory unchanged")


def _cache_size(context: Context) -> Check:
    """A cache that the rank sizes for itself must be large, yet leave room for the largest step."""
    reference.release_memory()
    free = torch.cuda.mem_get_info()[0] if context.cuda else 0
    startup, cache = start_rank(seeded_model(context, _LLAMA), context.device)
    workload, step = workload_for(context), Step(next(numbers), [], {})
    sequences, last = workload.batches[-1], len(cache.blocks)
    prompt = random_prompt(_LLAMA, workload.prefill_tokens // sequences)
    each = len(prompt) // BLOCK_SIZE
    for end in range(last, last - sequences * each, -each):
        step.admitted[end] = ask(prompt, 1, temperature=1, top_p=0.9, logprobs=20)
        step.slices.append(Slice(end, 0, prompt, list(range(end - each, end)), True))
    sampled = len(startup.runner(cache, None).step(step).samples)
    size = cache.blocks.nbytes
    of_free = f" of the {free / 2**30:.1f} GiB that were free" if free else ""
    found = (
        f"it takes {size / 2**30:.2f} GiB{of_free}, and the largest step, in its last blocks, "
        f"samples {sampled} of {sequences} sequences"
    )
    return _verdict("cache size", sampled == sequences and size > CACHE_SHARE * free, found)


def _topology(context: Context, name: str, prefill: Shape, decode: Shape) -> Check:
    model = seeded_model(context, _LLAMA)

    async def serve() -> list[Answer]:
        settings = {"model": model, "kv_cache_tokens": 4096, "verify_checksums": True, **_LIMITS}
        async with local_fleet(context, **settings) as fleet:
            for role, shape in {"prefill": prefill, "decode": decode}.items():
                fleet.start_worker(
                    role, tensor_parallel=shape.tensor, pipeline_parallel=shape.pipeline
                )
            await fleet.ready()
            asked = (fleet.complete(prompt, 20 + 3 * n) for n, prompt in enumerate(_PROMPTS))
            return await asyncio.gather(*asked)

    answers, theirs = asyncio.run(serve()), reference.load_reference(model, context.device)
    shortfall = max(
        reference.shortfall(reference.logprobs(theirs, (*a.prompt, *a.tokens[:-1])), a.tokens)
        for a in answers
    )
    found = f"each token is within {shortfall:.1g} of the choice of transformers"
    return _verdict(name, shortfall <= TIE, found)
