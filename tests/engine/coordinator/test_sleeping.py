"""A coordinator that started while its fleet slept, and so has never heard from a worker."""

import asyncio

import pytest

from pd_engine.coordinator.shell import CoordinatorShell
from pd_engine.protocol.errors import Code, RequestError
from pd_engine.settings import CoordinatorSettings


def coordinator(**settings):
    return CoordinatorShell(CoordinatorSettings(**settings), asyncio.Event())


def test_a_request_shows_as_queued_for_wake_seconds_and_is_then_refused():
    async def ask():
        shell = coordinator(wake_seconds=0.3, queue_seconds=0.001, served_names="chat")
        request = asyncio.create_task(shell.model("chat"))
        await asyncio.sleep(0)
        assert (shell.fleet().asleep, shell.fleet().requests.queued) == (True, 1)
        with pytest.raises(RequestError, match=r"within 0\.3 s") as refusal:
            await request
        assert (refusal.value.failure.code, shell.fleet().requests.queued) == (Code.NO_CAPACITY, 0)

    asyncio.run(ask())


def test_only_a_fleet_that_may_sleep_is_healthy_without_workers():
    assert coordinator(wake_seconds=1).can_serve()
    assert not coordinator().can_serve()
