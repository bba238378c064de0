"""A rank's KV memory, laid out as `protocol.topology` says: device blocks, and host slots.

Who holds a block is the leader's business. Nothing here is ever cleared, so on a CPU a block costs
no memory until it is first written.
"""

import logging
import math
import weakref

import torch
from torch import Tensor

from pd_engine.models.model import Model
from pd_engine.protocol.commands import Copy, CopyEnded
from pd_engine.rank.device import wait_for
from pd_engine.transport.allocation import empty_shareable

log = logging.getLogger(__name__)


class Cache:
    def __init__(self, model: Model, block_size: int, blocks: int, slots: int = 0) -> None:
        block = model.block_shape(block_size)
        self.block_size = block_size
        self.blocks = empty_shareable((blocks, *block), model.dtype, model.device)
        self.slots = torch.empty(slots, *block, dtype=model.dtype)
        if slots and self.blocks.is_cuda:
            _pin(self.slots, self)

    def copy(self, command: Copy) -> CopyEnded:
        ok = True
        try:
            for block, slot in command.offloads:
                self.slots[slot].copy_(self.blocks[block], non_blocking=True)
            for slot, block in command.restores:
                self.blocks[block].copy_(self.slots[slot], non_blocking=True)
        except (RuntimeError, IndexError) as error:
            log.warning("A copy between the cache and host memory failed: %s", error)
            ok = False
        # Also after a failure: the reply is evidence that no copy can write any more.
        wait_for(self.blocks.device)
        return CopyEnded(command.number, ok)


def block_bytes(model: Model, block_size: int) -> int:
    """Of this rank's part of one block."""
    return math.prod(model.block_shape(block_size)) * model.dtype.itemsize


def _pin(tensor: Tensor, owner: Cache) -> None:
    """In place, since torch's allocator of pinned memory rounds a size up to a power of two."""
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)))
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(tensor.data_ptr()))
