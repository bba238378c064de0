"""Finds out which nodes are cordoned, which is the only notice that a drain gives."""

import asyncio
import logging
from collections.abc import Callable

from pd_operator.kube.client import ApiError, KubeClient

log = logging.getLogger(__name__)

POLL_SECONDS = 3
FORBIDDEN_POLL_SECONDS = 60


class Cordons:
    def __init__(self, client: KubeClient, changed: Callable[[], None]) -> None:
        self._client = client
        self._changed = changed
        self.nodes: frozenset[str] | None = frozenset()
        """This is None if the operator may not list nodes, as when it has only Roles."""

    async def read(self) -> None:
        before = self.nodes
        try:
            self.nodes = await self._client.cordoned_nodes()
        except ApiError as error:
            if error.refused:
                self.nodes = None
        if self.nodes != before:
            if self.nodes is None:
                log.info("Not allowed to list nodes, so a pool's only worker is evicted at once")
            self._changed()

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(FORBIDDEN_POLL_SECONDS if self.nodes is None else POLL_SECONDS)
            await self.read()
