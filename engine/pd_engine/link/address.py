"""Parses `host:port`, and resolves it without blocking the event loop."""

import asyncio
import logging
import socket
from typing import NamedTuple, Self

from pd_engine.protocol.errors import Cause, FatalError

log = logging.getLogger(__name__)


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
        """Raises OSError or UnicodeError if the name does not resolve just now."""
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return sorted({Address(str(where[0]), self.port) for *_, where in found})


class Resolver:
    """Looks one name up again and again, and logs when that begins and ceases to fail."""

    def __init__(self, name: Address) -> None:
        self._name = name
        self._failure = ""

    async def resolve(self) -> list[Address]:
        """Empty if the name does not resolve just now."""
        try:
            found = await self._name.resolve()
        except (OSError, UnicodeError) as error:
            if str(error) != self._failure:
                log.warning("cannot resolve %s, and will keep trying: %s", self._name.host, error)
            self._failure = str(error)
            return []
        if self._failure:
            log.info("%s resolves now", self._name.host)
        self._failure = ""
        return found
