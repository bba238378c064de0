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

    def __init__(
        self, model: Model, block_size: int, blocks: int, slots: int = 0, draft: Model | None = None
    ) -> None:
        dtype, shape = model.cache_dtype, model.block_shape(block_size)
        width, own = block_bytes(model, block_size, draft) // dtype.itemsize, math.prod(shape)
        self.block_size = block_size
        self.memory = empty_shareable((blocks, width), dtype, model.device)
        """A row for each block. `blocks` and `draft_blocks` are views of it."""
        self.blocks = self.memory[:, :own].unflatten(1, shape)
        self.draft_blocks: Tensor | None = None
        if draft:
            shape = draft.block_shape(block_size)
            self.draft_blocks = self.memory[:, own : own + math.prod(shape)].unflatten(1, shape)
        self.slots = torch.empty(slots, width, dtype=dtype)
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
                    self.slots[slot].copy_(self.memory[block], non_blocking=True)
                for slot, block in command.restores:
                    self.memory[block].copy_(self.slots[slot], non_blocking=True)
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


def block_bytes(model: Model, block_size: int, draft: Model | None = None) -> int:
    """Of this rank's part of one block."""
    own, geometry = math.prod(model.block_shape(block_size)), model.config.geometry(block_size)
    if draft:
        geometry = geometry.with_draft(draft.config.geometry(block_size))
    return own * model.cache_dtype.itemsize + geometry.draft_cells * geometry.cell_bytes


def _pin(tensor: Tensor, owner: Cache) -> None:
    """In place, since torch's allocator of pinned memory rounds a size up to a power of two."""
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)))
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(tensor.data_ptr()))
