"""A rank's KV memory, laid out as `protocol.topology` says: device blocks, and host slots.

Who holds a block is the leader's business. Nothing here is ever cleared, so on a CPU a block costs
no memory until it is first written.
"""

import logging
import math
import weakref
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from pd_engine.kernels.streams import DeviceEvent, record_event
from pd_engine.models.model import Model
from pd_engine.protocol.commands import Copy, CopyEnded
from pd_engine.transport.allocation import empty_shareable

log = logging.getLogger(__name__)


class _RunningCopy(NamedTuple):
    report: CopyEnded
    blocks: set[int]
    end: DeviceEvent


class Cache:
    """Copies to and from the host run on a stream of their own, beside the steps.

    The leader copies only blocks that no running step uses, so a copy waits for no step. A later
    step waits for a copy only if it takes over one of that copy's blocks.
    """

    def __init__(self, model: Model, block_size: int, blocks: int, slots: int = 0) -> None:
        block = model.block_shape(block_size)
        self.block_size = block_size
        self.blocks = empty_shareable((blocks, *block), model.cache_dtype, model.device)
        self.slots = torch.empty(slots, *block, dtype=model.cache_dtype)
        self._copies: deque[_RunningCopy] = deque()
        self._copy_stream: AbstractContextManager[object] = nullcontext()
        if slots and self.blocks.is_cuda:
            _pin(self.slots, self)
            self._copy_stream = torch.cuda.stream(torch.cuda.Stream(model.device))

    @property
    def copying(self) -> DeviceEvent | None:
        """The end of the copy that `finish_copy` would wait for, if there is one."""
        return self._copies[0].end if self._copies else None

    def start_copy(self, command: Copy) -> None:
        ok = True
        with self._copy_stream:
            try:
                for block, slot in command.offloads:
                    self.slots[slot].copy_(self.blocks[block], non_blocking=True)
                for slot, block in command.restores:
                    self.blocks[block].copy_(self.slots[slot], non_blocking=True)
            except (RuntimeError, IndexError) as error:
                log.warning("A copy between the cache and host memory failed: %s", error)
                ok = False
            # A failed copy is waited for too, since its report means that nothing more can land.
            end = record_event(self.blocks.device)
        blocks = {block for block, _ in command.offloads} | {block for _, block in command.restores}
        self._copies.append(_RunningCopy(CopyEnded(command.number, ok), blocks, end))

    def finish_copy(self) -> CopyEnded:
        """Waits for the oldest copy."""
        copy = self._copies.popleft()
        copy.end.synchronize()
        return copy.report

    def wait_for_copies(self, blocks: list[int]) -> None:
        """Holds back the next step on the device, until no copy uses any of these blocks."""
        for copy in self._copies:
            if not copy.blocks.isdisjoint(blocks):
                copy.end.wait()


def block_bytes(model: Model, block_size: int) -> int:
    """Of this rank's part of one block."""
    return math.prod(model.block_shape(block_size)) * model.cache_dtype.itemsize


def _pin(tensor: Tensor, owner: Cache) -> None:
    """In place, since torch's allocator of pinned memory rounds a size up to a power of two."""
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)))
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(tensor.data_ptr()))
