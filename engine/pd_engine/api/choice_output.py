"""Turns one choice's tokens into events, in the same way for streamed and whole answers."""

from pd_engine.api.events import (
    EndEvent,
    EndReason,
    Event,
    ReasoningEvent,
    StartEvent,
    TextEvent,
    TokenEvent,
    UsageEvent,
)
from pd_engine.api.prepare import PreparedRequest
from pd_engine.api.text.reasoning import ReasoningParser
from pd_engine.api.text.stops import StopScanner
from pd_engine.api.text.tokenizer import Detokenizer
from pd_engine.api.text.tool_calls import ToolCallParser
from pd_engine.protocol.request import EngineRequest
from pd_engine.protocol.sampling import FinishReason, Sample


class ChoiceOutput:
    """Passes each token through the detokenizer, and then looks for reasoning, stops and calls."""

    def __init__(self, request: PreparedRequest, choice: EngineRequest) -> None:
        self.choice = choice
        self.generated_tokens = 0
        self.reasoning_tokens = 0
        self.accepted_tokens = self.rejected_tokens = 0
        self.cached_tokens = 0
        self.finished = False
        output = self._output = request.output
        self._sampling = choice.sampling
        self._reports_tokens = output.token_ids or choice.sampling.logprobs is not None
        self._detokenizer = Detokenizer(request.tokenizer, request.hidden_tokens)
        self._stops = StopScanner(output.stop, keep=output.include_stop) if output.stop else None
        expected = request.constraint.expected_calls
        self._calls = ToolCallParser(expected) if expected else None
        reasoning = request.constraint.expected_reasoning
        self._reasoning = ReasoningParser(reasoning) if reasoning else None
        self._reasoning_as_text = reasoning is not None and reasoning.as_text
        self._offset = 0

    def token(self, sample: Sample, cached_tokens: int) -> list[Event]:
        events: list[Event] = [] if self.generated_tokens else [self._start(sample, cached_tokens)]
        self.generated_tokens += 1
        self.accepted_tokens += sample.accepted
        self.rejected_tokens += sample.rejected
        self.cached_tokens = cached_tokens
        if self._reports_tokens:
            events.append(TokenEvent(sample.token, sample.logprobs, self._offset))
        finish = self._sampling.finish_reason(sample.token, self.generated_tokens)
        hidden = finish == "stop" and not self._output.include_stop
        return self._add_text(
            events, "" if hidden else self._detokenizer.feed(sample.token), finish
        )

    def end(self, finish: FinishReason) -> list[Event]:
        """Ends a choice whose last token did not end it."""
        events: list[Event] = (
            [] if self.generated_tokens else [StartEvent(self.choice.prompt, None)]
        )
        return self._add_text(events, "", finish)

    def _start(self, sample: Sample, cached_tokens: int) -> StartEvent:
        wanted = self._sampling.prompt_logprobs is not None
        logprobs = (sample.prompt_logprobs or []) if wanted else None
        return StartEvent(self.choice.prompt, logprobs, cached_tokens)

    def _add_text(self, events: list[Event], text: str, finish: EndReason | None) -> list[Event]:
        if finish:
            text += self._detokenizer.flush()
        self._offset += len(text)
        stops, reasoning = self._stops, self._reasoning
        # Stop strings apply to whatever the client sees as the answer's text.
        if stops and self._reasoning_as_text:
            text, finish = self._cut_at_stop(stops, text, finish)
        if reasoning:
            text = self._without_reasoning(reasoning, events, text, last=finish is not None)
        if stops and not self._reasoning_as_text:
            text, finish = self._cut_at_stop(stops, text, finish)
        if self._calls:
            cut_in_a_call = False
            if stops and stops.matched:
                events += self._calls.feed(text, last=False)
                text, cut_in_a_call = "", self._calls.is_in_arguments
            events += self._calls.feed(text, last=finish is not None)
            if finish == "stop" and self._calls.count and not cut_in_a_call:
                finish = "tool_calls"
        elif text:
            events.append(TextEvent(text))
        if self._output.running_usage:
            counts = self.cached_tokens, self.generated_tokens, self.reasoning_tokens
            proposed = self.accepted_tokens, self.rejected_tokens
            events.append(UsageEvent(len(self.choice.prompt), *counts, *proposed))
        if finish:
            self.finished = True
            events.append(EndEvent(finish, stops.matched if stops else None))
        return events

    def _cut_at_stop(
        self, stops: StopScanner, text: str, finish: EndReason | None
    ) -> tuple[str, EndReason | None]:
        text, stopped = stops.feed(text, may_stop=self.generated_tokens > self._sampling.min_tokens)
        if stopped:
            return text, "stop"
        return text + stops.flush() if finish else text, finish

    def _without_reasoning(
        self, parser: ReasoningParser, events: list[Event], text: str, *, last: bool
    ) -> str:
        had_ended = parser.has_ended
        thought, text = parser.feed(text, last=last)
        if parser.has_begun and not had_ended:
            self.reasoning_tokens = self.generated_tokens
        if thought:
            events.append(
                TextEvent(thought) if self._reasoning_as_text else ReasoningEvent(thought)
            )
        return text
