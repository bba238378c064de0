"""A rank's cache as plain bytes, wherever they are."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class ByteRange(NamedTuple):
    offset: int
    length: int


class KvBuffer(Protocol):
    address: int
    size: int
    gpu: int | None

    def attach_thread(self) -> None:
        """A thread must call this before it passes the buffer's address to a library."""

    def view(self, ranges: Sequence[ByteRange]) -> list[memoryview]:
        """The bytes of each range, in host memory."""

    def fill(
        self, ranges: Sequence[ByteRange], receive: Callable[[list[memoryview]], None]
    ) -> None:
        """`receive` fills a buffer for each range. Nothing is written after this returns or raises."""


class HostBuffer:
    """A cache in host memory, which sockets read and write in place."""

    gpu: int | None = None

    def __init__(self, data: NDArray[np.uint8]) -> None:
        self._bytes = data.data
        self.address: int = data.ctypes.data
        self.size = data.nbytes

    def attach_thread(self) -> None:
        pass

    def view(self, ranges: Sequence[ByteRange]) -> list[memoryview]:
        return [self._bytes[offset : offset + length] for offset, length in ranges]

    def fill(
        self, ranges: Sequence[ByteRange], receive: Callable[[list[memoryview]], None]
    ) -> None:
        receive(self.view(ranges))
