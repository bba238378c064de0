"""The seeded model's logprobs against those of `transformers`, with graphs and without.

Neither side is exact in bfloat16. So both are measured against `transformers` in float32, and our
error may be only a small multiple of the error that `transformers` itself makes in bfloat16.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from torch import Tensor

from pd_engine.doctor import reference
from pd_engine.doctor.check import REPORT_A_BUG, Check, Context, failed, guarded, ok
from pd_engine.doctor.local_rank import (
    Generated,
    ask,
    generate,
    room_for,
    serving_kernels,
    start_rank,
)
from pd_engine.doctor.reference import LogprobsByPhase
from pd_engine.doctor.seeded_model import TIE, random_prompt, seeded_model
from pd_engine.doctor.workload import Workload, workload_for
from pd_engine.kernels.timing import recorder
from pd_engine.protocol.sampling import SequenceData
from pd_engine.protocol.topology import Shape
from pd_engine.rank.graphs import StepGraphs
from pd_engine.rank.group import Group
from pd_engine.rank.runner import Runner

RMS_RATIO, LARGEST_RATIO = 2.0, 4.0
"""How many times the error of `transformers` ours may be: in the mean, and at its largest."""

_NEW_TOKENS = 24
_TOP = 5
_GRAPHED_CHUNK = 128
_REMEDY = f"see whether the kernels stage names a kernel; otherwise {REPORT_A_BUG}"


def checks(context: Context) -> Iterator[Check]:
    workload = workload_for(context)
    model = seeded_model(context, workload.config)
    runs: dict[str, list[Generated]] = {}
    yield from guarded("load", partial(_generate, context, workload, model, runs))
    if not runs:
        return
    reference.release_memory()

    theirs = reference.load_reference(model, context.device)
    rounded = {name: reference.expected(theirs, answers)[0] for name, answers in runs.items()}
    theirs.float()
    for name, answers in runs.items():
        exact, shortfall = reference.expected(theirs, answers)
        ours = reference.reported(answers)
        for phase, *values in zip(LogprobsByPhase._fields, ours, rounded[name], exact, strict=True):
            yield compare(f"{phase}, {name}", *values)
        found = f"each is within {shortfall:.2f} of the best in float32, and a tie is {TIE}"
        if shortfall <= TIE:
            yield ok(f"tokens, {name}", found)
        else:
            yield failed(f"tokens, {name}", f"one is {shortfall:.2f} below the best", _REMEDY)


def compare(name: str, ours: Tensor, rounded: Tensor, exact: Tensor) -> Check:
    our_rms, their_rms = (float((x - exact).square().mean().sqrt()) for x in (ours, rounded))
    our_most, their_most = (float((x - exact).abs().max()) for x in (ours, rounded))
    found = (
        f"{len(exact)} logprobs are off by {our_rms:.3f} in the mean and {our_most:.2f} at most; "
        f"those of transformers in bfloat16, by {their_rms:.3f} and {their_most:.2f}"
    )
    figures = {"rmsError": our_rms, "largestError": our_most}
    figures |= {"transformersRmsError": their_rms, "transformersLargestError": their_most}
    if our_rms <= RMS_RATIO * their_rms and our_most <= LARGEST_RATIO * their_most:
        return ok(name, found, **figures)
    return failed(name, found, _REMEDY, **figures)


def _generate(
    context: Context, workload: Workload, model: Path, runs: dict[str, list[Generated]]
) -> Iterator[Check]:
    """Fills `runs`. The rank is gone when this ends, which leaves room for the reference."""
    sequences = _sequences(workload)
    startup, cache = start_rank(model, context.device, kv_cache_tokens=room_for(sequences))
    yield serving_kernels(context, startup, workload.name)

    parts = (startup.model, cache, Group(Shape(), 0), startup.grammars)
    runs["without graphs"] = generate(Runner(*parts), cache, sequences, workload.prefill_tokens)
    if not startup.fallback:  # The torch kernels are never captured.
        limits = (workload.prefill_tokens, len(sequences))
        graphs = StepGraphs(startup.model, cache.blocks, *limits, recorder(startup.model.device))
        runs["with graphs"] = generate(Runner(*parts, graphs), cache, sequences, _GRAPHED_CHUNK)


def _sequences(workload: Workload) -> list[SequenceData]:
    """Copies of one short prompt fill the largest batch, and end in turn, through each graph size."""
    prompts = [random_prompt(workload.config, length) for length in workload.prompts]
    sequences = [ask(p, _NEW_TOKENS, logprobs=_TOP, prompt_logprobs=_TOP) for p in prompts]
    copies, short = workload.batches[-1] - len(sequences), random_prompt(workload.config, 9)
    # They outlast the longest prompt's chunks, since only a step with no chunk is a decode step.
    least = 2 + workload.prompts[-1] // _GRAPHED_CHUNK
    return sequences + [ask(short, least + n % _NEW_TOKENS, logprobs=_TOP) for n in range(copies)]
