"""A cache on a GPU. NIXL reaches it directly, while sockets and checksums go through host memory.

The copies here never wait for the compute stream, and need not: the leader has a block read or
overwritten only after every step that touches it has finished on the device. They allocate no GPU
memory, which the cache and the steps may have used up.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch

from pd_engine.transport.buffer import ByteRange


class DeviceBuffer:
    def __init__(self, data: torch.Tensor) -> None:
        self._bytes = data
        self._runtime = torch.get_device_module(data.device)
        # On the compute stream, a copy would wait for every step that is queued.
        self._stream = self._runtime.Stream(data.device.index)
        self.address = data.data_ptr()
        self.size = data.numel()
        self.gpu: int | None = data.device.index

    def attach_thread(self) -> None:
        """A new thread's device is GPU 0, where its first CUDA call would open another context."""
        self._runtime.set_device(self._bytes.device)

    def view(self, ranges: Sequence[ByteRange]) -> list[memoryview]:
        staged = self._staging(ranges)
        with self._copying():
            for part, (offset, length) in zip(staged, ranges, strict=True):
                part.copy_(self._bytes[offset : offset + length], non_blocking=True)
        return [part.numpy().data for part in staged]

    def fill(
        self, ranges: Sequence[ByteRange], receive: Callable[[list[memoryview]], None]
    ) -> None:
        staged = self._staging(ranges)
        receive([part.numpy().data for part in staged])
        with self._copying():
            for part, (offset, length) in zip(staged, ranges, strict=True):
                self._bytes[offset : offset + length].copy_(part, non_blocking=True)

    def _staging(self, ranges: Sequence[ByteRange]) -> Sequence[torch.Tensor]:
        """Host memory for each range. torch keeps pinned memory for reuse, so this is cheap."""
        self.attach_thread()
        lengths = [each.length for each in ranges]
        pinned = self._bytes.is_cuda
        whole = torch.empty(sum(lengths), dtype=torch.uint8, device="cpu", pin_memory=pinned)
        parts: Sequence[torch.Tensor] = whole.split(lengths)
        return parts

    @contextlib.contextmanager
    def _copying(self) -> Iterator[None]:
        """Leaves only once every copy has finished, even if one of them raised."""
        # Inference mode is per thread, and the cache may have been made under it.
        with torch.inference_mode(), self._runtime.stream(self._stream):
            try:
                yield
            finally:
                if self._bytes.is_cuda:
                    self._stream.synchronize()
