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
        """Ends the session, after trying to deliver what was sent. `closed` follows, later."""

    def ignore_silence(self, ignore: bool) -> None:
        """While patient, this end takes only a gap or a disconnect for the end, not silence."""


class Handler(Protocol[M_contra]):
    """For each session: `opened`, its messages in order and without gaps, then `closed` once."""

    def opened(self, peer: Peer) -> None: ...

    def received(self, peer: Peer, message: M_contra) -> None: ...

    def malformed(self, peer: Peer, payload: bytes, error: str) -> None:
        """In place of `received`, for MessagePack that is not a message. The session goes on."""

    def closed(self, peer: Peer, reason: str) -> None: ...
