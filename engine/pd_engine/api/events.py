"""An answer as a stream of typed events, which is all that a dialect's encoder sees of it.

Each generated token gives one list of events for its choice, in the order in which the classes
stand here, except that text and calls come in the order in which the model wrote them. The list is
empty if the token adds nothing yet, as when it is half of a character.
"""

from typing import Literal

from msgspec import Struct

from pd_engine.protocol.sampling import Logprobs

EndReason = Literal["stop", "length", "tool_calls"]


class StartEvent(Struct, gc=False):
    """The first event of a choice."""

    prompt: list[int]
    logprobs: list[Logprobs] | None
    """One for each token of the prompt but the first, if they were asked for."""
    cached_tokens: int = 0


class TokenEvent(Struct, gc=False):
    """A generated token, if the request asked for logprobs or token ids."""

    token: int
    logprobs: Logprobs | None
    offset: int
    """Where the token's text begins in the answer. That text may come in a later event."""


class ReasoningEvent(Struct, gc=False):
    """More of the model's thinking. All of it comes before a choice's text and calls."""

    text: str


class TextEvent(Struct, gc=False):
    text: str


class ToolCallEvent(Struct, gc=False):
    """The beginning of a tool call, or more of its arguments. The dialect gives each call an id."""

    index: int
    """Counts the calls of one choice, from 0."""
    name: str | None
    """Set in a call's first event only."""
    arguments: str


class UsageEvent(Struct, gc=False):
    """Among a choice's events, its counts so far. At the end, those of the whole request."""

    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    reasoning_tokens: int = 0
    """How many of the generated tokens were reasoning, including the marks around it."""
    accepted_tokens: int = 0
    rejected_tokens: int = 0
    """Of those that speculation proposed. Only the accepted ones are among the generated."""


class EndEvent(Struct, gc=False):
    """The last event of a choice."""

    reason: EndReason
    stop: str | None = None
    """The stop string that ended the answer, if one did."""


Event = StartEvent | TokenEvent | ReasoningEvent | TextEvent | ToolCallEvent | UsageEvent | EndEvent


def has_prompt_logprobs(events: list[Event]) -> bool:
    """Such events must be encoded in a thread, because the work grows with the prompt."""
    return any(isinstance(event, StartEvent) and event.logprobs for event in events)
