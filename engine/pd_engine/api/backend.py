"""What all requests share: the coordinator, the models' tokenizers, and threads for slow work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from starlette.requests import Request

from pd_engine.api.grammar.checker import GrammarChecker
from pd_engine.api.http.uploads import Uploads
from pd_engine.api.interface import CoordinatorInterface, ServedModel
from pd_engine.api.text.model_info import ModelInfo, ModelInfoCache
from pd_engine.api.text.template import ChatSettings

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_THREADS = 4
_SMALL_BODY_BYTES = 2048
"""A body of this size is parsed in less time than it takes to hand it to a thread."""


class Backend:
    def __init__(self, coordinator: CoordinatorInterface, chat: ChatSettings) -> None:
        self.coordinator = coordinator
        self.grammars = GrammarChecker()
        # In the loop's default pool, a burst of long prompts would delay the sessions with workers.
        self._threads = ThreadPoolExecutor(_THREADS, "api")
        self._models = ModelInfoCache(self._threads, chat)
        self._uploads = Uploads()

    async def read_body(self, http: Request, parse: Callable[[bytes], T]) -> T:
        async with self._uploads.read(http) as raw:
            return parse(raw) if len(raw) <= _SMALL_BODY_BYTES else await self.in_thread(parse, raw)

    async def model(self, name: str | None) -> tuple[ServedModel, ModelInfo]:
        served = await self.coordinator.model(name or None)
        return served, await self._models.get(served)

    async def in_thread(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    def close(self) -> None:
        self.grammars.close()
        self._threads.shutdown(wait=False, cancel_futures=True)
