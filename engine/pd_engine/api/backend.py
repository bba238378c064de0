"""What all requests share: the coordinator, the models, and threads for slow work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from starlette.requests import Request

from pd_engine.api.dialects.body import Uploads
from pd_engine.api.grammar.checker import Grammars
from pd_engine.api.interface import CoordinatorInterface, ServedModel
from pd_engine.api.text.model_info import Catalog, Model

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_THREADS = 4
_SMALL_BYTES = 2048
"""Parsing this much takes less than handing it to a thread."""


class Backend:
    def __init__(self, coordinator: CoordinatorInterface) -> None:
        self.coordinator = coordinator
        self.grammars = Grammars()
        # Not the loop's own pool, where a burst of long prompts would delay the link's work.
        self._threads = ThreadPoolExecutor(_THREADS, "api")
        self._catalog = Catalog(self._threads)
        self._uploads = Uploads()

    async def body(self, request: Request, parse: Callable[[bytes], T]) -> T:
        async with self._uploads.read(request) as raw:
            return parse(raw) if len(raw) <= _SMALL_BYTES else await self.off_loop(parse, raw)

    async def model(self, name: str | None) -> tuple[ServedModel, Model]:
        served = await self.coordinator.model(name or None)
        return served, await self._catalog.get(served)

    async def off_loop(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    def close(self) -> None:
        self.grammars.close()
        self._threads.shutdown(wait=False, cancel_futures=True)
