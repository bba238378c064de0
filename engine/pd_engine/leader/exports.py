"""Prefill's side of the handoff: it announces finished blocks, and holds them until `Release`.

Prefill never writes to another worker, and never waits for one. After an abort its blocks are
reused, so a late read may fetch another prompt's KV. That KV is never used, because a commit needs
the `DONE` reply that only `release` sends.
"""

from msgspec.structs import replace

from pd_engine.leader.sequence import Sequence, SequenceState
from pd_engine.leader.sequence_table import SequenceTable
from pd_engine.protocol.errors import Code
from pd_engine.protocol.hashing import token_hash
from pd_engine.protocol.messages import Chunk, ExportSummary, ReplyOutcome
from pd_engine.protocol.sampling import Sample
from pd_engine.protocol.topology import blocks_for


def next_chunk(
    sequence: Sequence, computed: int, block_size: int, fingerprint: str
) -> Chunk | None:
    """What decode may read once `computed` tokens have KV, if there is anything new.

    Only the last chunk may end in a partial block.
    """
    last = computed == len(sequence.tokens)
    start, end = sequence.exported_tokens, computed if last else computed - computed % block_size
    if end <= start:
        return None
    sequence.exported_tokens = end
    blocks = sequence.block_table[start // block_size : blocks_for(end, block_size)]
    summary = ExportSummary(fingerprint, token_hash(sequence.tokens)) if last else None
    return Chunk(sequence.attempt, start, end, blocks, summary=summary)


def with_results(chunk: Chunk, digests_by_rank: list[list[bytes]], sample: Sample | None) -> Chunk:
    """Completes a chunk with its step's checksums and, for the last chunk, the first token."""
    digests = [list(by_rank) for by_rank in zip(*digests_by_rank, strict=True)]
    return replace(chunk, digests=digests, sample=sample)


def release(sequences: SequenceTable, sequence: Sequence) -> None:
    if sequence.state is SequenceState.EXPORTED:
        sequences.end(sequence, ReplyOutcome.DONE)
    else:
        sequences.fail(sequence, Code.KV_HANDOFF_MISMATCH, "released before its KV was exported")
