"""Samples a token for each row of a batch: the device draws them, and later the host records them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pd_engine.kernels.interface import SamplingKernels
from pd_engine.kernels.streams import download, upload
from pd_engine.protocol.errors import Failure
from pd_engine.protocol.sampling import Logprobs, Sample
from pd_engine.rank.sampling.adjust import adjust
from pd_engine.rank.sampling.draw import draw
from pd_engine.rank.sampling.scores import Scores
from pd_engine.rank.sampling.state import SamplingState


class Sampled:
    """Making one queues the work on the device, and may overwrite `logits`.

    `tokens` holds a valid token even for a row that failed, since a step that was planned ahead
    may feed it back.
    """

    def __init__(
        self, logits: Tensor, states: Sequence[SamplingState], kernels: SamplingKernels
    ) -> None:
        self._states = states
        logits, device = logits.float(), logits.device
        self._scored = {
            row: top
            for row, state in enumerate(states)
            if (top := state.sampling.logprobs) is not None
        }
        if self._scored:
            scored = upload(np.array(list(self._scored)), device)
            logprobs = logits.index_select(0, scored).log_softmax(1)

        adjust(logits, {row: state for row, state in enumerate(states) if state.adjusts_logits})
        self.tokens = _argmax(logits)
        peaks = logits.gather(1, self.tokens[:, None])
        random = [row for row, state in enumerate(states) if state.sampling.temperature > 0]
        if len(random) == len(states):
            self.tokens = _draw(logits.sub_(peaks), states, kernels)
        elif random:
            rows = upload(np.array(random), device)
            gaps = logits.index_select(0, rows).sub_(peaks.index_select(0, rows))
            self.tokens.index_copy_(0, rows, _draw(gaps, [states[row] for row in random], kernels))

        self._peaks = download(peaks[:, 0])
        self._scores: Scores | None = None
        if self._scored:
            chosen = self.tokens.index_select(0, scored)
            self._scores = Scores(logprobs, chosen, list(self._scored.values()))

    def accept(self, tokens: list[int]) -> list[Sample | Failure]:
        """Advances each row's state. `tokens` is `self.tokens`, once the device has computed them."""
        scores = dict(zip(self._scored, self._scores.read(), strict=True)) if self._scores else {}
        rows = enumerate(zip(self._states, tokens, self._peaks.tolist(), strict=True))
        return [_accept(state, token, peak, scores.get(row)) for row, (state, token, peak) in rows]


def _draw(gaps: Tensor, states: Sequence[SamplingState], kernels: SamplingKernels) -> Tensor:
    settings = [state.draw_settings for state in states]
    positions = [state.prompt_length + state.generated for state in states]
    return draw(gaps.nan_to_num_(0), settings, positions, kernels)


def _accept(
    state: SamplingState, token: int, peak: float, logprobs: Logprobs | None
) -> Sample | Failure:
    if not math.isfinite(peak):
        state.fail("The logits are not finite. If the model runs in float16, use bfloat16")
    prompt_logprobs = None
    if not state.generated and state.sampling.prompt_logprobs is not None:
        prompt_logprobs, state.prompt_logprobs = state.prompt_logprobs, []
        if len(prompt_logprobs) != state.prompt_length - 1:
            state.fail("Prompt logprobs need the whole prompt computed, and a part was not")
    if state.failure:
        return state.failure
    state.accept(token)
    return Sample(token, logprobs, prompt_logprobs)


def _argmax(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # NumPy's is vectorized, and torch's is not
        return torch.from_numpy(logits.numpy().argmax(1))
    return logits.argmax(1)
