"""Checksums of the KV bytes themselves, for `kvCache.verifyChecksums`.

There is one for each cell, since a cell never splits: a reader can check its part of a block however
the source was sharded. They catch accidents, not attackers.
"""

import zlib
from collections.abc import Sequence

from pd_engine.transport.memory import Memory, Span
from pd_engine.transport.resharding import Share

_CHECKSUM_BYTES = 4


def digest(memory: Memory, block: int, block_bytes: int, cell_bytes: int) -> bytes:
    [data] = memory.view([Span(block * block_bytes, block_bytes)])
    return b"".join(
        zlib.crc32(data[start : start + cell_bytes]).to_bytes(_CHECKSUM_BYTES)
        for start in range(0, block_bytes, cell_bytes)
    )


def first_mismatch(
    ours: bytes, theirs: Sequence[bytes], shares: Sequence[Share], cell_bytes: int
) -> int | None:
    """The first source rank whose digest of a block disagrees with ours, in the cells read from it."""
    for share in shares:
        for source, destination, length in (share.runs // cell_bytes * _CHECKSUM_BYTES).tolist():
            expected = theirs[share.source_rank][source : source + length]
            if ours[destination : destination + length] != expected:
                return share.source_rank
    return None
