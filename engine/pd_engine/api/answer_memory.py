"""Bounds the memory of answers: of each one, and of all the large ones together.

What an answer is certain to need is checked before any work. The rest depends on when the model
stops, so it is counted as the tokens come. A stream gives its tokens' part back as it sends them.
"""

from collections.abc import Callable
from typing import NamedTuple

from pd_engine.api.errors import too_large
from pd_engine.api.http import limits
from pd_engine.api.request import GenerationRequest, Prompt
from pd_engine.api.text.tokenizer import Tokenizer
from pd_engine.protocol.errors import Code, RequestError

# What these take at the peak, as events, as the objects that an encoder makes, and as JSON.
_TOKEN_BYTES = 256
_LOGPROB_BYTES = 256
_PROMPT_ID_BYTES = 16
TEXT_COPIES = 4


class AnswerSize(NamedTuple):
    start: int
    """The bytes of what the choices repeat of their prompts."""
    token: int
    """The bytes for each generated token, apart from its text."""


def logprobs_bytes(top: int | None) -> int:
    """A token's own log-probability counts as two entries, with the lists that hold it."""
    return 0 if top is None else (top + 2) * _LOGPROB_BYTES


def text_bytes(prompt: Prompt, tokenizer: Tokenizer) -> int:
    """The size of a prompt's text. A token can stand for hundreds of characters."""
    if isinstance(prompt, str):
        return len(prompt.encode())
    return sum(map(len, map(tokenizer.bytes_of, prompt)))


def answer_size(
    request: GenerationRequest, prompt_tokens: int, echoed_bytes: int, certain_tokens: int
) -> AnswerSize:
    """The counts are sums over the prompts. Raises `RequestError` if the answer cannot fit."""
    ids = _PROMPT_ID_BYTES * request.output.token_ids
    start = prompt_tokens * (logprobs_bytes(request.prompt_logprobs) + ids)
    size = AnswerSize(
        request.n * (start + TEXT_COPIES * echoed_bytes),
        _TOKEN_BYTES + logprobs_bytes(request.logprobs),
    )
    if size.start > limits.ANSWER_BYTES:
        remedy = "ask for fewer prompts, choices or logprobs, or leave the prompt out of the answer"
        raise _too_large(f"would take {size.start // limits.MIB} MiB of memory", remedy)
    whole = size.start + request.n * certain_tokens * size.token
    if whole > limits.ANSWER_BYTES and not request.output.stream:
        remedy = "stream it, or ask for fewer choices, tokens or logprobs"
        raise _too_large(f"would take {whole // limits.MIB} MiB of memory", remedy)
    return size


def _too_large(what: str, remedy: str) -> RequestError:
    limit = limits.ANSWER_BYTES // limits.MIB
    return too_large(None, f"the answer {what}, and the limit is {limit} MiB; {remedy}")


class Holding:
    """The memory that one answer has. `fail` is called if it must make way for a smaller one."""

    __slots__ = ("_memory", "bytes", "fail")

    def __init__(self, memory: "AnswerMemory", fail: Callable[[Exception], None]) -> None:
        self.bytes = 0
        self.fail = fail
        self._memory = memory

    def add(self, more: int) -> None:
        """Raises `RequestError` if this answer must end. `more` may be negative."""
        self.bytes += more
        if self.bytes > limits.ANSWER_BYTES:
            remedy = "stream it and read it as it comes, or ask for fewer choices or logprobs"
            raise _too_large("has outgrown its memory", remedy)
        if more < 0 or self.bytes > limits.SMALL_ANSWER_BYTES:
            self._memory.update(self)

    def release(self) -> None:
        self.add(-self.bytes)
        self.fail = lambda _: None  # The old one refers to the owner, which makes a cycle.


class AnswerMemory:
    """When the large answers outgrow their limit, the largest ends, so none can crowd out a smaller."""

    def __init__(self) -> None:
        self._large: dict[Holding, int] = {}
        self._total = 0

    def update(self, holding: Holding) -> None:
        self._forget(holding)
        if holding.bytes > limits.SMALL_ANSWER_BYTES:
            self._large[holding] = holding.bytes
            self._total += holding.bytes
        while self._total > limits.ALL_ANSWERS_BYTES:
            # Of equal ones this is the last to have grown, and so a newcomer if there is one.
            largest = max(reversed(self._large), key=self._large.__getitem__)
            self._forget(largest)
            message = "too many large answers are being written at once; try again later"
            error = RequestError(Code.OVERLOADED, message)
            if largest is holding:
                raise error
            largest.fail(error)

    def _forget(self, holding: Holding) -> None:
        self._total -= self._large.pop(holding, 0)
