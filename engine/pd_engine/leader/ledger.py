"""Records who holds each block of one tier of memory: the device's blocks, or the host's slots.

A holder is a sequence, a read or a copy. Reads and copies hold their blocks themselves, so a block
stays held after its request has ended for as long as anything can still write to it. A block that
nobody holds is cached if it was published under a hash, and is free otherwise.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from pd_engine.protocol.messages import BlockCounts


class Taken(NamedTuple):
    blocks: list[int]
    evicted: list[tuple[int, bytes]]
    """Those of `blocks` that were cached, least recently used first, each with its contents' hash."""


class Ledger:
    def __init__(self, total: int) -> None:
        self.total = total
        self.changed: set[bytes] = set()
        """The hashes that were published or evicted since `StatusReporter` last cleared this set."""
        self._free = list(reversed(range(total)))
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._references: dict[int, int] = {}
        self._quarantined: set[int] = set()
        self._holdings: dict[int, list[int]] = {}
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def counts(self) -> BlockCounts:
        free, cached, quarantined = len(self._free), len(self._cached), len(self._quarantined)
        held = len(self._references) - quarantined
        assert free + cached + held + quarantined == self.total
        return BlockCounts(self.total, free, cached, held, quarantined)

    def has(self, block_hash: bytes) -> bool:
        return block_hash in self._block_of

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest published prefix of `hashes`."""
        blocks = []
        for block_hash in hashes:
            block = self._block_of.get(block_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def available_beside(self, blocks: list[int]) -> int:
        """How many blocks would still be available once `blocks` were held."""
        return self.available - sum(block in self._cached for block in blocks)

    def take(self, holder: int, count: int) -> Taken:
        """Gives a holder blocks to write to: free ones first, then the least recently used."""
        assert count <= self.available
        taken = Taken([], [])
        for _ in range(count):
            if self._free:
                block = self._free.pop()
            else:
                block, _ = self._cached.popitem(last=False)
                taken.evicted.append((block, self._unpublish(block)))
            self._references[block] = 1
            taken.blocks.append(block)
        self._holdings.setdefault(holder, []).extend(taken.blocks)
        return taken

    def share(self, holder: int, blocks: list[int]) -> None:
        """Adds a holder to blocks that are held or cached."""
        for block in blocks:
            if block in self._references:
                self._references[block] += 1
            else:
                del self._cached[block]
                self._references[block] = 1
        self._holdings.setdefault(holder, []).extend(blocks)

    def quarantine(self, holder: int) -> None:
        """Counts a read's blocks as quarantined: its request has ended, but it may still write."""
        self._quarantined.update(self._holdings[holder])

    def release(self, holder: int) -> None:
        """Releases all of a holder's blocks, last first, so that a prefix is evicted from its end."""
        for block in reversed(self._holdings.pop(holder)):
            self._references[block] -= 1
            if self._references[block]:
                continue
            del self._references[block]
            self._quarantined.discard(block)
            if block in self._hash_of:
                self._cached[block] = None
            else:
                self._free.append(block)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offers a held block's verified contents for reuse, unless another block has the same."""
        assert block in self._references and block not in self._quarantined
        if block_hash not in self._block_of and block not in self._hash_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self.changed.add(block_hash)

    def withdraw(self, hashes: Iterable[bytes]) -> None:
        """Removes these hashes from the cache, and frees their blocks if nobody holds them."""
        for block_hash in hashes:
            block = self._block_of.get(block_hash)
            if block is not None:
                self._unpublish(block)
                if block in self._cached:
                    del self._cached[block]
                    self._free.append(block)

    def withdraw_all(self) -> None:
        self.withdraw(list(self._block_of))

    def _unpublish(self, block: int) -> bytes:
        block_hash = self._hash_of.pop(block)
        del self._block_of[block_hash]
        self.changed.add(block_hash)
        return block_hash
