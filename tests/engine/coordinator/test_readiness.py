"""A rollout ends an old coordinator as soon as a new one is ready, so that must mean something."""

import asyncio
import logging
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from pd_admin.fleet import FleetView
from pd_engine.coordinator import readiness
from pd_engine.link.address import Address, Resolver


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(readiness, "READY_ANYWAY_SECONDS", 0)
    monkeypatch.setattr(readiness, "ASK_SECONDS", 0)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@pytest.mark.parametrize("then", ["it serves", "the other drains", "the other loses its workers"])
def test_a_coordinator_without_workers_is_not_ready_while_another_serves(host, then):
    async def run():
        other, asked = {"can_serve": True}, asyncio.Queue()

        async def answer(request):
            asked.put_nowait(request.path)
            return web.json_response(FleetView(workers=[], **other).to_json())

        async with RawTestServer(answer, host=host) as server, asyncio.timeout(60):
            new = readiness.Readiness()
            siblings = str(Address(host, server.port))
            joining = asyncio.create_task(new.join_unless_another_serves(siblings))
            assert [await asked.get() for _ in range(3)] == ["/admin/fleet"] * 3
            assert not new.check(can_serve=False)
            if then == "it serves":
                assert new.check(can_serve=True)
            else:
                other |= {"draining": True} if "drains" in then else {"can_serve": False}
            await joining
            assert new.check(can_serve=False)

    asyncio.run(run())


def test_a_name_that_does_not_resolve_is_logged_once_and_again_when_it_does(monkeypatch, caplog):
    failures = [socket.gaierror(socket.EAI_NONAME, "Name or service not known")] * 3

    def getaddrinfo(*_):
        if failures:
            raise failures.pop()
        return [(socket.AF_INET6, 0, 0, "", ("fd00::7", 8003, 0, 0))]

    async def run():
        resolver = Resolver(Address("chat-coordinator.team.svc", 8003))
        return [await resolver.resolve() for _ in range(5)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    with caplog.at_level(logging.INFO):
        assert asyncio.run(run()) == [[]] * 3 + [[Address("fd00::7", 8003)]] * 2
    failed, recovered = caplog.messages
    assert "chat-coordinator.team.svc" in failed and "not known" in failed
    assert "resolves now" in recovered
