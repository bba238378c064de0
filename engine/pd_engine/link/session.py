"""The rule of a session: it delivers every message in order, or it ends.

Frames that carry data are numbered, and heartbeats repeat the latest number, so even the loss of the
last message is noticed. A gap, a `CLOSE` frame or a long silence ends the session, and nothing is
ever sent again. This is a pure core, which is told the time and does not look inside messages.
"""

from enum import IntEnum
from typing import Generic, TypeVar

import msgspec

Body = TypeVar("Body")


class FrameKind(IntEnum):
    OPEN = 1
    """Each side's first frame. Nothing else starts a session, so an ended one cannot come back."""
    HEARTBEAT = 2
    PIECE = 3
    """Part of a message that the next frame continues."""
    MESSAGE = 4
    """A whole message, or its last piece."""
    CLOSE = 5


class Frame(msgspec.Struct, Generic[Body], frozen=True):
    kind: FrameKind
    sequence: int
    body: Body | None = None
    reason: str = ""
    """Only a `CLOSE` frame has one."""


def heartbeat_seconds(peer_seconds: float) -> float:
    """Capped, so that a peer with a shorter timeout than ours still hears from us in time."""
    return min(peer_seconds / 6, 0.5)


class Session(Generic[Body]):
    """One end. Once `ended` is set, send the peer `close_frame()` and drop the session."""

    __slots__ = (
        "_heard",
        "_peer_seconds",
        "_received",
        "_sent",
        "_ticked",
        "ended",
        "ignores_silence",
    )

    def __init__(self, peer_seconds: float, now: float) -> None:
        self._peer_seconds = peer_seconds
        self._sent = self._received = 0
        self._heard = self._ticked = now
        self.ignores_silence = False
        """While this is set, the peer's silence does not end the session."""
        self.ended: str | None = None
        """Why the session ended. Only the first reason is kept."""

    def send(self, body: Body, kind: FrameKind = FrameKind.MESSAGE) -> Frame[Body]:
        self._sent += 1
        return Frame(kind, self._sent, body)

    def receive(self, frame: Frame[Body], now: float) -> Body | None:
        """Returns the frame's body, if it has one that may be acted on."""
        if self.ended is not None:
            return None
        self._heard = now
        if frame.kind is FrameKind.CLOSE:
            self.end(f"the peer ended the session: {frame.reason}")
            return None
        expected = self._received + (frame.body is not None)
        if frame.sequence != expected:
            self.end(f"a message was lost: expected number {expected}, got {frame.sequence}")
            return None
        self._received = expected
        return frame.body

    def tick(self, now: float) -> Frame[Body] | None:
        """Call every `heartbeat_seconds`. Returns the heartbeat to send, unless the session is over."""
        # If this process was itself paused, the peer's frames may be waiting unread.
        was_paused = now - self._ticked > self._peer_seconds / 2
        self._ticked = now
        if was_paused or self.ignores_silence:
            self._heard = now
        elif now - self._heard >= self._peer_seconds:
            self.end(f"silent for {self._peer_seconds:g} s")
        return self.heartbeat() if self.ended is None else None

    def heartbeat(self) -> Frame[Body]:
        return Frame(FrameKind.HEARTBEAT, self._sent)

    def end(self, reason: str) -> None:
        if self.ended is None:
            self.ended = reason

    def close_frame(self) -> Frame[Body]:
        assert self.ended is not None
        return Frame(FrameKind.CLOSE, self._sent, reason=self.ended)
