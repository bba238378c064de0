"""Checksums of the KV bytes themselves, for `kvCache.verifyChecksums`.

There is one for each cell, which is a block's keys and values for one head of one layer. Sharding
never splits a cell, so a reader can check its part of a block however the source was sharded. The
checksums detect accidental damage, and are no defence against an attacker.
"""

import zlib
from collections.abc import Sequence

from pd_engine.transport.buffer import ByteRange, KvBuffer
from pd_engine.transport.resharding import ReadPlan

_CHECKSUM_BYTES = 4


def digest(buffer: KvBuffer, block: int, block_bytes: int, cell_bytes: int) -> bytes:
    [data] = buffer.view([ByteRange(block * block_bytes, block_bytes)])
    return b"".join(
        zlib.crc32(data[start : start + cell_bytes]).to_bytes(_CHECKSUM_BYTES)
        for start in range(0, block_bytes, cell_bytes)
    )


def first_mismatch(
    ours: bytes, theirs: Sequence[bytes], plans: Sequence[ReadPlan], cell_bytes: int
) -> int | None:
    """The first source rank whose digest of a block disagrees with ours, in the cells read from it."""
    for plan in plans:
        for source, destination, length in (plan.runs // cell_bytes * _CHECKSUM_BYTES).tolist():
            expected = theirs[plan.source_rank][source : source + length]
            if ours[destination : destination + length] != expected:
                return plan.source_rank
    return None
