"""Checks a request's API key."""

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.types import Scope

from pd_engine.protocol.errors import Code, Failure

WRONG_KEY = Failure(
    Code.INVALID_API_KEY,
    "the API key is missing or wrong; send the header `Authorization: Bearer KEY`",
)


def has_key(scope: Scope, key: str) -> bool:
    scheme, _, offered = Headers(scope=scope).get("authorization", "").partition(" ")
    # Comparing digests keeps even the key's length from showing in the time taken. The key is
    # stripped because one that was read from a file may end in a newline, which no header can carry.
    same = hmac.compare_digest(
        hashlib.sha256(offered.strip().encode("latin-1")).digest(),
        hashlib.sha256(key.strip().encode()).digest(),
    )
    return same and scheme.lower() == "bearer"
