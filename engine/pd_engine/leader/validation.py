"""Refuses a sequence that this worker cannot run, before it holds or computes anything.

The coordinator has already made these checks. The leader repeats them because a bad value that
reached the ranks could crash them, and so fail every request on the worker.
"""

import math
from dataclasses import dataclass

from pd_engine.leader.sequence import Sequence
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.sampling import Sampling
from pd_engine.protocol.topology import Role


@dataclass(frozen=True, slots=True)
class Validator:
    vocab_size: int
    context_tokens: int
    block_size: int
    blocks: int

    def refusal(self, sequence: Sequence, role: Role) -> Failure | None:
        if problem := self._invalid_field(sequence):
            return Failure(Code.INVALID_REQUEST, problem)
        limit = min(self.context_tokens, self.blocks * self.block_size)
        if sequence.max_length > limit:
            needed = sequence.max_length
            message = f"the request needs {needed} tokens; a {role} worker holds {limit}"
            return Failure(Code.CONTEXT_LENGTH_EXCEEDED, message)
        start, length = sequence.exported_tokens, len(sequence.tokens)
        if start % self.block_size or not 0 <= start < length:
            message = f"cannot export {length} tokens from token {start}"
            return Failure(Code.KV_HANDOFF_MISMATCH, message)
        return None

    def are_tokens(self, *ids: int) -> bool:
        return not ids or (min(ids) >= 0 and max(ids) < self.vocab_size)

    def _invalid_field(self, sequence: Sequence) -> str | None:
        sampling = sequence.sampling
        if not sequence.data.prompt:
            return "the prompt is empty"
        biased = (token for token, _ in sampling.logit_bias)
        if not self.are_tokens(*sequence.tokens, *sampling.stop_tokens, *biased):
            return f"a token id lies outside the vocabulary of {self.vocab_size}"
        if sampling.max_tokens <= sequence.generated:
            return f"max_tokens is {sampling.max_tokens}, which leaves nothing to generate"
        if not self._in_range(sampling):
            return "a sampling parameter is out of range"
        return None

    def _in_range(self, sampling: Sampling) -> bool:
        numbers = (
            sampling.temperature,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            sampling.repetition_penalty,
            *(bias for _, bias in sampling.logit_bias),
        )
        counts = (sampling.top_k, sampling.seed, sampling.choice, sampling.min_tokens)
        tops = (sampling.logprobs or 0, sampling.prompt_logprobs or 0)
        return (
            all(map(math.isfinite, numbers))
            and all(0 <= count < 2**63 for count in counts)
            and all(0 <= top <= self.vocab_size for top in tops)
            and sampling.temperature >= 0
            and sampling.repetition_penalty > 0
            and 0 <= sampling.top_p <= 1
            and 0 <= sampling.min_p <= 1
        )
