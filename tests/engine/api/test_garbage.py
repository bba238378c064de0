"""Full collections are rare, so a request's memory must be freed without one, however it ends."""

import gc
import socket
import struct

import pytest
from pydantic import BaseModel

from pd_engine.api.http.connection import Connection
from pd_engine.api.stream import EventStream
from pd_engine.protocol.errors import Code, Failure, RequestError
from tests.support.checkpoints import EOS
from tests.support.fleet_waiting import until
from tests.support.scripted_api import ScriptedApi, raw_post

SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "thing"}}}
ENDINGS = {
    "answered": ({}, 200),
    "streamed": ({"stream": True}, 200),
    "invalid": ({"n": 0}, 400),
    "unknown model": ({"model": "other"}, 404),
    "too long": ({"max_tokens": 10**9}, 400),
    "bad schema": ({"response_format": SCHEMA}, 400),
    "bad grammar": ({"structured_outputs": {"grammar": "root ::= ("}}, 400),
    "worker lost": ({"seed": 1}, 503),
    "worker lost in a stream": ({"seed": 1, "stream": True}, 200),
}


@pytest.fixture
def api():
    with ScriptedApi() as api:
        gc.disable()
        gc.collect(0)
        yield api
        gc.enable()


def leftovers(*more):
    """Parsed bodies, streams, and errors, whose tracebacks hold the bodies that caused them."""
    kinds = BaseModel, EventStream, RequestError, *more
    return [each for each in gc.get_objects(0) if issubclass(type(each), kinds)]


@pytest.mark.parametrize(("fields", "status"), ENDINGS.values(), ids=ENDINGS)
def test_a_large_body_is_freed_as_its_request_ends(api, fields, status):
    if "seed" in fields:
        api.coordinator.emits([3], then=Failure(Code.WORKER_LOST, "lost"))
    else:
        api.coordinator.emits([EOS])
    assert api.chat(user="a" * 100_000, **fields).status_code == status
    api.coordinator.sinks.clear()
    until(lambda: not leftovers())


@pytest.mark.parametrize("reset", [False, True], ids=["closed", "reset"])
@pytest.mark.parametrize("finished", [False, True], ids=["in a stream", "after an answer"])
def test_a_connection_is_freed_as_its_client_leaves(api, finished, reset):
    api.coordinator.emits([3, EOS] if finished else [3])
    with api.connect() as client:
        client.sendall(raw_post("/v1/completions", {"prompt": "a", "stream": True}))
        received = b""
        while (b"\r\n0\r\n\r\n" if finished else b"data: ") not in received:
            received += client.recv(4096) or pytest.fail("the server hung up")
        assert leftovers(Connection)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
    api.coordinator.sinks.clear()
    until(lambda: not leftovers(Connection))
