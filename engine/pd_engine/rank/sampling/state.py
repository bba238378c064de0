"""What the sampling rank remembers of one sequence between its tokens."""

import copy
from array import array
from collections.abc import Iterable

from pd_engine.protocol.errors import Code, Failure, RequestError
from pd_engine.protocol.sampling import Logprobs, SequenceData
from pd_engine.rank.sampling.draw import draw_settings
from pd_engine.rank.sampling.grammar import Grammar, Grammars


class TokenValues:
    """A number for each of some tokens, in arrays, so that a step's cost is a copy and not a loop."""

    def __init__(self, pairs: Iterable[tuple[int, float]] = ()) -> None:
        self.tokens = array("q")
        self.values = array("f")
        self._places: dict[int, int] = {}
        for token, value in pairs:
            self.add(token, value)

    def __contains__(self, token: int) -> bool:
        return token in self._places

    def copy(self) -> "TokenValues":
        other = TokenValues()
        other.tokens, other.values, other._places = (
            self.tokens[:],
            self.values[:],
            dict(self._places),
        )
        return other

    def add(self, token: int, value: float) -> None:
        if token in self._places:
            self.values[self._places[token]] += value
        else:
            self._places[token] = len(self.tokens)
            self.tokens.append(token)
            self.values.append(value)


class SamplingState:
    def __init__(self, data: SequenceData, grammars: Grammars) -> None:
        self.sampling = sampling = data.sampling
        self.prompt_length = len(data.prompt)
        self.generated = 0
        self.failure: Failure | None = None
        self.prompt_logprobs: list[Logprobs] = []
        self.offsets = TokenValues(sampling.logit_bias)
        """Added to the logits: the bias, less the presence and frequency penalties."""
        self.repeats = TokenValues()
        """The tokens under the repetition penalty, which counts the prompt's too."""
        self.draw_settings = draw_settings(sampling)
        self._penalized = bool(
            sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.repetition_penalty != 1
        )
        self.adjusts_logits = bool(
            self._penalized
            or sampling.logit_bias
            or sampling.min_tokens
            or sampling.grammar is not None
        )
        self._seen: set[int] = set()
        self._grammar: Grammar | None = None

        if sampling.repetition_penalty != 1:
            penalty = sampling.repetition_penalty
            self.repeats = TokenValues((token, penalty) for token in set(data.prompt))
        if sampling.grammar is not None:
            try:
                self._grammar = grammars.start(sampling.grammar)
            except RequestError as error:
                self.failure = error.failure
        for token in data.generated:
            self.accept(token)

    def accept(self, token: int) -> None:
        self.generated += 1
        if self._penalized:
            self._penalize(token)
        if self._grammar:
            self._grammar.advance(token)

    def after(self, token: int) -> "SamplingState":
        """A copy that has accepted `token`. This state stays as it is."""
        other = copy.copy(self)
        if self._penalized:
            other.offsets, other.repeats = self.offsets.copy(), self.repeats.copy()
            other._seen = set(self._seen)
        other._grammar = self._grammar and self._grammar.copy()
        other.accept(token)
        return other

    def allowed(self) -> bytes | None:
        """The grammar's mask for the next token, if there is a grammar and it still works."""
        if self._grammar and not self.failure:
            try:
                return self._grammar.allowed()
            except RequestError as error:
                self.failure = error.failure
        return None

    def fail(self, message: str) -> None:
        self.failure = self.failure or Failure(Code.INTERNAL_ERROR, message)

    def _penalize(self, token: int) -> None:
        sampling = self.sampling
        if sampling.presence_penalty or sampling.frequency_penalty:
            presence = 0 if token in self._seen else sampling.presence_penalty
            self.offsets.add(token, -presence - sampling.frequency_penalty)
            self._seen.add(token)
        if sampling.repetition_penalty != 1 and token not in self.repeats:
            self.repeats.add(token, sampling.repetition_penalty)
