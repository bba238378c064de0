"""One job's orders in flight, from submission until all have finished or one has failed."""

import asyncio
from collections.abc import Callable

from pd_engine.api.decoder import Choice, Piece
from pd_engine.api.errors import failure_of
from pd_engine.api.interface import CoordinatorInterface
from pd_engine.api.prepare import Job
from pd_engine.protocol.errors import Code, Failure, RequestError


class Superseded(Exception):
    """The job's model went away before the client saw a token. The request may begin again."""


class Run:
    """Collects pieces for the request's task, or hands them to an outlet without waking that task."""

    def __init__(self, job: Job, coordinator: CoordinatorInterface) -> None:
        self._outlet: Callable[[Piece], None] | None = None
        self._job = job
        self._coordinator = coordinator
        self._pieces: list[Piece] = []
        self._last: dict[int, Piece] = {}
        self._error: Exception | None = None
        self._started = False
        self._news = asyncio.Event()

    def __enter__(self) -> "Run":
        for order in self._job.orders:
            if not self._error:
                self._coordinator.submit(order, Choice(self._job, order, self))
        return self

    def __exit__(self, *_: object) -> None:
        self._outlet = None
        for order in self._job.orders:
            self._coordinator.cancel(order)

    @property
    def over(self) -> bool:
        return self._error is not None or len(self._last) == len(self._job.orders)

    @property
    def last_pieces(self) -> list[Piece]:
        return [piece for _, piece in sorted(self._last.items())]

    async def take(self) -> list[Piece]:
        """The pieces that no outlet took, once there are any. None are left when the run is over."""
        while not (self._pieces or self.over):
            self._news.clear()
            await self._news.wait()
        if self._error and not self._pieces:
            raise self._error
        pieces, self._pieces = self._pieces, []
        return pieces

    def open(self, outlet: Callable[[Piece], None]) -> None:
        """Has no effect while earlier pieces wait to be taken, since they must go first."""
        if not self._pieces:
            self._outlet = outlet

    def add(self, piece: Piece) -> None:
        if self._error:
            return
        if self._outlet and not piece.scores_prompt:
            try:
                self._outlet(piece)
            except Exception as error:  # The caller is the coordinator, which must go on.
                self.fail(failure_of(error, self._job.orders[0].request_id))
        else:
            self._outlet = None
            self._started = True
            self._pieces.append(piece)
            self._news.set()
        if piece.finish:
            self._last[piece.index] = piece
            if self.over:
                self._news.set()
            else:
                # A stop string ends a choice that the coordinator would go on with.
                order = self._job.orders[piece.index]
                asyncio.get_running_loop().call_soon(self._coordinator.cancel, order)

    def fail(self, failure: Failure) -> None:
        self._end(RequestError(failure.code, failure.message, failure.param))

    def supersede(self) -> None:
        if self._started and self._job.body.stream:
            self.fail(Failure(Code.NO_CAPACITY, "the model was replaced while this request ran"))
        else:
            self._end(Superseded())

    def _end(self, error: Exception) -> None:
        self._error = self._error or error
        self._news.set()
