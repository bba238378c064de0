"""The admin port's routes. They show no text of any prompt or answer, and reading needs no key."""

import asyncio

from fastapi import FastAPI, Request, Response

from pd_admin.assignments import ASSIGNMENTS_PATH, SignedAssignments
from pd_engine.api.dialects import error_encoder
from pd_engine.api.dialects.body import parse
from pd_engine.api.errors import excerpt, invalid
from pd_engine.api.http.app import new_app
from pd_engine.api.http.intake import Ticket
from pd_engine.api.http.responses import Health, error_response, json_response, metrics_response
from pd_engine.api.interface import CoordinatorInterface
from pd_engine.protocol.errors import Code, Failure, RequestError


def _count(name: str, text: str) -> int:
    if not (text.isdecimal() and len(text) < 10):
        raise invalid(name, f"should be a count (got {excerpt(text)!r})")
    return int(text)


def admin_app(coordinator: CoordinatorInterface, stop: asyncio.Event) -> FastAPI:
    app = new_app(stop, error_encoder)

    @app.get("/ready")
    async def ready() -> Response:
        if not coordinator.is_ready():
            raise RequestError(Code.NO_CAPACITY, "this coordinator is not ready")
        return json_response(Health("ok"))

    @app.get("/metrics")
    async def metrics() -> Response:
        return metrics_response(coordinator.metrics())

    @app.get("/admin/fleet")
    async def fleet() -> Response:
        return json_response(coordinator.fleet().model_dump())

    @app.post(ASSIGNMENTS_PATH)
    async def assign(http: Request) -> Response:
        raw = await Ticket.current().read_body(http.headers, http.stream())
        coordinator.assign(await asyncio.to_thread(parse, SignedAssignments, raw))
        return json_response(Health("ok"))

    @app.get("/admin/requests")
    async def list_requests(slowest: str | None = None, failed: str | None = None) -> Response:
        if failed is None:
            views = coordinator.slowest(_count("slowest", "10" if slowest is None else slowest))
        elif slowest is None:
            views = coordinator.failed(_count("failed", failed))
        else:
            raise invalid("failed", "cannot be combined with slowest")
        return json_response([view.model_dump() for view in views])

    @app.get("/admin/requests/{request_id:path}")  # A caller's id may have slashes.
    @app.get("/admin/requests/{request_id}")
    async def one_request(request_id: str) -> Response:
        if timeline := coordinator.timeline(request_id):
            return json_response(timeline.model_dump())
        message = f"this coordinator does not remember a request {excerpt(request_id)!r}"
        return error_response(Failure(Code.INVALID_REQUEST, message), error_encoder("/admin"), 404)

    return app
