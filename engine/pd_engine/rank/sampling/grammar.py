"""Grammars, by llguidance: which tokens may come next.

llguidance bounds its own work for a grammar and for each mask, and reports an error past the bound.
So a grammar that is too costly fails its own sequence, like one that is invalid.
"""

import logging
from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from pd_engine.protocol.errors import Code, RequestError

log = logging.getLogger(__name__)


class Grammar:
    """One sequence's place in its grammar. Once that is complete, only an end token may follow."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def advance(self, token: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)

    def allowed(self) -> bytes:
        """One bit for each token, the lowest first."""
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().split())[:500]
            raise _refusal(f"The output format cannot be enforced: {reason}")
        return mask


class Grammars:
    """Compiles grammars for one tokenizer on a thread of their own. llguidance releases the GIL."""

    def __init__(self, tokenizer_json: bytes, vocab_size: int, end_tokens: list[int]) -> None:
        self._compiled: dict[str, Future[LLMatcher]] = {}
        self._thread = ThreadPoolExecutor(1, "grammars")
        self._tokenizer: LLTokenizer | None = None
        try:
            self._tokenizer = LLTokenizer(tokenizer_json.decode(), vocab_size, end_tokens or None)
        except (ValueError, TypeError, OverflowError) as error:
            log.warning("Structured output is off: llguidance refuses the tokenizer: %s", error)

    def compile(self, grammar: str) -> Future[LLMatcher]:
        if grammar not in self._compiled:
            self._compiled[grammar] = self._thread.submit(self._matcher, grammar)
        return self._compiled[grammar]

    def forget(self, grammar: str) -> None:
        del self._compiled[grammar]

    def start(self, grammar: str) -> Grammar:
        # An error that a future raised again and again would keep the frames of every step alive.
        if self._tokenizer is None:
            raise _refusal("This model's tokenizer does not support structured output")
        return Grammar(self.compile(grammar).result().deep_copy())

    def _matcher(self, grammar: str) -> LLMatcher:
        assert self._tokenizer is not None
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)


def _refusal(message: str) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, message, "response_format")
