"""Each turn of the loop takes on little of what arrives, and no tenant keeps another out."""

import asyncio
import threading
from collections import Counter
from contextlib import ExitStack

import pytest

from pd_engine.api import server, threads
from pd_engine.api.http import acceptor, limits
from pd_engine.api.http.intake import LARGE_BODY_BYTES, Intake, Ticket
from pd_engine.api.text import model_info
from pd_engine.protocol.tenant import Tenant
from tests.engine.api.http.test_server import answer_on
from tests.support.fleet_waiting import until
from tests.support.scripted_api import PATIENCE, ScriptedApi, raw_post

HELLO = raw_post("/v1/completions", {"prompt": "Hello"})


class Turns:
    """Counts the turns of the server's loop."""

    def __init__(self, api):
        self.count = 0
        api.on_loop(self._next)

    def _next(self):
        self.count += 1
        asyncio.get_running_loop().call_later(0, self._next)


def test_requests_that_arrive_together_are_spread_over_turns_of_the_loop():
    with ScriptedApi(api_key="other") as api, ExitStack() as stack:
        clients = [stack.enter_context(api.connect()) for _ in range(200)]
        assert api.client.get("/health").status_code == 200
        turns, in_turn = Turns(api), Counter()
        api.coordinator.answered = lambda *_: in_turn.update([turns.count])
        frozen, sent = threading.Event(), threading.Event()
        api.on_loop(lambda: (frozen.set(), sent.wait(PATIENCE)))
        frozen.wait(PATIENCE)
        for client in clients:
            client.sendall(HELLO)
        sent.set()
        assert {answer_on(client)[0].status for client in clients} == {401}
        assert max(in_turn.values()) <= 128


def test_clients_that_leave_together_are_closed_over_turns_of_the_loop(monkeypatch):
    with ScriptedApi() as api, ExitStack() as stack:
        clients = [stack.enter_context(api.connect()) for _ in range(200)]
        assert api.client.get("/health").status_code == 200
        turns, closed_in, free = Turns(api), [], acceptor.Place.free
        monkeypatch.setattr(
            acceptor.Place, "free", lambda place: (closed_in.append(turns.count), free(place))
        )
        frozen, left = threading.Event(), threading.Event()
        api.on_loop(lambda: (frozen.set(), left.wait(PATIENCE)))
        frozen.wait(PATIENCE)
        stack.close()
        left.set()
        until(lambda: len(closed_in) >= len(clients))
        assert max(Counter(closed_in).values()) <= 128


def test_a_full_port_drops_its_longest_idle_connection_and_refuses_only_when_all_are_busy(
    monkeypatch,
):
    monkeypatch.setattr(server, "connection_limits", lambda: (4, 4))
    monkeypatch.setattr(acceptor, "_LEAST_IDLE_SECONDS", 0.2)
    with ScriptedApi() as api, ExitStack() as stack:
        idle = [stack.enter_context(api.connect()) for _ in range(4)]
        for count in (1, 2, 3):
            stack.enter_context(api.connect()).sendall(HELLO)
            until(lambda count=count: len(api.coordinator.requests) == count)
        assert [client.recv(1) for client in idle[:3]] == [b""] * 3
        refusal = api.complete()
        assert (refusal.status_code, refusal.headers["connection"]) == (429, "close")
        stack.close()
        until(lambda: api.client.get("/health").status_code == 200)


def test_a_flood_that_fills_the_intake_leaves_others_their_share(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PREPARING_REQUESTS", 2)
    (path := tmp_path / "tenants").write_text("[{name: a, key: a}, {name: b, key: b}]")
    with ScriptedApi(tenants_file=str(path)) as api, ExitStack() as stack:
        waiting = []

        async def never(name):
            waiting.append(name)
            await asyncio.Future()

        def send(key):
            client = stack.enter_context(api.connect())
            client.sendall(HELLO.replace(b"host: x", b"x-api-key: " + key))
            return client

        api.coordinator.model = never
        send(b"a"), send(b"a")
        until(lambda: len(waiting) == 2)
        assert answer_on(send(b"a"))[0].status == 429
        send(b"b")
        until(lambda: len(waiting) == 3)
        assert answer_on(send(b"b"))[0].status == 429


@pytest.mark.parametrize(("tenant", "flood_bytes"), [("other", 0), ("flood", LARGE_BODY_BYTES + 1)])
def test_a_flood_of_slow_work_holds_up_neither_another_tenant_nor_a_small_body(tenant, flood_bytes):
    pool, intake, permits = threads.Threads(), Intake(), threading.Semaphore(0)

    async def run(name, work, body_bytes=0):
        with intake.ticket(Tenant(name)):
            Ticket.current().body_bytes = body_bytes
            return await pool.run(work)

    async def scenario():
        flood = [asyncio.create_task(run("flood", permits.acquire, flood_bytes)) for _ in range(20)]
        light = asyncio.create_task(run(tenant, lambda: "done"))
        await asyncio.sleep(0)
        permits.release()
        try:
            assert await asyncio.wait_for(light, PATIENCE) == "done"
        finally:
            permits.release(20)
        assert all(await asyncio.gather(*flood))

    asyncio.run(scenario())
    pool.close()


def test_a_tokenizer_that_failed_to_load_shows_in_health_and_is_tried_again(api, monkeypatch):
    def no_descriptors(*_):
        raise OSError(24, "Too many open files")

    api.coordinator.says("")
    with monkeypatch.context() as patch:
        patch.setattr(model_info, "ModelInfo", no_descriptors)
        assert api.complete().status_code == 500
        health = api.client.get("/health")
        assert (health.status_code, "Too many open files" in health.text) == (503, True)
    assert api.complete().status_code == api.client.get("/health").status_code == 200


def test_a_tenant_that_fills_the_port_keeps_no_other_out(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "connection_limits", lambda: (4, 4))
    (path := tmp_path / "tenants").write_text("[{name: a, key: a}, {name: b, key: b}]")
    with ScriptedApi(tenants_file=str(path)) as api, ExitStack() as stack:
        for count in (1, 2, 3):
            stack.enter_context(api.connect()).sendall(HELLO.replace(b"host: x", b"x-api-key: a"))
            until(lambda count=count: len(api.coordinator.requests) == count)
        for key, status in ("a", 429), ("b", 200):
            assert api.client.get("/v1/models", headers={"x-api-key": key}).status_code == status
