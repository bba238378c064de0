"""Silence is how a lost peer shows, and a starved process is silent too. It must not be mistaken."""

import asyncio
import subprocess
import sys
import time
from itertools import takewhile

import psutil
import pytest

from pd_operator.loadgen.arrivals import concurrently
from tests.support import soak
from tests.support.up import Up

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]

POOL = {"replicas": 2}


@pytest.fixture
def busy_loops():
    """They end with their input, so also if pytest is killed."""
    loop = (
        "import select, sys\nwhile not select.select([sys.stdin], [], [], 0)[0]: sum(range(10**6))"
    )
    with (
        subprocess.Popen([sys.executable, "-c", loop], stdin=subprocess.PIPE) as one,
        subprocess.Popen([sys.executable, "-c", loop], stdin=subprocess.PIPE) as other,
    ):
        yield [psutil.Process(one.pid), psutil.Process(other.pid)]


def test_a_healthy_fleet_on_saturated_cores_declares_nobody_lost(tmp_path, request):
    seconds = soak.scaled(600)
    endings, sample = [], []

    async def run():
        async with soak.subject(up) as fleet:

            async def send(body):
                answer = await fleet.client.stream(body)
                endings.append(answer.code)
                if len(endings) % 50 == 1:
                    sample.append(answer)

            before = await fleet.whole()
            end = time.monotonic() + seconds
            load = takewhile(lambda _: time.monotonic() < end, soak.requests(longest_prompt=1000))
            await concurrently(send, load, 64)
            return before, await fleet.idle()

    with Up(tmp_path, {"prefill": POOL, "decode": POOL}) as up:
        loops = request.getfixturevalue("busy_loops")
        psutil.cpu_percent()
        before, after = asyncio.run(run())
        losses = [line for line in up.output.splitlines() if "lost" in line.lower()]
        print(
            f"\n{seconds} s with default timeouts, the machine {psutil.cpu_percent():.0f}% busy"
            f"\nrequests: {soak.tally(endings)}\nlog lines about a loss: {len(losses)}"
        )
        assert all(loop.cpu_times().user > 1 for loop in loops)
        assert losses == []
        assert set(endings) == {"ok"}
        assert {w.incarnation for w in after.ready()} == {w.incarnation for w in before.ready()}
    assert soak.wrong(sample) == []
