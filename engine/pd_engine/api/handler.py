"""Serves one generation request in any dialect, from reading its body to its one ending."""

from contextlib import suppress
from functools import partial
from typing import Generic

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pd_engine.api.answer_memory import Holding
from pd_engine.api.backend import Backend
from pd_engine.api.dialects.body import parse
from pd_engine.api.dialects.interface import BodyT, Dialect, Encoder, Fingerprinted
from pd_engine.api.errors import failure_of
from pd_engine.api.events import Event, has_prompt_logprobs
from pd_engine.api.http import limits
from pd_engine.api.http.connection import Connection
from pd_engine.api.http.intake import Ticket
from pd_engine.api.http.responses import error_response
from pd_engine.api.origin import origin_of
from pd_engine.api.prepare import PreparedRequest, prepare
from pd_engine.api.request import AnswerGrammar, GenerationRequest
from pd_engine.api.stream import EventStream, Superseded, Update
from pd_engine.protocol.errors import Code, RequestError
from pd_engine.protocol.tenant import Caller

_MOST_STARTS = 3
"""A request starts again when a rollout replaces its model, but not without end."""
_MOST_UPDATES_ON_THE_LOOP = 256
"""More than these pile up only behind a client that reads slowly, and are encoded in a thread."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _say_what_replied(request: PreparedRequest, encoder: Encoder) -> None:
    """The model's fingerprint follows the revision, which does not cover the weights themselves."""
    if isinstance(encoder, Fingerprinted):
        first = request.choices[0]
        parts = first.revision, first.fingerprint[:8]
        encoder.set_fingerprint("-".join(filter(None, parts)))


class GenerationHandler(Response, Generic[BodyT]):
    """A response that does all of its request's work, so that one `try` sees every way it can end."""

    def __init__(self, backend: Backend, dialect: Dialect[BodyT]) -> None:
        super().__init__()
        self._backend = backend
        self._dialect = dialect
        self._stream_encoder: Encoder | None = None
        """Set once a stream's headers are sent. From then on an error is an event, not a status."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive, send)
        request_id: str = http.state.request_id
        self._backend.coordinator.arrived(
            request_id, origin_of(scope, Ticket.current().tenant.name)
        )
        code, failure, rest = "cancelled", None, b""
        try:
            with Connection.of(scope).interruptible():
                rest = await self._answer(http, request_id, send)
            code = "ok"
        except ClientDisconnect:
            return
        except Exception as error:
            failure = failure_of(error, request_id)
            code = failure.code
        finally:
            self._backend.coordinator.answered(request_id, code)
        if self._stream_encoder:
            rest = self._stream_encoder.fail_stream(failure) if failure else rest
            await send({"type": "http.response.body", "body": rest})
        elif failure:
            await error_response(failure, self._dialect.encode_error)(scope, receive, send)
        elif len(rest) <= limits.SMALL_ANSWER_BYTES:
            await Response(rest, media_type="application/json")(scope, receive, send)
        else:
            await self._send_large(rest, scope, receive, send)

    async def _send_large(self, answer: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        """The answer goes out in pieces, so that its memory counts until the client has read it."""
        holding = Holding(self._backend.answers, lambda _: Connection.of(scope).abort())
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(answer))]
        try:
            holding.add(len(answer))
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            for start in range(0, len(answer), limits.MIB):
                piece, more = answer[start : start + limits.MIB], start + limits.MIB < len(answer)
                await send({"type": "http.response.body", "body": piece, "more_body": more})
        except RequestError as error:
            await error_response(error.failure, self._dialect.encode_error)(scope, receive, send)
        finally:
            holding.release()

    async def _answer(self, http: Request, request_id: str, send: Send) -> bytes:
        """Returns what is left to send: a whole answer, or the end of a stream."""
        backend, ticket = self._backend, Ticket.current()
        tenant = ticket.tenant
        backend.coordinator.admit(request_id, tenant)
        body = await backend.read_body(http, partial(parse, self._dialect.body_type))
        caller = Caller(tenant, tenant.priority_of(body.priority), ticket.body_bytes)
        backend.coordinator.require_room(tenant, caller.priority)
        for _ in range(_MOST_STARTS):
            request, encoder = await self._prepare(body, request_id)
            for choice in request.choices:
                choice.caller, choice.cache_salt = caller, tenant.salt(choice.cache_salt)
            await backend.submissions.wait(len(request.choices))
            ticket.release()
            with suppress(Superseded):
                if request.output.stream:
                    return await self._streamed(request, encoder, Connection.of(http.scope), send)
                return await self._whole(request, encoder)
        raise RequestError(Code.NO_CAPACITY, "the model keeps being replaced; try again")

    async def _prepare(self, body: BodyT, request_id: str) -> tuple[PreparedRequest, Encoder]:
        backend, dialect = self._backend, self._dialect
        served, model = await backend.model(body.model)
        model_name = body.model or next(iter(backend.coordinator.model_names()), "")
        answer_id = dialect.id_prefix + request_id

        def finish(asked: GenerationRequest) -> tuple[PreparedRequest, Encoder]:
            request = prepare(asked, request_id, served, model)
            return request, dialect.encoder(body, answer_id, model_name, model.tokenizer)

        def begin() -> GenerationRequest | tuple[PreparedRequest, Encoder]:
            """Only a request with a grammar of its own needs a second turn in a thread."""
            asked = dialect.to_request(body)
            return asked if isinstance(asked.response_pattern, AnswerGrammar) else finish(asked)

        result = await backend.in_thread(begin)
        if isinstance(result, GenerationRequest):
            result = await backend.in_thread(finish, await backend.grammars.in_lark(result))
        backend.coordinator.prepared(model_name, answer_id, result[0].choices)
        await self._settle_grammar(result[0])
        return result

    async def _settle_grammar(self, request: PreparedRequest) -> None:
        constraint, grammars = request.constraint, self._backend.grammars
        try:
            if constraint.grammar:
                await grammars.check(constraint.grammar, constraint.param)
        except RequestError as error:
            if not constraint.looser_grammar or error.failure.code is not Code.INVALID_REQUEST:
                raise
            await grammars.check(constraint.looser_grammar, constraint.param)
            request.use_grammar(constraint.looser_grammar)

    async def _whole(self, request: PreparedRequest, encoder: Encoder) -> bytes:
        choices: list[list[Event]] = [[] for _ in request.choices]

        def keep(choice: int, events: list[Event]) -> None:
            choices[choice] += events

        with EventStream(request, self._backend.coordinator, self._backend.answers) as stream:
            while updates := await stream.take():
                for update in updates:
                    keep(*update)
                stream.forward_to(keep)
            _say_what_replied(request, encoder)
            stream.cancel()  # The last choice may have ended at a stop string, and still be running.
            return await self._backend.in_thread(encoder.whole, choices, stream.usage())

    async def _streamed(
        self, request: PreparedRequest, encoder: Encoder, connection: Connection, send: Send
    ) -> bytes:
        """This task sends the headers and the first events. The rest go straight to the socket."""

        def write(choice: int, events: list[Event]) -> None:
            connection.write_chunk(encoder.chunk(choice, events))

        def encode(updates: list[Update]) -> bytes:
            return b"".join(encoder.chunk(*update) for update in updates)

        with EventStream(request, self._backend.coordinator, self._backend.answers) as stream:
            while updates := await stream.take():
                if not self._stream_encoder:
                    _say_what_replied(request, encoder)
                    start = {"type": "http.response.start", "status": 200}
                    await send(start | {"headers": _STREAM_HEADERS})
                    self._stream_encoder = encoder
                slow = len(updates) > _MOST_UPDATES_ON_THE_LOOP or any(
                    has_prompt_logprobs(events) for _, events in updates
                )
                data = await self._backend.in_thread(encode, updates) if slow else encode(updates)
                await send({"type": "http.response.body", "body": data, "more_body": True})
                stream.forward_to(write)
        return encoder.end_stream(stream.usage())
