"""The hashes by which the prefix cache and the router recognize blocks of tokens.

A block's hash covers the salt and every token up to the block's end, so equal hashes mean equal
KV. It is SHA-256 because clients choose the tokens: a collision would hand one client another's KV.
"""

from array import array
from collections.abc import Sequence
from hashlib import sha256


def token_hash(tokens: Sequence[int], parent: bytes = b"") -> bytes:
    return sha256(parent + array("I", tokens).tobytes()).digest()


def root(salt: str) -> bytes:
    return sha256(b"salt:" + salt.encode(errors="surrogatepass")).digest()


def chain(parent: bytes, tokens: Sequence[int], block_size: int) -> list[bytes]:
    """The hashes of the whole blocks of `tokens`, which follow the block or root `parent`."""
    hashes = []
    for end in range(block_size, len(tokens) + 1, block_size):
        parent = token_hash(tokens[end - block_size : end], parent)
        hashes.append(parent)
    return hashes


def short(block_hash: bytes) -> int:
    """A shorter form for routing, where a collision can only cause a cache miss."""
    return int.from_bytes(block_hash[:7])
