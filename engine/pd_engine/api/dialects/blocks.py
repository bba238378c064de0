"""An answer as a row of blocks, which is how both the Responses and the Messages API lay it out."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from pd_engine.api.events import (
    EndEvent,
    Event,
    ReasoningEvent,
    StartEvent,
    TextEvent,
    ToolCallEvent,
    UsageEvent,
)

BlockKind = Literal["reasoning", "text", "call"]

encode = msgspec.json.Encoder().encode


def named_event(event: dict[str, Any]) -> bytes:
    """A server-sent event that is named for its `type`."""
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


@dataclass(slots=True)
class Block:
    kind: BlockKind
    index: int
    name: str = ""
    """The function that a call names."""
    cut_short: bool = False
    """Whether the answer ran out of tokens, or failed, within this block."""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, this is its arguments."""
        return "".join(self.pieces)


class BlockEncoder(ABC):
    """An `Encoder` of one choice. In a stream, each block is closed before the next one opens."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._end = EndEvent("stop")

    def chunk(self, choice: int, events: list[Event]) -> bytes:
        data, blocks = b"", self._blocks
        for event in events:
            if isinstance(event, StartEvent):
                data += self._start(event)
                continue
            before = len(blocks)
            text = self._add(event)
            if len(blocks) > before:
                data += self._close(blocks[-2]) if before else b""
                data += self._open(blocks[-1])
            if text:
                data += self._delta(blocks[-1], text)
        return data

    def end_stream(self, usage: UsageEvent) -> bytes:
        return self._close(self._blocks[-1]) + self._finish(usage)

    def whole(self, choices: list[list[Event]], usage: UsageEvent) -> bytes:
        for event in choices[0]:
            self._add(event)
        return encode(self._whole(usage))

    def _add(self, event: Event) -> str:
        """Returns what the event added to the last block, which it may have begun."""
        if isinstance(event, TextEvent):
            return self._write("text", event.text)
        if isinstance(event, ReasoningEvent):
            return self._write("reasoning", event.text)
        if isinstance(event, ToolCallEvent):
            if event.name is not None:
                self._begin("call", event.name)
            return self._write("call", event.arguments)
        if isinstance(event, EndEvent):
            self._end = event
            # Clients look for text in an answer that has no call, so it gets some, however empty.
            if not self._blocks or (
                self._blocks[-1].kind == "reasoning" and event.reason == "stop"
            ):
                self._begin("text")
            self._blocks[-1].cut_short = event.reason == "length"
        return ""

    def _write(self, kind: BlockKind, text: str) -> str:
        if text:
            if not self._blocks or self._blocks[-1].kind != kind:
                self._begin(kind)
            self._blocks[-1].pieces.append(text)
        return text

    def _begin(self, kind: BlockKind, name: str = "") -> None:
        self._blocks.append(Block(kind, len(self._blocks), name))

    @abstractmethod
    def _start(self, start: StartEvent) -> bytes: ...

    @abstractmethod
    def _open(self, block: Block) -> bytes: ...

    @abstractmethod
    def _delta(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def _close(self, block: Block) -> bytes: ...

    @abstractmethod
    def _finish(self, usage: UsageEvent) -> bytes: ...

    @abstractmethod
    def _whole(self, usage: UsageEvent) -> msgspec.Struct: ...
