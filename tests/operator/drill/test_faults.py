import asyncio
import signal
import subprocess
import sys
import time

import psutil
import pytest

from pd_admin.fleet import WorkerView
from pd_operator.drill.faults import Fault, Victim, inject_locally
from pd_operator.loadgen.errors import RunError

MARKER = "PDCLUSTER_INCARNATION=9f2c41d7"
WAITER = [sys.executable, "-Sc", "print(flush=True); input()"]


@pytest.fixture
def start():
    started = []

    def start(command=WAITER, incarnation="9f2c41d7"):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(psutil.Popen(command, env={"PDCLUSTER_INCARNATION": incarnation}, **pipes))
        started[-1].stdout.readline()
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            process.kill()
        process.communicate()


def becomes(process, *, frozen):
    deadline = time.monotonic() + 60
    while (process.status() == psutil.STATUS_STOPPED) != frozen and time.monotonic() < deadline:
        time.sleep(0.01)
    return (process.status() == psutil.STATUS_STOPPED) == frozen


def inject(processes, fault, meanwhile=lambda: None, seconds=600):
    async def run():
        victim = Victim("decode-0", MARKER, [process.pid for process in processes])
        async with inject_locally(victim, fault, seconds):
            return meanwhile()

    return asyncio.run(run())


def test_a_kill_reaches_the_leader_and_its_ranks(start):
    processes = [start(), start()]
    inject(processes, Fault.KILL)
    assert [process.wait(60) for process in processes] == [-signal.SIGKILL] * 2


@pytest.mark.parametrize("fault", Fault)
def test_nothing_is_touched_if_any_pid_is_a_strangers(start, fault):
    own, stranger = start(), start(incarnation="9f2c41d7x")
    with pytest.raises(RunError, match=f"decode-0: pid {stranger.pid} is not one of its"):
        inject([own, stranger], fault)
    for process in own, stranger:
        process.stdin.write(b"\n")
        process.stdin.flush()
        assert process.wait(60) == 0


def test_a_freeze_ends_with_its_block_even_on_an_error(start):
    process = start()

    def fail():
        assert becomes(process, frozen=True)
        raise KeyError

    with pytest.raises(KeyError):
        inject([process], Fault.FREEZE, fail)
    assert process.status() != psutil.STATUS_STOPPED


def test_a_freeze_ends_by_itself_in_the_end(start):
    process = start()
    assert inject([process], Fault.FREEZE, lambda: becomes(process, frozen=False), seconds=0.1)


def test_a_freeze_ends_when_the_drill_is_killed(start):
    process = start()
    script = f"""
import asyncio
from pd_operator.drill.faults import Fault, Victim, inject_locally
async def run():
    async with inject_locally(Victim("decode-0", "{MARKER}", [{process.pid}]), Fault.FREEZE, 600):
        print(flush=True)
        input()
asyncio.run(run())
"""
    drill = start([sys.executable, "-c", script])
    assert becomes(process, frozen=True)
    drill.kill()
    assert becomes(process, frozen=False)


def test_in_a_worker_of_several_pods_only_the_first_pods_pids_are_used():
    pods = [{"name": "first"}, {"name": "second"}]
    worker = {"name": "w", "incarnation": "i", "pid": 7, "rankPids": [8, 9, 8, 9], "pods": pods}
    worker |= {"role": "decode", "state": "Ready"}
    victim = Victim.worker(WorkerView.model_validate(worker), in_pod=True)
    assert (victim.pod, victim.pids) == ("first", [7, 8, 9])
