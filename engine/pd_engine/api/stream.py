"""Submits a request's choices to the coordinator, and delivers their events until all have ended."""

import asyncio
from collections.abc import Callable

from pd_engine.api.answer_memory import TEXT_COPIES, AnswerMemory, Holding
from pd_engine.api.choice_output import ChoiceOutput
from pd_engine.api.events import Event, ReasoningEvent, TextEvent, ToolCallEvent, UsageEvent
from pd_engine.api.interface import CoordinatorInterface
from pd_engine.api.prepare import PreparedRequest
from pd_engine.protocol.errors import Code, Failure, RequestError
from pd_engine.protocol.request import Ending
from pd_engine.protocol.sampling import Sample

Update = tuple[int, list[Event]]
"""A choice's index, and the events that one of its tokens gave."""
Consumer = Callable[[int, list[Event]], None]


def _text_length(event: Event) -> int:
    if isinstance(event, (TextEvent, ReasoningEvent)):
        return len(event.text)
    return len(event.arguments) if isinstance(event, ToolCallEvent) else 0


class Superseded(Exception):
    """A rollout replaced the model before the client saw a token, so the request may start again."""


class EventStream:
    """Entering it submits the choices, and leaving it cancels those that are still running.

    Events are queued for the request's task at first. Waking that task for every token would be
    costly, so it then names a consumer, which is called as each token arrives.
    """

    def __init__(
        self, request: PreparedRequest, coordinator: CoordinatorInterface, memory: AnswerMemory
    ) -> None:
        self._holding = Holding(memory, self.fail)
        self._queued_bytes = self._taken_bytes = 0
        self._request = request
        self._coordinator = coordinator
        self._outputs = [ChoiceOutput(request, choice) for choice in request.choices]
        self._running = len(self._outputs)
        self._consumer: Consumer | None = None
        self._queue: list[Update] = []
        self._error: Exception | None = None
        self._started = False
        self._changed = asyncio.Event()

    def __enter__(self) -> "EventStream":
        # A request keeps its body while it runs, both parsed and in its encoder.
        body_bytes = self._request.choices[0].caller.body_bytes
        self._holding.add(self._request.size.start + 2 * body_bytes)
        for output in self._outputs:
            if not self._error:
                self._coordinator.submit(output.choice, _ChoiceSink(self, output))
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
        self._holding.release()
        self._error = None  # Its traceback refers back to this object.

    def cancel(self) -> None:
        self._consumer = None
        # The last go first, or each cancellation would make room for the next choice to start.
        for choice in reversed(self._request.choices):
            self._coordinator.cancel(choice)

    async def take(self) -> list[Update]:
        """Waits for queued events. At the end it returns none, or raises the first error."""
        if self._request.output.stream and not self._error:
            self._holding.add(-self._taken_bytes)  # The last ones have been sent.
        while self._running and not (self._queue or self._error):
            self._changed.clear()
            await self._changed.wait()
        if self._error and not self._queue:
            raise self._error
        updates, self._queue = self._queue, []
        self._taken_bytes, self._queued_bytes = self._queued_bytes, 0
        return updates

    def forward_to(self, consumer: Consumer) -> None:
        """Does nothing while events are queued, because those must be delivered first."""
        if not self._queue:
            self._consumer = consumer

    def usage(self) -> UsageEvent:
        """Counts each prompt once, however many choices it has."""
        one_per_prompt = self._outputs[:: self._request.n]
        return UsageEvent(
            sum(len(output.choice.prompt) for output in one_per_prompt),
            sum(output.cached_tokens for output in one_per_prompt),
            sum(output.generated_tokens for output in self._outputs),
            sum(output.reasoning_tokens for output in self._outputs),
            sum(output.accepted_tokens for output in self._outputs),
            sum(output.rejected_tokens for output in self._outputs),
        )

    # What the choices' sinks call.

    def add(self, output: ChoiceOutput, events: list[Event], may_forward: bool) -> None:
        if self._error:
            return
        if not (self._consumer and may_forward and self._request.output.stream):
            size = self._request.size.token + TEXT_COPIES * sum(map(_text_length, events))
            self._holding.add(size)
            self._queued_bytes += size
        if self._consumer and may_forward:
            self._consumer(output.choice.index, events)
        else:
            self._consumer = None
            self._started = True
            self._queue.append((output.choice.index, events))
            self._changed.set()
        if output.finished:
            self._running -= 1
            if self._running:
                # The coordinator knows nothing of stop strings, and would go on with this choice.
                asyncio.get_running_loop().call_soon(self._coordinator.cancel, output.choice)
            else:
                self._changed.set()

    def supersede(self) -> None:
        if self._started and self._request.output.stream:
            self.fail(
                RequestError(Code.NO_CAPACITY, "the model was replaced while this request ran")
            )
        else:
            self.fail(Superseded())

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._changed.set()


class _ChoiceSink:
    """The `TokenSink` of one choice. A bug here must fail this request, not the calling coordinator."""

    def __init__(self, stream: EventStream, output: ChoiceOutput) -> None:
        self._stream = stream
        self._output = output

    def token(self, sample: Sample, cached_tokens: int) -> None:
        output = self._output
        if output.finished:
            return
        try:
            # A prompt's logprobs go to the task, which encodes them in a thread.
            may_forward = not sample.prompt_logprobs
            self._stream.add(output, output.token(sample, cached_tokens), may_forward)
        except Exception as error:
            self._stream.fail(error)

    def end(self, ending: Ending) -> None:
        if self._output.finished:
            return
        if isinstance(ending, Failure):
            self._stream.fail(RequestError(ending.code, ending.message, ending.param))
        elif ending == "superseded":
            self._stream.supersede()
        else:
            try:
                self._stream.add(self._output, self._output.end(ending), may_forward=True)
            except Exception as error:
                self._stream.fail(error)
