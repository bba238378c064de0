"""Samples one token for each row of a batch, in two halves around the step's one wait."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pd_engine.protocol.errors import Failure
from pd_engine.protocol.sampling import Logprobs, Sample
from pd_engine.rank.device import download, upload
from pd_engine.rank.sampling.adjust import adjust
from pd_engine.rank.sampling.choice import Choice
from pd_engine.rank.sampling.draw import draw
from pd_engine.rank.sampling.scores import Scores


class Sampled:
    """Making one queues the work on the device, and may overwrite `logits`.

    `tokens` is a valid token even for a choice that failed, since a step that was planned ahead
    may feed it back.
    """

    def __init__(self, logits: Tensor, choices: Sequence[Choice]) -> None:
        self._choices = choices
        logits, device = logits.float(), logits.device
        tops = {row: c.sampling.logprobs for row, c in enumerate(choices)}
        self._scored = {row: top for row, top in tops.items() if top is not None}
        if self._scored:
            scored = upload(np.array(list(self._scored)), device)
            logprobs = logits.index_select(0, scored).log_softmax(1)

        adjust(logits, choices)
        self.tokens = _argmax(logits)
        peaks = logits.gather(1, self.tokens[:, None])
        if random := [row for row, c in enumerate(choices) if c.sampling.temperature > 0]:
            rows = upload(np.array(random), device)
            gaps = logits.index_select(0, rows).sub_(peaks.index_select(0, rows))
            samplings = [choices[row].sampling for row in random]
            drawn = draw(gaps.nan_to_num_(0), samplings, [choices[row].position for row in random])
            self.tokens.index_copy_(0, rows, drawn)

        self._peaks = download(peaks)
        self._scores: Scores | None = None
        if self._scored:
            chosen = self.tokens.index_select(0, scored)
            self._scores = Scores(logprobs, chosen, list(self._scored.values()))

    def accept(self, tokens: list[int]) -> list[Sample | Failure]:
        """Advances each choice. `tokens` is `self.tokens`, once the device has been waited for."""
        scores = dict(zip(self._scored, self._scores.read(), strict=True)) if self._scores else {}
        rows = enumerate(zip(self._choices, tokens, self._peaks.tolist(), strict=True))
        return [
            _accept(choice, token, peak, scores.get(row)) for row, (choice, token, [peak]) in rows
        ]


def _accept(choice: Choice, token: int, peak: float, logprobs: Logprobs | None) -> Sample | Failure:
    if not math.isfinite(peak):
        choice.fail("The logits are not finite. If the model runs in float16, use bfloat16")
    prompt_logprobs = None
    if choice.sampling.prompt_logprobs is not None and not choice.generated:
        prompt_logprobs, choice.prompt_logprobs = choice.prompt_logprobs, []
        if len(prompt_logprobs) != choice.prompt_length - 1:
            choice.fail("Prompt logprobs need the whole prompt computed, and a part was not")
    if choice.failure:
        return choice.failure
    choice.accept(token)
    return Sample(token, logprobs, prompt_logprobs)


def _argmax(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # NumPy's is vectorized, and torch's is not
        return torch.from_numpy(logits.numpy().argmax(1))
    return logits.argmax(1)
