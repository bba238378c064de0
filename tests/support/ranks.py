"""Drives ranks with commands, as a leader would, but with no scheduler in between."""

import itertools
import random

import torch

from pd_engine.models.overrides import read_model
from pd_engine.protocol.commands import Allocate, Slice, Step
from pd_engine.protocol.sampling import Sampling, SequenceData
from pd_engine.protocol.topology import Shape, blocks_for
from pd_engine.rank.group import Group
from pd_engine.rank.startup import Startup
from pd_engine.settings import WorkerSettings

BLOCK_SIZE, BLOCKS = 16, 256


def settings_for(model, **fields) -> WorkerSettings:
    return WorkerSettings(role="decode", name="w", incarnation="1", model=str(model), **fields)


def start(model, group=None, device="cpu", **fields) -> Startup:
    settings = settings_for(model, **fields)
    files, config = read_model(settings)
    return Startup(settings, files, config, group or Group(Shape(), 0), torch.device(device))


def poisoned_cache(startup, slots=0):
    """All NaN, so that reading anything that was never written spoils the answer."""
    cache = startup.allocate(Allocate(BLOCKS, slots))
    cache.blocks.fill_(torch.nan)
    return cache


def runner_for(model, group=None, device="cpu", **fields):
    startup = start(model, group, device, **fields)
    return startup.runner(poisoned_cache(startup), None)


def ask(prompt, max_tokens=8, generated=(), **sampling) -> SequenceData:
    return SequenceData(list(prompt), list(generated), Sampling(max_tokens=max_tokens, **sampling))


_numbers = itertools.count(1)


def generate(run_step, submissions, chunk=64, feed_back=False):
    """Runs the submissions together, and returns each one's samples, or samples and then a failure.

    Blocks are scattered, and short prompts decode beside the chunks of long ones. With `feed_back`
    a step names the last token, as it must for a pipeline; otherwise the ranks recall it.
    """
    free = random.Random(0).sample(range(BLOCKS), BLOCKS)
    jobs = {next(_numbers): _Job(submission) for submission in submissions}
    admitted = {number: job.submission for number, job in jobs.items()}
    while running := {number: job for number, job in jobs.items() if not job.ended}:
        slices = [job.slice(number, chunk, free, feed_back) for number, job in running.items()]
        ended = run_step(Step(next(_numbers), slices, admitted))
        admitted = {}
        assert {*ended.samples, *ended.failures} == {s.sequence for s in slices if s.sample}
        for number, sample in ended.samples.items():
            jobs[number].accept(sample)
        for number, failure in ended.failures.items():
            jobs[number].results.append(failure)
            jobs[number].ended = True
    run_step(Step(next(_numbers), [], retired=list(jobs)))
    return [job.results for job in jobs.values()]


def tokens_of(samples) -> list[int]:
    return [sample.token for sample in samples]


class _Job:
    def __init__(self, submission):
        self.submission = submission
        self.tokens = submission.prompt + submission.generated
        self.results = []
        self.ended = False
        self._computed = self._blocks = 0

    def slice(self, number, chunk, free, feed_back):
        start, self._computed = self._computed, min(self._computed + chunk, len(self.tokens))
        had, self._blocks = self._blocks, blocks_for(self._computed, BLOCK_SIZE)
        blocks = [free.pop() for _ in range(self._blocks - had)]
        tokens = [] if self.results and not feed_back else self.tokens[start : self._computed]
        return Slice(number, start, tokens, blocks, sample=self._computed == len(self.tokens))

    def accept(self, sample):
        self.results.append(sample)
        self.tokens.append(sample.token)
        generated = len(self.tokens) - len(self.submission.prompt)
        self.ended = bool(self.submission.sampling.finish_reason(sample.token, generated))
