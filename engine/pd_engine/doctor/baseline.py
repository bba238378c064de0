"""The speed stage's steps as `transformers` runs them, first as they are and then compiled.

This stage comes last and cannot fail, because a compilation can take any length of time.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from pd_engine.doctor.check import Check, Context, guarded, ok
from pd_engine.doctor.reference import load_reference, release_memory
from pd_engine.doctor.seeded_model import random_prompt, seeded_model
from pd_engine.doctor.speed import decode_name
from pd_engine.doctor.stage_process import recorded_checks
from pd_engine.doctor.workload import Workload, workload_for
from pd_engine.kernels.streams import record_event

Step = Callable[[], torch.Tensor]

_WARM_CALLS, _TIMED_CALLS = 3, 5
"""The first call compiles, and the second records a CUDA graph."""


def checks(context: Context) -> Iterator[Check]:
    workload = workload_for(context)
    model = load_reference(seeded_model(context, workload.config), context.device)
    ours = {c.name: c.figures.get("stepSeconds") for c in recorded_checks(context.folder, "speed")}
    cases = {
        decode_name(size): partial(_decode, model, workload, size) for size in workload.batches
    }
    cases["prefill"] = partial(_prefill, model, workload)
    runs = [(case, False) for case in cases] + [(case, True) for case in cases][: workload.compiled]
    for case, compiled in runs:
        name = f"{case}, {'compiled' if compiled else 'not compiled'}"
        yield from guarded(name, partial(_time, name, cases[case], compiled, ours.get(case)))
        torch.compiler.reset()  # Its CUDA graphs would keep the last case's cache.
        release_memory()


@torch.no_grad()
def _time(name: str, prepare: Callable[[], Step], compiled: bool, ours: float | None) -> Check:
    step = prepare()
    device = step().device  # A static cache must be allocated by a call that is not compiled.
    if compiled:
        step = torch.compile(step, mode="reduce-overhead", dynamic=False)
    ends = []
    for calls in (_WARM_CALLS, _TIMED_CALLS):
        for _ in range(calls):
            torch.compiler.cudagraph_mark_step_begin()
            step()
        record_event(device).synchronize()
        ends.append(time.perf_counter())
    theirs = (ends[1] - ends[0]) / _TIMED_CALLS
    found = f"a step of transformers takes {1e3 * theirs:.2f} ms"
    if ours is None:
        return ok(name, found, stepSeconds=theirs)
    found += f", {theirs / ours:.2f} times as long as ours"
    return ok(name, found, stepSeconds=theirs, timesOurs=theirs / ours)


def _decode(model: Any, workload: Workload, batch: int) -> Step:
    """Attention reads the whole of a static cache, however little of it has been filled."""
    from transformers import StaticCache

    cache = StaticCache(config=model.config, max_cache_len=workload.context_tokens)
    tokens = torch.tensor(random_prompt(workload.config, batch), device=model.device)[:, None]
    return lambda: model(tokens, past_key_values=cache, use_cache=True).logits.argmax(-1)


def _prefill(model: Any, workload: Workload) -> Step:
    prompt = random_prompt(workload.config, workload.prefill_tokens)
    tokens = torch.tensor([prompt], device=model.device)
    return lambda: model(tokens, use_cache=False, logits_to_keep=1).logits.argmax(-1)
