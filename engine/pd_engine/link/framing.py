"""A frame as bytes: its kind, its sequence number, then its body or its reason."""

import struct

from pd_engine.link.session import Frame, FrameKind

PIECE_BYTES = 32 * 1024
"""Messages are cut into pieces, so that a large one on a slow link is not mistaken for silence."""
MAX_MESSAGE_BYTES = 256 * 1024 * 1024

_HEADER = struct.Struct("!BQ")
_MAX_REASON_BYTES = 1024
_KINDS = {kind.value: kind for kind in FrameKind}

OPENING = _HEADER.pack(FrameKind.OPEN, 0)


def pack(frame: Frame[bytes]) -> bytes:
    rest = frame.body or frame.reason.encode(errors="replace")[:_MAX_REASON_BYTES]
    return _HEADER.pack(frame.kind, frame.sequence) + rest


def unpack(data: bytes) -> Frame[bytes] | None:
    """None if the bytes are not a frame."""
    if len(data) < _HEADER.size:
        return None
    code, sequence = _HEADER.unpack_from(data)
    kind, rest = _KINDS.get(code), data[_HEADER.size :]
    if kind is FrameKind.MESSAGE or kind is FrameKind.PIECE:
        return Frame(kind, sequence, rest) if rest else None
    if kind is FrameKind.CLOSE:
        return Frame(kind, sequence, reason=rest[:_MAX_REASON_BYTES].decode(errors="replace"))
    return None if kind is None or rest else Frame(kind, sequence)
