"""A cache on a GPU. NIXL reaches it directly; sockets and checksums go through host buffers."""

from collections.abc import Callable, Sequence

import torch

from pd_engine.transport.buffer import ByteRange


class DeviceBuffer:
    def __init__(self, data: torch.Tensor) -> None:
        self._bytes = data
        self._runtime = torch.get_device_module(data.device)
        # On the steps' stream, a copy would wait for every step that is queued.
        self._stream = self._runtime.Stream(data.device.index)
        self.address = data.data_ptr()
        self.size = data.numel()
        self.gpu: int | None = data.device.index

    def attach_thread(self) -> None:
        self._runtime.set_device(self._bytes.device)

    def view(self, ranges: Sequence[ByteRange]) -> list[memoryview]:
        with self._runtime.stream(self._stream):
            gathered = torch.cat(self._parts(ranges)).cpu()
        return [part.numpy().data for part in gathered.split([span.length for span in ranges])]

    def fill(
        self, ranges: Sequence[ByteRange], receive: Callable[[list[memoryview]], None]
    ) -> None:
        lengths = [span.length for span in ranges]
        staged = torch.empty(sum(lengths), dtype=torch.uint8, device="cpu")
        receive([part.numpy().data for part in staged.split(lengths)])
        # Inference mode is per thread, and the cache may have been made under it.
        with torch.inference_mode(), self._runtime.stream(self._stream):
            try:
                arrived = staged.to(self._bytes.device).split(lengths)
                for part, data in zip(self._parts(ranges), arrived, strict=True):
                    part.copy_(data)
            finally:
                if self._bytes.is_cuda:
                    self._stream.synchronize()

    def _parts(self, ranges: Sequence[ByteRange]) -> list[torch.Tensor]:
        return [self._bytes[offset : offset + length] for offset, length in ranges]
