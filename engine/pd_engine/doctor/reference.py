"""What `transformers` computes for the texts that a rank has generated."""

import functools
import gc
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pd_engine.doctor.local_rank import Generated


class LogprobsByPhase(NamedTuple):
    """The logprobs of the same tokens at the same places, in one flat tensor for each phase."""

    prefill: Tensor
    decode: Tensor


def load_reference(model: Path, device: str) -> Any:
    """In the checkpoint's own dtype."""
    import transformers

    transformers.utils.logging.disable_progress_bar()
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="auto")
    return loaded.to(device).eval()


def release_memory() -> None:
    """Gives what has no reference left back to the GPU. On a CPU it only collects garbage."""
    gc.collect()
    torch.cuda.empty_cache()


def reported(answers: list[Generated]) -> LogprobsByPhase:
    """What the rank said of the chosen and the likeliest tokens."""
    entries = [(entry, answer) for answer in answers for entry in _entries(answer)]
    values = torch.tensor([value for (_, _, value), _ in entries])
    decoded = torch.tensor([row >= len(answer.prompt) for (row, _, _), answer in entries])
    return LogprobsByPhase(values[~decoded], values[decoded])


def expected(reference: Any, answers: list[Generated]) -> tuple[LogprobsByPhase, float]:
    """What `reported` should be, and the most by which the reference prefers another token."""
    prefill, decode, shortfalls = [], [], []
    logprobs_of = functools.cache(functools.partial(logprobs, reference))
    for answer in answers:
        table = logprobs_of((*answer.prompt, *answer.tokens[:-1]))
        rows, tokens = torch.tensor([entry[:2] for entry in _entries(answer)]).T
        values = table[rows.to(table.device), tokens.to(table.device)].cpu()
        prefill.append(values[rows < len(answer.prompt)])
        decode.append(values[rows >= len(answer.prompt)])
        shortfalls.append(shortfall(table, answer.tokens))
    return LogprobsByPhase(torch.cat(prefill), torch.cat(decode)), max(shortfalls)


@torch.no_grad()
def logprobs(reference: Any, text: tuple[int, ...]) -> Tensor:
    """Row `i` predicts token `i + 1`."""
    logits: Tensor = reference(
        torch.tensor([text], device=reference.device), use_cache=False
    ).logits
    return logits[0].log_softmax(1, dtype=torch.float32)


def shortfall(table: Tensor, tokens: list[int]) -> float:
    """The most by which any of `tokens`, which the last rows predict, is below its row's best."""
    rows = table[-len(tokens) :]
    chosen = rows.gather(1, torch.tensor(tokens, device=rows.device)[:, None])
    return float((rows.amax(1, keepdim=True) - chosen).max())


def _entries(answer: Generated) -> list[tuple[int, int, float]]:
    """The row, the token and the rank's logprob, for each logprob that the rank reported."""
    text, first = answer.prompt + answer.tokens, len(answer.prompt) - 1
    rows = list(enumerate(answer.samples[0].prompt_logprobs or []))
    rows += [(first + i, s.logprobs) for i, s in enumerate(answer.samples) if s.logprobs]
    return [
        (row, token, value)
        for row, each in rows
        for token, value in [(text[row + 1], each.chosen), *each.top]
    ]
