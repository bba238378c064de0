"""What NIXL and TCP have in common: each moves extents from one other rank into this one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import msgspec

from pd_engine.protocol.errors import Code, Failure
from pd_engine.transport.resharding import Extents


class NixlEndpoint(msgspec.Struct, frozen=True, tag="Nixl"):
    metadata: bytes
    address: int
    gpu: int | None


class TcpEndpoint(msgspec.Struct, frozen=True, tag="Tcp"):
    host: str
    port: int


Endpoint = NixlEndpoint | TcpEndpoint


class RankId(NamedTuple):
    """One rank of one worker. No two processes ever have the same one."""

    incarnation: str
    rank: int

    def __str__(self) -> str:
        return f"rank {self.rank} of worker {self.incarnation}"


@dataclass(eq=False)
class Transfer:
    source: RankId
    endpoint: Endpoint
    extents: Extents
    on_end: Callable[[Failure | None], None]
    """Called once, when no byte of `extents` can land any more."""

    def fail(self, why: object, code: Code = Code.KV_TRANSFER_FAILED) -> None:
        self.on_end(Failure(code, f"reading KV from {self.source} failed: {why}"))


class Connector(Protocol):
    """Neither method blocks, and trouble with one source rank never delays reads from another."""

    @property
    def endpoint(self) -> Endpoint: ...

    def start(self, transfer: Transfer) -> None: ...

    def forget(self, source: RankId) -> None:
        """The connection may be dropped, once its transfers have ended."""
