"""One rank in the doctor's own process, started as a worker starts it and driven by `Step` commands."""

import itertools
import random
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pd_engine.checkpoint.files import locate
from pd_engine.doctor.check import REPORT_A_BUG, Check, CheckError, Context, failed, ok, warning
from pd_engine.models.config import parse_config
from pd_engine.protocol.commands import Allocate, Slice, Step
from pd_engine.protocol.sampling import Sample, Sampling, SequenceData
from pd_engine.protocol.topology import Shape, blocks_for
from pd_engine.rank.cache import Cache
from pd_engine.rank.group import Group
from pd_engine.rank.runner import Runner
from pd_engine.rank.startup import Startup
from pd_engine.settings import WorkerSettings

BLOCK_SIZE = 16

numbers = itertools.count(1)
"""For steps and sequences. A runner must never see a sequence's number twice."""


class Generated(NamedTuple):
    prompt: list[int]
    samples: list[Sample]

    @property
    def tokens(self) -> list[int]:
        return [sample.token for sample in self.samples]


def start_rank(
    model: Path, device: str, host_blocks: int = 0, **fields: Any
) -> tuple[Startup, Cache]:
    """`fields` are those of `WorkerSettings`."""
    settings = WorkerSettings(
        role="decode",
        name="doctor",
        incarnation="doctor",
        model=str(model),
        block_size=BLOCK_SIZE,
        **fields,
    )
    files = locate(settings.model)
    where = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
    startup = Startup(settings, files, parse_config(files.config()), Group(Shape(), 0), where)
    return startup, startup.allocate(Allocate(startup.report().blocks, host_blocks))


def serving_kernels(context: Context, startup: Startup, model: str) -> Check:
    """A GPU must be served by its tuned kernels. A CPU may have none, which is only slower."""
    found = f"the {startup.model.kernels.name} kernels serve {model}"
    if not startup.fallback:
        return ok("load", found)
    report = failed if context.cuda else warning
    return report("load", f"{found}: {startup.fallback}", "see the devices and kernels stages")


def ask(prompt: list[int], max_tokens: int, **sampling: Any) -> SequenceData:
    return SequenceData(prompt, [], Sampling(max_tokens=max_tokens, **sampling))


def room_for(sequences: list[SequenceData]) -> int:
    """The `kv_cache_tokens` that holds them all at once."""
    lengths = (len(data.prompt) + data.sampling.max_tokens for data in sequences)
    return BLOCK_SIZE * sum(blocks_for(length, BLOCK_SIZE) for length in lengths)


def scattered_blocks(cache: Cache) -> list[int]:
    return random.Random(0).sample(range(len(cache.blocks)), len(cache.blocks))


def generate(
    runner: Runner, cache: Cache, sequences: list[SequenceData], chunk: int
) -> list[Generated]:
    """Runs them together, so that short prompts decode beside the chunks of long ones."""
    cache.blocks.fill_(torch.nan)  # Reading anything that was never written then spoils the answer.
    free = scattered_blocks(cache)
    admitted = {next(numbers): data for data in sequences}
    results = {number: Generated(data.prompt, []) for number, data in admitted.items()}
    running, computed = dict(admitted), dict.fromkeys(admitted, 0)
    while running:
        slices = []
        for number, data in running.items():
            start = computed[number]
            tokens = data.prompt[start : start + chunk]
            end = computed[number] = start + (len(tokens) or 1)
            more = blocks_for(end, BLOCK_SIZE) - blocks_for(start, BLOCK_SIZE)
            blocks = [free.pop() for _ in range(more)]
            slices.append(Slice(number, start, tokens, blocks, sample=end >= len(data.prompt)))
        ended, admitted = runner.step(Step(next(numbers), slices, admitted)), {}
        for failure in ended.failures.values():
            raise CheckError(f"a sequence could not be sampled: {failure.message}", REPORT_A_BUG)
        for number in (piece.sequence for piece in slices if piece.sample):
            samples = results[number].samples
            samples.append(ended.samples[number])
            if running[number].sampling.finish_reason(samples[-1].token, len(samples)):
                del running[number]
    runner.step(Step(next(numbers), [], retired=list(results)))
    return list(results.values())
