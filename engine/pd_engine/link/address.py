"""Parses `host:port`, and resolves it without blocking the event loop."""

import asyncio
import socket
from typing import NamedTuple, Self

from pd_engine.protocol.errors import Cause, FatalError


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, port = text.strip().rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise FatalError(Cause.INVALID_SETTINGS, f"{text!r} is not an address; write host:port")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    async def resolve(self) -> list["Address"]:
        """Empty if the name does not resolve just now."""
        loop = asyncio.get_running_loop()
        try:
            found = await loop.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return []
        return sorted({Address(str(where[0]), self.port) for *_, where in found})
