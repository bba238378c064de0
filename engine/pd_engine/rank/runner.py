"""Runs the leader's steps: the forward pass, the hand-over between stages, and sampling.

Whether a collective runs, and with what shape, follows from the commands alone. What only the
sampling rank knows, such as a grammar's failure, changes the facts it reports and nothing else.
A step waits for the device once, at its end.
"""

import itertools
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from pd_engine.models.model import Model
from pd_engine.protocol.commands import Slice, Step, StepEnded
from pd_engine.protocol.errors import Failure
from pd_engine.protocol.sampling import Sample, SequenceData
from pd_engine.rank.batch import Span, lay_out
from pd_engine.rank.cache import Cache
from pd_engine.rank.device import download, upload, wait_for
from pd_engine.rank.graphs import DecodeGraphs
from pd_engine.rank.group import Group
from pd_engine.rank.sampling.choice import Choice
from pd_engine.rank.sampling.grammar import Grammars
from pd_engine.rank.sampling.sampler import Sampled
from pd_engine.rank.sampling.scores import Scores

SCORED_ROWS = 256
"""Prompt logprobs are computed this many tokens at a time, which bounds the logits' memory."""

Outcomes = dict[int, Sample | Failure]


@dataclass(slots=True)
class _Sequence:
    submission: SequenceData
    choice: Choice | None
    """On the sampling rank."""
    last_token: int
    blocks: "array[int]" = field(default_factory=lambda: array("i"))


class Runner:
    def __init__(
        self,
        model: Model,
        cache: Cache,
        group: Group,
        grammars: Grammars | None,
        graphs: DecodeGraphs | None = None,
        digests: Callable[[list[int]], list[bytes]] | None = None,
    ) -> None:
        """The sampling rank needs `grammars`, and a step that asks for checksums needs `digests`."""
        self._model, self._cache, self._group = model, cache, group
        self._grammars, self._graphs, self._digests = grammars, graphs, digests
        self._sequences: dict[int, _Sequence] = {}

    @torch.inference_mode()
    def step(self, step: Step) -> StepEnded:
        started = time.perf_counter()
        for number, submission in step.admitted.items():
            self._sequences[number] = self._admit(submission)
        outcomes = self._run(step.slices) if step.slices else {}
        for number in step.retired:
            self._sequences.pop(number, None)
        digests = {}
        for piece in step.slices:
            if piece.digest:
                assert self._digests
                digests[piece.sequence] = self._digests(piece.digest)
        return StepEnded(
            step.number,
            seconds=time.perf_counter() - started,
            samples={n: outcome for n, outcome in outcomes.items() if isinstance(outcome, Sample)},
            failures={
                n: outcome for n, outcome in outcomes.items() if isinstance(outcome, Failure)
            },
            digests=digests,
        )

    def _admit(self, submission: SequenceData) -> _Sequence:
        choice = None
        if self._group.samples:
            assert self._grammars
            choice = Choice(submission, self._grammars)
        return _Sequence(submission, choice, (submission.generated or submission.prompt)[-1])

    def _run(self, slices: list[Slice]) -> Outcomes:
        slices = sorted(slices, key=lambda piece: len(piece.tokens) > 1)
        spans = []
        for piece in slices:
            sequence = self._sequences[piece.sequence]
            sequence.blocks.extend(piece.new_blocks)
            spans.append(Span(piece.start, piece.tokens or [sequence.last_token], sequence.blocks))
        ends = list(itertools.accumulate(len(span.tokens) for span in spans))

        hidden = self._forward(spans, tokens=ends[-1])
        if self._model.partition.predicts:
            return self._predict(slices, ends, hidden)
        self._group.send(hidden)
        wait_for(self._model.device)
        return {}

    def _forward(self, spans: list[Span], tokens: int) -> Tensor:
        model, hidden = self._model, None
        if not model.partition.embeds:
            shape = (tokens, model.config.hidden_size)
            hidden = self._group.receive(torch.empty(shape, dtype=model.dtype, device=model.device))
        if self._graphs and tokens == len(spans) <= self._graphs.largest:
            return self._graphs.forward(spans, hidden)
        ids, batch = lay_out(spans, self._cache.block_size, model.device)
        return model.forward(ids if hidden is None else hidden, batch, self._cache.blocks)

    def _predict(self, slices: list[Slice], ends: list[int], hidden: Tensor) -> Outcomes:
        scores = [
            scored
            for piece, start, end in zip(slices, [0, *ends], ends, strict=False)
            if self._sequences[piece.sequence].submission.sampling.prompt_logprobs is not None
            for scored in self._score_prompt(piece, hidden[start:end])
        ]
        rows = {
            piece.sequence: end - 1 for piece, end in zip(slices, ends, strict=True) if piece.sample
        }
        sequences = [self._sequences[number] for number in rows]
        sampled, tokens = (
            self._sample(sequences, list(rows.values()), hidden) if rows else (None, None)
        )

        wait_for(self._model.device)
        for choice, scored in scores:
            choice.prompt_logprobs += scored.read()
        if tokens is None:
            return {}
        ids = tokens.tolist()
        for sequence, token in zip(sequences, ids, strict=True):
            sequence.last_token = token
        return dict(zip(rows, sampled.accept(ids), strict=True)) if sampled else {}

    def _sample(
        self, sequences: list[_Sequence], rows: list[int], hidden: Tensor
    ) -> tuple[Sampled | None, Tensor]:
        """Every rank of the stage gets the tokens, for the step that was planned without them."""
        if len(rows) < len(hidden):
            hidden = hidden.index_select(0, upload(np.array(rows), hidden.device))
        logits = self._logits(hidden)
        if logits is None:
            sampled, tokens = None, hidden.new_empty(len(rows), dtype=torch.int64)
        else:
            sampled = Sampled(logits, [s.choice for s in sequences if s.choice])
            tokens = sampled.tokens
        self._group.share_tokens(tokens)
        return sampled, download(tokens)

    def _score_prompt(self, piece: Slice, hidden: Tensor) -> list[tuple[Choice, Scores]]:
        sequence = self._sequences[piece.sequence]
        submission, top = sequence.submission, sequence.submission.sampling.prompt_logprobs
        if submission.generated or top is None:
            return []
        following = submission.prompt[piece.start + 1 : piece.start + 1 + len(hidden)]
        scores = []
        for start in range(0, len(following), SCORED_ROWS):
            tokens = following[start : start + SCORED_ROWS]
            logits = self._logits(hidden[start : start + len(tokens)])
            if logits is not None and sequence.choice:
                logprobs = logits.log_softmax(1, dtype=torch.float32)
                targets = upload(np.array(tokens), logits.device)
                scores.append((sequence.choice, Scores(logprobs, targets, [top] * len(tokens))))
        return scores

    def _logits(self, hidden: Tensor) -> Tensor | None:
        return self._group.gathered(self._model.logits(hidden), self._model.config.vocab_size)
