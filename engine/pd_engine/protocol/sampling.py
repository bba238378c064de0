"""Sampling parameters, the data of a sequence, and what sampling produces."""

from typing import Literal

import msgspec

FinishReason = Literal["stop", "length"]


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    max_tokens: int
    """Counts `SequenceData.generated` too, as does `min_tokens`."""
    min_tokens: int = 0
    """The stop tokens cannot be sampled until this many tokens have been generated."""
    stop_tokens: tuple[int, ...] = ()
    """Includes the model's end-of-sequence tokens, unless the client said `ignore_eos`."""
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    seed: int = 0
    """Below 2**63. A draw depends on `seed`, `choice` and the token's position, and nothing else."""
    choice: int = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None
    """Report each sampled token's log-probability, with this many of the likeliest."""
    prompt_logprobs: int | None = None
    """The same for each prompt token but the first."""
    grammar: str | None = None
    """An llguidance grammar that the generated tokens follow."""

    def finish_reason(self, token: int, generated: int) -> FinishReason | None:
        """Why `token` ends the answer, if it does. Coordinator and leader share this, so they agree."""
        if token in self.stop_tokens:
            return "stop"
        return "length" if generated >= self.max_tokens else None


class SequenceData(msgspec.Struct, frozen=True):
    """A sequence as it is sent to a leader or a rank. It is enough to resume on any worker."""

    prompt: list[int]
    generated: list[int]
    """The tokens generated so far. Penalties and the grammar's state are rebuilt from them."""
    sampling: Sampling
    cache_salt: str = ""
    shared_prompt: int = 0
    """If not 0, the session's number for a prompt that several choices have. The leader lets them
    share its blocks until `Unshare`, even without prefix caching."""


class Logprobs(msgspec.Struct, frozen=True, array_like=True):
    """Taken from the model's own distribution, before bias, penalties, grammar and temperature."""

    chosen: float
    top: list[tuple[int, float]]


class Sample(msgspec.Struct, frozen=True, array_like=True, gc=False):
    token: int
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None
    """One for each prompt token but the first. They come with the first sample, if asked for."""
    accepted: bool = False
    """It was proposed by speculation."""
    rejected: int = 0
    """How many proposals were dropped, from this position on, because the model drew this token."""
