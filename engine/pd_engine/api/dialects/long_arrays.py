"""Encodes an answer that has long arrays, without holding the GIL for long.

msgspec holds the GIL for a whole call, and writing an answer of 60 MB to fresh pages can take a third
of a second, in which no stream moves. `bytes.join` lets go of the GIL while it copies.
"""

from collections.abc import Iterable
from itertools import chain
from typing import TypeVar, cast

from msgspec import Raw, json

T = TypeVar("T")

_GAP = b"\0"
"""JSON escapes this byte, so it marks where an array belongs."""


class _Array:
    def __init__(self, items: Iterable[object]) -> None:
        self.inside = b",".join(map(json.encode, items))


def long_array(items: Iterable[T]) -> list[T]:
    """Encodes each item as it comes. The result stands for their list, but only to `encode`."""
    return cast(list[T], _Array(items))


def encode(answer: object) -> bytes:
    arrays: list[bytes] = []

    def leave_gap(array: _Array) -> Raw:
        arrays.append(array.inside)
        return Raw(b"[%b]" % _GAP)

    frame = json.encode(answer, enc_hook=leave_gap)
    if not arrays:
        return frame
    return b"".join(chain.from_iterable(zip(frame.split(_GAP), [*arrays, b""], strict=True)))
