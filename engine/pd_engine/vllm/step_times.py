"""Estimates vLLM's steps from when its answers come, so that the autoscaler can learn from them."""

from collections.abc import Iterable

from pd_engine.leader.status import StatusReporter
from pd_engine.vllm.jobs import Job


class StepEstimates:
    def __init__(self, reporter: StatusReporter, batch_tokens: int) -> None:
        self._reporter, self._batch_tokens = reporter, batch_tokens
        self._prompts: list[tuple[float, int, int]] = []
        """Of those that ended together: when each was posted, and its cached and whole lengths."""
        self._prompts_ended_at = 0.0
        self._pacer: Job | None = None
        """One decoding sequence. Each gap between its tokens is one step."""

    def prompt_ended(self, job: Job) -> None:
        sequence = job.sequence
        self._prompts.append((job.posted_at or 0, sequence.computed_tokens, len(sequence.tokens)))

    def decoded(self, job: Job, tokens: int, jobs: Iterable[Job], now: float) -> None:
        if self._pacer is None or not self._pacer.sequence.block_table:
            self._pacer = job
        if job is self._pacer and job.heard_at is not None and now > job.heard_at:
            lengths = [len(each.sequence.tokens) for each in jobs if each.heard_at is not None]
            self._reporter.count_step(False, len(lengths), sum(lengths), now - job.heard_at, tokens)

    def advance(self, now: float) -> None:
        """vLLM computes prompts in order, so these had it to themselves since the last ones ended."""
        if not self._prompts:
            return
        seconds = now - max(self._prompts_ended_at, min(posted for posted, _, _ in self._prompts))
        tokens = sum(end - start for _, start, end in self._prompts)
        attended = sum(end**2 - start**2 for _, start, end in self._prompts) / 2
        steps = -(-tokens // self._batch_tokens)
        self._reporter.count_step(True, tokens // steps, attended / steps, seconds / steps)
        self._prompts, self._prompts_ended_at = [], now
