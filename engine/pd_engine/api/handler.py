"""One completion request, from its first byte to its one ending."""

from contextlib import suppress
from functools import partial

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pd_engine.api.backend import Backend
from pd_engine.api.decoder import Piece
from pd_engine.api.dialects import body as intake
from pd_engine.api.dialects.chat import Format, format_for
from pd_engine.api.dialects.openai import ChatBody, CompletionBody
from pd_engine.api.errors import error_body, error_response, failure_of
from pd_engine.api.http.connection import Connection
from pd_engine.api.prepare import Job, prepare
from pd_engine.api.stream import Run, Superseded
from pd_engine.protocol.errors import Code, RequestError

_BEGINNINGS = 3
"""How often a request may begin: it begins again when a rollout supersedes its model."""
_DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_encode = msgspec.json.Encoder().encode


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


class Exchange(Response):
    """A response that does all of its request's work, so that one `try` sees every way it can end."""

    def __init__(self, backend: Backend, kind: type[CompletionBody | ChatBody]) -> None:
        super().__init__()
        self._backend = backend
        self._kind = kind
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, send)
        request_id: str = request.state.request_id
        code = "cancelled"
        try:
            with Connection.of(scope).interruptible():
                rest = await self._answer(request, send)
            code, response = "ok", Response(rest, media_type="application/json")
        except ClientDisconnect:
            return
        except Exception as error:
            failure = failure_of(error, request_id)
            code, response = failure.code, error_response(failure)
            rest = _event(error_body(failure))
        finally:
            self._backend.coordinator.answered(request_id, code)
        if self._streaming:
            await send({"type": "http.response.body", "body": rest + _DONE})
        else:
            await response(scope, receive, send)

    async def _answer(self, request: Request, send: Send) -> bytes:
        """Returns what is left to send: a whole answer, or a stream's last event."""
        backend = self._backend
        backend.coordinator.require_room()
        body = await backend.body(request, partial(intake.parse, self._kind))
        assert isinstance(body, CompletionBody | ChatBody)
        for _ in range(_BEGINNINGS):
            served, model = await backend.model(body.model)
            job = await backend.off_loop(prepare, body, request.state.request_id, served, model)
            if job.constraint.grammar:
                await backend.grammars.check(job.constraint.grammar, job.constraint.param)
            layout = format_for(
                job, body.model or next(iter(backend.coordinator.model_names()), "")
            )
            with suppress(Superseded):
                if body.stream:
                    return await self._stream(job, layout, Connection.of(request.scope), send)
                return await self._whole(job, layout)
        raise RequestError(Code.NO_CAPACITY, "the model keeps being replaced; try again")

    async def _whole(self, job: Job, layout: Format) -> bytes:
        choices: list[list[Piece]] = [[] for _ in job.orders]

        def keep(piece: Piece) -> None:
            choices[piece.index].append(piece)

        with Run(job, self._backend.coordinator) as run:
            while pieces := await run.take():
                for piece in pieces:
                    keep(piece)
                run.open(keep)
        return await self._backend.off_loop(lambda: _encode(layout.whole(choices)))

    async def _stream(self, job: Job, layout: Format, connection: Connection, send: Send) -> bytes:
        """This task sends the headers and the first pieces. The rest go straight to the socket."""

        def write(piece: Piece) -> None:
            connection.write_chunk(_event(_encode(layout.event(piece))))

        def events(pieces: list[Piece]) -> bytes:
            return b"".join(_event(_encode(layout.event(piece))) for piece in pieces)

        with Run(job, self._backend.coordinator) as run:
            while pieces := await run.take():
                if not self._streaming:
                    start = {"type": "http.response.start", "status": 200}
                    await send(start | {"headers": _STREAM_HEADERS})
                    self._streaming = True
                slow = any(piece.scores_prompt for piece in pieces)
                data = await self._backend.off_loop(events, pieces) if slow else events(pieces)
                await send({"type": "http.response.body", "body": data, "more_body": True})
                run.open(write)
        if job.body.stream_options and job.body.stream_options.include_usage:
            return _event(_encode(layout.usage_event(run.last_pieces)))
        return b""
