"""Runs the leader's steps: the forward pass, the hand-over between pipeline stages, and sampling.

Steps overlap, so that a GPU never waits for the host. While one step runs, the host queues the
forward pass of the next, whose input tokens it takes from the device. It then collects the earlier
step's tokens, and only after that queues the sampling. So penalties and grammars are always up to
date, and their cost is hidden behind the forward pass.

Whether a collective runs, and with what shape, follows from the commands alone. What only the
sampling rank knows, such as a grammar's failure, changes its reports and nothing else.
"""

import itertools
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from pd_engine.kernels.streams import DeviceEvent, download, record_event, upload
from pd_engine.models.model import Model
from pd_engine.protocol.commands import Compile, CompileEnded, Slice, Step, StepEnded
from pd_engine.protocol.sampling import Sample, SequenceData
from pd_engine.rank.batch import SequenceTokens
from pd_engine.rank.cache import Cache
from pd_engine.rank.drafter import Drafter
from pd_engine.rank.forward import Forward
from pd_engine.rank.graphs import StepGraphs
from pd_engine.rank.group import Group
from pd_engine.rank.sampling.grammar import Grammars
from pd_engine.rank.sampling.sampler import Sampled
from pd_engine.rank.sampling.scores import Scores
from pd_engine.rank.sampling.state import SamplingState
from pd_engine.rank.sampling.verify import verified

SCORED_ROWS = 256
"""Prompt logprobs are computed this many tokens at a time, which bounds the logits' memory."""


@dataclass(slots=True)
class _SequenceRecord:
    data: SequenceData
    state: SamplingState | None
    """Only the sampling rank has one."""
    last_token: int
    """While the token is still on the device, this is `~row`, its row in the running step."""
    block_table: "array[int]" = field(default_factory=lambda: array("i"))


@dataclass(slots=True)
class _Prediction:
    """What the last pipeline stage is computing. The host may read it once the step has ended."""

    slices: list[tuple[Slice, _SequenceRecord]]
    """Each has a row of `tokens`, and then one more for each of its proposals."""
    states: list[SamplingState]
    """For each row, on the sampling rank."""
    tokens: Tensor
    host_tokens: Tensor
    sampled: Sampled | None


@dataclass(slots=True)
class _RunningStep:
    step: Step
    prediction: _Prediction | None
    prompt_scores: list[tuple[SamplingState, Scores]]
    end: DeviceEvent


def _rows(piece: Slice) -> int:
    return (len(piece.tokens) or 1) + len(piece.proposals)


class Runner:
    def __init__(
        self,
        model: Model,
        cache: Cache,
        group: Group,
        grammars: Grammars | None,
        graphs: StepGraphs | None = None,
        digests: Callable[[list[int]], list[bytes]] | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        """The sampling rank needs `grammars`, and a step that asks for checksums needs `digests`."""
        self._model, self._cache, self._group = model, cache, group
        self._grammars, self._digests, self._drafter = grammars, digests, drafter
        self._run_model = Forward(model, cache.blocks, graphs)
        self._records: dict[int, _SequenceRecord] = {}
        self._running: _RunningStep | None = None
        self._clock = 0.0
        """When the running step got the device to itself."""

    @property
    def running(self) -> DeviceEvent | None:
        """The end of the step that `finish` would wait for, if there is one."""
        return self._running.end if self._running else None

    def step(self, step: Step) -> StepEnded:
        """Runs one step alone, and waits for it."""
        assert not self._running
        self.start(step)
        return self.finish()

    @torch.inference_mode()
    def start(self, step: Step) -> StepEnded | None:
        """Queues a step on the device. If the one before was still running, returns its report."""
        earlier = None
        if self._running and any(piece.speculates for piece in self._running.step.slices):
            earlier = self.finish()  # Its draft must not wait on the device behind this step.
        if not self._running:
            self._clock = time.perf_counter()
        for number, data in step.admitted.items():
            self._records[number] = self._admit(data)
        slices = sorted(step.slices, key=lambda piece: _rows(piece) > 1)
        hidden = self._forward(slices) if slices else None
        earlier = self.finish() if self._running else earlier

        prediction, prompt_scores = None, []
        if hidden is not None and self._model.partition.predicts:
            ends = list(itertools.accumulate(map(_rows, slices)))
            prompt_scores = self._score_prompts(slices, ends, hidden)
            prediction = self._predict(slices, ends, hidden)
        elif hidden is not None:
            self._group.send(hidden)
        if self._drafter:
            self._follow(self._drafter, step)
        for number in step.retired:
            self._records.pop(number, None)
        end = record_event(self._model.device)
        self._running = _RunningStep(step, prediction, prompt_scores, end)
        return earlier

    @torch.inference_mode()
    def finish(self) -> StepEnded:
        """Waits for the running step. Only here does the host wait for the device."""
        running, self._running = self._running, None
        assert running
        running.end.synchronize()
        report = StepEnded(running.step.number)
        for state, scores in running.prompt_scores:
            state.prompt_logprobs += scores.read()
        if running.prediction:
            self._collect(running.prediction, report)
        draft_seconds = self._draft(self._drafter, running.step, report) if self._drafter else 0
        for piece in running.step.slices:
            if piece.digest:
                assert self._digests
                report.digests[piece.sequence] = self._digests(piece.digest)
        started, self._clock = self._clock, time.perf_counter()
        return replace(report, seconds=self._clock - started, draft_seconds=draft_seconds)

    def compile(self, command: Compile, report: Callable[[CompileEnded], None]) -> None:
        """Returns at once. `report` may be called on another thread."""
        ended = CompileEnded(command.number)
        if not self._grammars:
            report(ended)
            return
        for grammar in command.forgotten:
            self._grammars.forget(grammar)
        self._grammars.compile(command.grammar).add_done_callback(lambda _: report(ended))

    def _admit(self, data: SequenceData) -> _SequenceRecord:
        state = None
        if self._group.samples:
            assert self._grammars
            state = SamplingState(data, self._grammars)
        return _SequenceRecord(data, state, (data.generated or data.prompt)[-1])

    def _forward(self, slices: list[Slice]) -> Tensor:
        sequences = []
        for piece in slices:
            record = self._records[piece.sequence]
            if piece.new_blocks:
                self._cache.wait_for_copies(piece.new_blocks)
                record.block_table.extend(piece.new_blocks)
            tokens = piece.tokens + piece.proposals if piece.tokens else [record.last_token]
            sequences.append(SequenceTokens(piece.start, tokens, record.block_table))
        return self._run_model(sequences, self._inputs)

    def _inputs(self, ids: Tensor) -> Tensor:
        model = self._model
        if not model.partition.embeds:
            shape = (len(ids), model.config.hidden_size)
            return self._group.receive(torch.empty(shape, dtype=model.dtype, device=model.device))
        if self._running and self._running.prediction:
            drawn = self._running.prediction.tokens.index_select(0, (~ids).clamp_(min=0))
            return torch.where(ids < 0, drawn.int(), ids)
        return ids

    def _predict(self, slices: list[Slice], ends: list[int], hidden: Tensor) -> _Prediction | None:
        """Every rank of the stage gets the tokens, for the step that was planned without them."""
        predicted, states = [], []
        rows: list[int] = []
        for piece, end in zip(slices, ends, strict=True):
            if piece.sample:
                record = self._records[piece.sequence]
                record.last_token = ~len(rows)
                predicted.append((piece, record))
                rows += range(end - 1 - len(piece.proposals), end)
                if record.state:
                    states.append(record.state)
                    for token in piece.proposals:
                        states.append(states[-1].after(token))
        if not rows:
            return None
        if len(rows) < len(hidden):
            hidden = hidden.index_select(0, upload(np.array(rows), hidden.device))
        logits = self._logits(hidden)
        sampled = None if logits is None else Sampled(logits, states, self._model.kernels)
        tokens = sampled.tokens if sampled else hidden.new_empty(len(rows), dtype=torch.int64)
        self._group.broadcast_tokens(tokens)
        return _Prediction(predicted, states, tokens, download(tokens), sampled)

    def _collect(self, prediction: _Prediction, report: StepEnded) -> None:
        tokens, row = prediction.host_tokens.tolist(), 0
        outcomes = prediction.sampled.accept(tokens) if prediction.sampled else []
        for piece, record in prediction.slices:
            first, last, row = row, row, row + 1 + len(piece.proposals)
            if outcomes:
                outcome = outcomes[first]
                if piece.proposals:
                    accepted, outcome = verified(piece.proposals, outcomes[first:row])
                    report.accepted[piece.sequence], last = accepted, first + len(accepted)
                    record.state = prediction.states[last]
                if isinstance(outcome, Sample):
                    report.samples[piece.sequence] = outcome
                else:
                    report.failures[piece.sequence] = outcome
            record.last_token = tokens[last]
            if self._drafter:
                self._drafter.extend(piece.sequence, tokens[first : last + 1])

    def _follow(self, drafter: Drafter, step: Step) -> None:
        for piece in step.slices:
            if data := step.admitted.get(piece.sequence):
                drafter.admit(piece, data, self._records[piece.sequence].block_table)
        drafter.follow([piece for piece in step.slices if not piece.speculates])
        for number in step.retired:
            drafter.retire(number)

    def _draft(self, drafter: Drafter, step: Step, report: StepEnded) -> float:
        """Returns how long it took. No later step is queued, so waiting for the device delays none."""
        slices = [piece for piece in step.slices if piece.speculates]
        if not slices:
            return 0
        started = time.perf_counter()
        states = {p.sequence: state for p in slices if (state := self._records[p.sequence].state)}
        report.drafted.update(drafter.propose(slices, states))
        record_event(self._model.device).synchronize()
        return time.perf_counter() - started

    def _score_prompts(
        self, slices: list[Slice], ends: list[int], hidden: Tensor
    ) -> list[tuple[SamplingState, Scores]]:
        scores = []
        for piece, end in zip(slices, ends, strict=True):
            if not piece.tokens:
                continue
            record = self._records[piece.sequence]
            top = record.data.sampling.prompt_logprobs
            if top is None or record.data.generated:
                continue
            own = hidden[end - len(piece.tokens) : end]
            following = record.data.prompt[piece.start + 1 : piece.start + 1 + len(own)]
            for start in range(0, len(following), SCORED_ROWS):
                tokens = following[start : start + SCORED_ROWS]
                logits = self._logits(own[start : start + len(tokens)])
                if logits is not None and record.state:
                    logprobs = logits.log_softmax(1, dtype=torch.float32)
                    targets = upload(np.array(tokens), logits.device)
                    scores.append((record.state, Scores(logprobs, targets, [top] * len(tokens))))
        return scores

    def _logits(self, hidden: Tensor) -> Tensor | None:
        return self._group.gather_logits(self._model.logits(hidden), self._model.config.vocab_size)
