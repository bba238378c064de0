"""Finds blocks for a sequence: in the prefix cache, in the host tier, or fresh ones.

Before a cached block is reused, its contents are copied to host memory. The ranks hold a step back
until the copies of its new blocks have ended, so it may be queued right behind them. A read could
overtake a copy, so a sequence whose admission needed a copy waits for that copy to end.

The choices of one request share their prompt's blocks through the same cache. Without prefix caching,
those blocks get hashes that no other request can hit, and are withdrawn when the last choice ends.
"""

from dataclasses import dataclass

from pd_engine.leader.ledger import Ledger
from pd_engine.leader.outbox import Outbox
from pd_engine.leader.sequence import Sequence, SequenceKind, SharedBlocks
from pd_engine.protocol import hashing
from pd_engine.protocol.commands import Copy
from pd_engine.protocol.topology import blocks_for


@dataclass(slots=True)
class _PendingCopy:
    saved: list[tuple[int, bytes]]
    """The host slot and the hash of each block that is being saved."""
    restored: int
    """How many blocks are being restored for `waiter`."""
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
        self._shared: dict[tuple[int, int], SharedBlocks] = {}
        """By session and `SequenceData.shared_prompt`."""

    def share(self, sequence: Sequence) -> None:
        """Joins a new sequence to the other choices of its prompt, which is hashed only once."""
        data, size = sequence.data, self.block_size
        if not data.shared_prompt:
            return
        key = sequence.session, data.shared_prompt
        if key not in self._shared:
            salt = data.cache_salt if self._prefix_caching else f"{key[0]}/shared/{key[1]}"
            hashes = hashing.chain(hashing.root(salt), data.prompt[:-1], size)
            self._shared[key] = SharedBlocks(data, hashes)
        shared = self._shared[key]
        # The number alone is no proof that the tokens are the same.
        if (shared.data.prompt, shared.data.cache_salt) == (data.prompt, data.cache_salt):
            sequence.shared, sequence.hashes = shared, list(shared.hashes)

    def unshare(self, session: int, number: int | None = None) -> None:
        """Forgets one shared prompt, or all those of a session."""
        keys = [(session, number)] if number else [key for key in self._shared if key[0] == session]
        for key in keys:
            if shared := self._shared.pop(key, None):
                self._discard(shared.hashes)
                shared.hashes = []

    def blocks_needed(self, sequence: Sequence) -> int:
        """Enough blocks for its tokens and, if it will decode, one more."""
        tokens = min(len(sequence.tokens) + self.block_size, sequence.max_length)
        return blocks_for(tokens, self.block_size)

    def admit(self, sequence: Sequence) -> bool:
        """Gives the sequence all the blocks that it needs, or returns False and gives it none."""
        hashes = self._reusable_hashes(sequence)
        hits = self.device.find(hashes)
        missing = self.blocks_needed(sequence) - len(hits)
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

    def append_block(self, sequence: Sequence) -> bool:
        if not self.device.available:
            return False
        fresh, evicted = self.device.take(sequence.number, 1)
        sequence.block_table += fresh
        self._copy(evicted, [], None)
        return True

    def lend_room(self, sequence: Sequence, tokens: int, kept_blocks: int) -> int:
        """Makes room for that many tokens if `kept_blocks` stay available. Returns the room it has."""
        while (room := len(sequence.block_table) * self.block_size) < tokens:
            if self.device.available <= kept_blocks:
                break
            self.append_block(sequence)
        return room

    def copy_ended(self, number: int, ok: bool) -> Sequence | None:
        """Returns the sequence that waited for the copy. If a restore failed, it is a cache miss."""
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
        """Offers the prefix cache the sequence's whole blocks whose KV is computed or committed."""
        if self._prefix_caching:
            self._publish(sequence, len(sequence.block_table))
        elif sequence.shared:
            self._publish(sequence, len(sequence.shared.hashes))

    def release_preempted(self, sequence: Sequence) -> None:
        """Releases a preempted sequence's blocks, to be saved to the host when others take them."""
        if self.host.total:
            self._publish(sequence, len(sequence.block_table))
        self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        self.device.release(sequence.number)
        sequence.clear_blocks()

    def discard_saved(self, sequence: Sequence) -> None:
        """Without prefix caching, blocks saved at a preemption are useless once the sequence ends."""
        self._discard(sequence.hashes[len(sequence.shared.hashes) if sequence.shared else 0 :])

    def _discard(self, hashes: list[bytes]) -> None:
        if not self._prefix_caching:
            self.device.withdraw(hashes)
            self.host.withdraw(hashes)
            withdrawn = set(hashes)
            for copy in self._copies.values():
                copy.saved = [entry for entry in copy.saved if entry[1] not in withdrawn]

    def _publish(self, sequence: Sequence, most_blocks: int) -> None:
        whole = min(sequence.computed_tokens // self.block_size, most_blocks)
        if whole > sequence.published_blocks:
            self._extend_hashes(sequence)
            for index in range(sequence.published_blocks, whole):
                self.device.publish(sequence.block_table[index], sequence.hashes[index])
            sequence.published_blocks = whole

    def _reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        """The hashes of the blocks that may come from a cache.

        The last token is always computed, because its logits are needed. For prompt logprobs, that
        is true of every token.
        """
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
        else:  # Start a chain of hashes that no other sequence can hit.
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
