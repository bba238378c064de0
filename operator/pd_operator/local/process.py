"""Starts engine processes so that none can outlive `pdcluster up`.

Each child inherits the reading end of a pipe whose writing end only `up` holds, and exits when the
pipe closes. That happens even if `up` gets SIGKILL. Each child leads its own process group, so
Ctrl-C reaches only `up`, and one signal ends a worker together with its ranks. Children stay in the
session of `up`, so that the kernel sends SIGHUP to a stopped child if `up` dies.
"""

import asyncio
import contextlib
import itertools
import os
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pd_operator.local.ports import LOOPBACK
from pd_operator.plan.environment import variables
from pd_operator.plan.observed import Exit


class Process:
    def __init__(self, child: asyncio.subprocess.Process, termination_log: Path) -> None:
        self.pid = child.pid
        self.started_at = time.time()
        self.terminating = False
        self.exit: Exit | None = None
        self.ended = asyncio.create_task(self._reap(child, termination_log))

    def terminate(self, number: int = signal.SIGTERM) -> None:
        if self.exit is None and not self.terminating:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)
        self.terminating = True

    def kill(self) -> None:
        self.terminating = True
        if self.exit is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    async def _reap(self, child: asyncio.subprocess.Process, termination_log: Path) -> None:
        code = await child.wait()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            # The rest of the process group is killed too, as in a container whose main process
            # exits.
            os.killpg(self.pid, signal.SIGKILL)
        message = ""
        with contextlib.suppress(OSError):
            message = termination_log.read_text(errors="replace")
            termination_log.unlink()
        self.exit = Exit(code=code if code >= 0 else 128 - code, message=message)


class Launcher:
    def __init__(self, folder: Path, on_exit: Callable[[], None]) -> None:
        self._folder = folder
        self._on_exit = on_exit
        self._numbers = itertools.count()
        self._lifeline, self._our_end = os.pipe()
        self.secret = secrets.token_urlsafe(32)

    async def start(
        self, program: str, environment: Mapping[str, str], sockets: Sequence[socket.socket] = ()
    ) -> Process:
        termination_log = self._folder / f"exit-{next(self._numbers)}"
        ours = variables(
            host=LOOPBACK,
            secret=self.secret,
            lifeline_fd=self._lifeline,
            termination_log=termination_log,
        )
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "pd_engine.main", program),
            env={**os.environ, **environment, **ours},
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=[self._lifeline, *(listening.fileno() for listening in sockets)],
            process_group=0,
        )
        process = Process(child, termination_log)
        process.ended.add_done_callback(lambda _: self._on_exit())
        return process

    def close(self) -> None:
        os.close(self._our_end)
        os.close(self._lifeline)


async def stop_all(
    processes: Sequence[Process],
    seconds: float,
    force_stop: asyncio.Event,
    number: int = signal.SIGTERM,
) -> None:
    """Lets the processes drain for `seconds` or until `force_stop`, and then kills what is left."""
    for process in processes:
        process.terminate(number)
    ended = asyncio.gather(*(process.ended for process in processes))
    forced = asyncio.create_task(force_stop.wait())
    waits: list[asyncio.Future[Any]] = [ended, forced]
    await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    forced.cancel()
    for process in processes:
        process.kill()
    await ended
