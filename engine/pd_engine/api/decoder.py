"""One order's tokens, turned into pieces of text. Streamed and whole answers share this routine."""

from typing import Protocol

import msgspec

from pd_engine.api.prepare import Job
from pd_engine.api.text.stops import StopScanner
from pd_engine.api.text.tokenizer import Detokenizer
from pd_engine.protocol.errors import Failure
from pd_engine.protocol.request import Ending, EngineRequest
from pd_engine.protocol.sampling import FinishReason, Sample


class Piece(msgspec.Struct, gc=False):
    """What one token adds to a choice."""

    index: int
    sample: Sample | None
    """None if the choice was ended between tokens."""
    text: str
    offset: int
    """Where the token's own text begins in the answer. `text` may lag, behind a possible stop."""
    generated: int
    cached_tokens: int
    finish: FinishReason | None

    @property
    def first(self) -> bool:
        return self.generated == (self.sample is not None)

    @property
    def scores_prompt(self) -> bool:
        """A whole prompt's logprobs take too long to lay out on the loop."""
        return bool(self.sample and self.sample.prompt_logprobs)


class Receiver(Protocol):
    def add(self, piece: Piece) -> None: ...

    def fail(self, failure: Failure) -> None: ...

    def supersede(self) -> None: ...


class Choice:
    """The coordinator's `TokenSink` for one order."""

    def __init__(self, job: Job, order: EngineRequest, receiver: Receiver) -> None:
        self.order = order
        self.generated = 0
        self.cached_tokens = 0
        self._receiver = receiver
        self._keep_stop = job.body.include_stop_str_in_output
        self._detokenizer = Detokenizer(job.vocabulary, job.hidden)
        self._stops = StopScanner(job.body.stop, keep=self._keep_stop) if job.body.stop else None
        self._offset = 0
        self._finished = False

    def token(self, sample: Sample, cached_tokens: int) -> None:
        if self._finished:
            return
        self.generated += 1
        self.cached_tokens = cached_tokens
        finish = self.order.sampling.finish_reason(sample.token, self.generated)
        silent = finish == "stop" and not self._keep_stop
        self._add(sample, "" if silent else self._detokenizer.feed(sample.token), finish)

    def end(self, ending: Ending) -> None:
        if self._finished:
            return
        if isinstance(ending, Failure):
            self._receiver.fail(ending)
        elif ending == "superseded":
            self._receiver.supersede()
        else:
            self._add(None, "", ending)

    def _add(self, sample: Sample | None, text: str, finish: FinishReason | None) -> None:
        if finish:
            text += self._detokenizer.flush()
        offset = self._offset
        self._offset += len(text)
        if self._stops:
            armed = self.generated > self.order.sampling.min_tokens
            text, stopped = self._stops.feed(text, armed=armed)
            if stopped:
                finish = "stop"
            elif finish:
                text += self._stops.flush()
        self._finished = finish is not None
        self._receiver.add(
            Piece(
                self.order.index, sample, text, offset, self.generated, self.cached_tokens, finish
            )
        )
