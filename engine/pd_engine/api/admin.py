"""The admin port's routes. They show no text of any prompt or answer, and reading needs no key."""

import asyncio

from fastapi import FastAPI, Request, Response

from pd_admin.assignments import ASSIGNMENTS_PATH, SignedAssignments
from pd_engine.api.dialects import DIALECTS, error_encoder
from pd_engine.api.dialects.body import parse
from pd_engine.api.errors import excerpt, invalid
from pd_engine.api.http.app import new_app
from pd_engine.api.http.intake import Ticket
from pd_engine.api.http.responses import Health, error_response, json_response, metrics_response
from pd_engine.api.interface import CoordinatorInterface
from pd_engine.protocol.errors import Code, Failure, RequestError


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
    async def slowest_requests(slowest: str = "10") -> Response:
        if not (slowest.isdecimal() and len(slowest) < 10):
            raise invalid("slowest", f"should be a count (got {excerpt(slowest)!r})")
        return json_response([view.model_dump() for view in coordinator.slowest(int(slowest))])

    @app.get("/admin/requests/{request_id}")
    async def one_request(request_id: str) -> Response:
        for dialect in DIALECTS.values():
            request_id = request_id.removeprefix(dialect.id_prefix)
        if timeline := coordinator.timeline(request_id):
            return json_response(timeline.model_dump())
        message = f"this coordinator does not remember a request {excerpt(request_id)!r}"
        return error_response(Failure(Code.INVALID_REQUEST, message), error_encoder("/admin"), 404)

    return app
