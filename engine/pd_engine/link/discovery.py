"""Keeps a leader in session with every coordinator, as coordinators come and go.

A session stays open when its address disappears from DNS, so an outage of DNS ends no session.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from pd_engine.lifetime import spawn
from pd_engine.link.address import Address, Resolver
from pd_engine.link.dialer import Dialer
from pd_engine.link.interface import Handler
from pd_engine.protocol.errors import FatalError

log = logging.getLogger(__name__)

M = TypeVar("M")

_REFRESH_SECONDS = 1.0


class Discovery(Generic[M]):
    def __init__(
        self,
        coordinators: str,
        handler: Handler[M],
        message_type: Any,
        *,
        secret: str,
        peer_seconds: float,
    ) -> None:
        """`coordinators` is comma-separated `host:port`, or `@file` with one on each line."""
        self._file = Path(coordinators[1:]) if coordinators.startswith("@") else None
        self._names = (
            [] if self._file else [Address.parse(each) for each in coordinators.split(",")]
        )
        self._dial: Callable[[str], Dialer[M]] = partial(
            Dialer,
            handler=handler,
            message_type=message_type,
            secret=secret,
            peer_seconds=peer_seconds,
        )
        self._resolvers: dict[Address, Resolver] = {}
        self._resolved: dict[Address, list[Address]] = {}
        self._dialers: dict[Address, Dialer[M]] = {}
        self._following = spawn(self._follow())

    def close(self) -> None:
        self._following.cancel()
        for dialer in self._dialers.values():
            dialer.close()

    async def wait_closed(self) -> None:
        for dialer in self._dialers.values():
            await dialer.wait_closed()

    async def _follow(self) -> None:
        while True:
            wanted = await self._look_up()
            for address in wanted - self._dialers.keys():
                self._dialers[address] = self._dial(str(address))
            for address in self._dialers.keys() - wanted:
                if not self._dialers[address].connected:
                    self._dialers.pop(address).close()
            await asyncio.sleep(_REFRESH_SECONDS)

    async def _look_up(self) -> set[Address]:
        """A file that cannot be read, or a name that does not resolve, keeps its last answer."""
        if self._file is not None:
            try:
                text = await asyncio.to_thread(self._file.read_text)
                self._names = [Address.parse(line) for line in text.split()]
            except (OSError, UnicodeError, FatalError) as error:
                log.debug("cannot read the coordinators from %s: %s", self._file, error)
        self._resolvers = {n: self._resolvers.get(n) or Resolver(n) for n in self._names}
        answers = await asyncio.gather(*(self._resolvers[name].resolve() for name in self._names))
        self._resolved = {
            name: found or self._resolved.get(name, [])
            for name, found in zip(self._names, answers, strict=True)
        }
        return {address for found in self._resolved.values() for address in found}
