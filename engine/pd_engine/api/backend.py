"""What all requests share: the coordinator, the models' tokenizers, and threads for slow work."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from starlette.requests import Request

from pd_engine.api.answer_memory import AnswerMemory
from pd_engine.api.grammar_checker import GrammarChecker
from pd_engine.api.http.intake import Ticket
from pd_engine.api.http.pacer import Pacer
from pd_engine.api.interface import CoordinatorInterface, ServedModel
from pd_engine.api.text.model_info import ModelInfo, ModelInfoCache
from pd_engine.api.text.template import ChatSettings
from pd_engine.api.threads import Threads
from pd_engine.protocol.errors import Code, RequestError

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_SMALL_BODY_BYTES = 2048
"""A body of this size is parsed in less time than it takes to hand it to a thread."""
_CHOICES_A_TURN = 64


class Backend:
    def __init__(self, coordinator: CoordinatorInterface, chat: ChatSettings) -> None:
        self.coordinator = coordinator
        self.grammars = GrammarChecker()
        self.submissions = Pacer(_CHOICES_A_TURN)
        self.answers = AnswerMemory()
        # In the loop's default pool, a burst of long prompts would delay the sessions with workers.
        self._threads = Threads()
        self._model_thread = ThreadPoolExecutor(1, "model")
        self._models = ModelInfoCache(self._model_thread, chat)

    async def read_body(self, http: Request, parse: Callable[[bytes], T]) -> T:
        raw = await Ticket.current().read_body(http.headers, http.stream())
        return parse(raw) if len(raw) <= _SMALL_BODY_BYTES else await self.in_thread(parse, raw)

    async def model(self, name: str | None) -> tuple[ServedModel, ModelInfo]:
        served = await self.coordinator.model(name or None)
        return served, await self._models.get(served)

    async def require_usable_model(self) -> None:
        """Raises `no_capacity` if there are models, but the tokenizer of none of them loads."""
        reason = None
        for served in self.coordinator.served_models():
            try:
                await self._models.get(served)
                return
            except RequestError as error:
                reason = error.failure.message
        if reason:
            raise RequestError(Code.NO_CAPACITY, reason)

    async def in_thread(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await self._threads.run(lambda: work(*arguments))

    def close(self) -> None:
        self.grammars.close()
        self._threads.close()
        self._model_thread.shutdown(wait=False, cancel_futures=True)
