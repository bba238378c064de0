"""What a program sees of a link. All of it happens on the asyncio loop that opened the link."""

from typing import Protocol, TypeVar

import msgspec

M_contra = TypeVar("M_contra", contravariant=True)


class Peer(Protocol):
    """One end of one session. A new session is a new `Peer`."""

    @property
    def id(self) -> int:
        """Unique within this process."""

    def send(self, message: msgspec.Struct) -> None:
        """Never blocks, raises or calls the handler. After the session's end it does nothing."""

    def close(self, reason: str) -> None:
        """Ends the session, after trying to deliver what was sent. `closed` is called later."""

    def ignore_silence(self, ignore: bool) -> None:
        """While this is on, only a lost message or a disconnect ends the session at this end."""


class Handler(Protocol[M_contra]):
    """For each session: `opened`, its messages in order and without gaps, then `closed` once."""

    def opened(self, peer: Peer) -> None: ...

    def received(self, peer: Peer, message: M_contra) -> None: ...

    def malformed(self, peer: Peer, payload: bytes, error: str) -> None:
        """Replaces `received` for valid MessagePack that is no known message. The session goes on."""

    def closed(self, peer: Peer, reason: str) -> None: ...
