"""Finds a sequence its blocks: from the prefix cache, from the host tier, or fresh.

A cached block that is taken for something else is first copied to the host. The ranks run copies in
order with steps, so a step may be queued behind the copy at once. A read may not: it runs beside
them, so a sequence that was admitted with a copy waits for the copy's end.
"""

from dataclasses import dataclass

from pd_engine.leader.ledger import Ledger
from pd_engine.leader.outbox import Outbox
from pd_engine.leader.sequence import Sequence, SequenceKind
from pd_engine.protocol import hashing
from pd_engine.protocol.commands import Copy
from pd_engine.protocol.topology import blocks_for


@dataclass(slots=True)
class _PendingCopy:
    saved: list[tuple[int, bytes]]
    """(slot, hash)"""
    restored: int
    waiter: Sequence | None


class BlockManager:
    def __init__(
        self, outbox: Outbox, block_size: int, blocks: int, host_blocks: int, prefix_caching: bool
    ) -> None:
        self.block_size = block_size
        self.device = Ledger(blocks)
        self.host = Ledger(host_blocks)
        self._outbox = outbox
        self._prefix_caching = prefix_caching
        self._copies: dict[int, _PendingCopy] = {}

    def demand(self, sequence: Sequence) -> int:
        """Blocks for its tokens and, if it will decode, one more."""
        tokens = min(len(sequence.tokens) + self.block_size, sequence.max_length)
        return blocks_for(tokens, self.block_size)

    def admit(self, sequence: Sequence) -> bool:
        """Gives the sequence all of its demand, or nothing."""
        hashes = self._reusable(sequence)
        hits = self.device.find(hashes)
        missing = self.demand(sequence) - len(hits)
        if missing > self.device.available_beside(hits):
            return False
        number = self._outbox.number()
        self.device.share(number, hits)
        fresh, evicted = self.device.take(number, missing)
        sequence.assign_blocks(number, hits + fresh, computed=len(hits) * self.block_size)
        slots = self.host.find(hashes[len(hits) :])
        self._copy(evicted, list(zip(slots, fresh, strict=False)), sequence)
        return True

    def is_copying(self, sequence: Sequence) -> bool:
        return any(copy.waiter is sequence for copy in self._copies.values())

    def grow(self, sequence: Sequence) -> bool:
        if not self.device.available:
            return False
        fresh, evicted = self.device.take(sequence.number, 1)
        sequence.block_table += fresh
        self._copy(evicted, [], None)
        return True

    def copy_ended(self, number: int, ok: bool) -> Sequence | None:
        """Returns the sequence that waited for it. After a failure, that one computes instead."""
        copy = self._copies.pop(number)
        if ok:
            for slot, block_hash in copy.saved:
                self.host.publish(slot, block_hash)
            if copy.waiter and copy.waiter.block_table:
                copy.waiter.computed_tokens += copy.restored * self.block_size
        self.host.release(number)
        self.device.release(number)
        return copy.waiter

    def publish(self, sequence: Sequence) -> None:
        """Offers the cache every whole block below `computed`. Nothing else ever enters it."""
        if self._prefix_caching:
            self._publish(sequence)

    def set_aside(self, sequence: Sequence) -> None:
        """Frees a preempted sequence's blocks, which move to the host as others take them."""
        if self.host.total:
            self._publish(sequence)
        self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        self.device.release(sequence.number)
        sequence.clear_blocks()

    def forget(self, sequence: Sequence) -> None:
        """Without a prefix cache, what was set aside is of no use once its sequence has ended."""
        if not self._prefix_caching:
            self.device.withdraw(sequence.hashes)
            self.host.withdraw(sequence.hashes)
            hashes = set(sequence.hashes)
            for copy in self._copies.values():
                copy.saved = [entry for entry in copy.saved if entry[1] not in hashes]

    def _publish(self, sequence: Sequence) -> None:
        whole = sequence.computed_tokens // self.block_size
        if whole > sequence.published_blocks:
            self._extend_hashes(sequence)
            for index in range(sequence.published_blocks, whole):
                self.device.publish(sequence.block_table[index], sequence.hashes[index])
            sequence.published_blocks = whole

    def _reusable(self, sequence: Sequence) -> list[bytes]:
        """Whole blocks short of the last token, whose logits are needed."""
        scores_prompt = sequence.sampling.prompt_logprobs is not None and not sequence.generated
        if scores_prompt and sequence.kind is not SequenceKind.IMPORT:
            return []
        if self._prefix_caching:
            self._extend_hashes(sequence)
        return sequence.hashes[: (len(sequence.tokens) - 1) // self.block_size]

    def _extend_hashes(self, sequence: Sequence) -> None:
        if sequence.hashes:
            parent = sequence.hashes[-1]
        elif self._prefix_caching:
            parent = hashing.root(sequence.data.cache_salt)
        else:  # a chain that no other sequence can hit
            parent = hashing.root(f"{sequence.session}/{sequence.attempt}")
        unhashed = sequence.tokens[len(sequence.hashes) * self.block_size :]
        sequence.hashes += hashing.chain(parent, unhashed, self.block_size)

    def _copy(
        self,
        evicted: list[tuple[int, bytes]],
        restores: list[tuple[int, int]],
        waiter: Sequence | None,
    ) -> None:
        sources = [slot for slot, _ in restores]
        unsaved = [entry for entry in reversed(evicted) if not self.host.has(entry[1])]
        saving = dict(unsaved[: self.host.available_beside(sources)])
        if not saving and not restores:
            return
        number = self._outbox.number()
        self.host.share(number, sources)
        slots = self.host.take(number, len(saving)).blocks
        self.device.share(number, [*saving, *(block for _, block in restores)])
        saved = list(zip(slots, saving.values(), strict=True))
        self._copies[number] = _PendingCopy(saved, len(restores), waiter)
        self._outbox.commands.append(Copy(number, list(zip(saving, slots, strict=True)), restores))
