"""How an engine process ends: on a signal, with its parent, or with one line that says why."""

import asyncio
import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NoReturn

import uvloop

from pd_engine.protocol.errors import FatalError
from pd_engine.settings import Settings

log = logging.getLogger(__name__)

_tasks: set[asyncio.Task[None]] = set()


def run(program: Coroutine[Any, Any, None], settings: Settings) -> None:
    """Runs a coordinator, a leader or a rank, and exits with it.

    An exception on the event loop ends the process, unless it concerns only one connection. A core
    that raised may have broken its invariants, and the other processes can recover from its exit but
    not from wrong messages.
    """

    def crash(_loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if isinstance(error, FatalError):
            exit_fatally(error, settings.termination_log)
        if error is None or "transport" in context:  # At worst, one client is disconnected.
            log.warning("%s", context["message"])
        else:
            log.critical("%s", context["message"], exc_info=error)
            os._exit(1)

    async def supervise() -> None:
        asyncio.get_running_loop().set_exception_handler(crash)
        try:
            await program
        except FatalError as error:
            exit_fatally(error, settings.termination_log)
        os._exit(0)

    if settings.lifeline_fd is not None:
        exit_with_parent(settings.lifeline_fd)
    uvloop.run(supervise())


def on_termination(drain: Callable[[], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, drain)


def spawn(job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Runs a job in the background. Its failure goes to the loop's handler, which ends the process."""

    def ended(task: asyncio.Task[None]) -> None:
        _tasks.remove(task)
        if not task.cancelled():
            task.result()

    task = asyncio.create_task(job)
    _tasks.add(task)
    task.add_done_callback(ended)
    return task


def exit_with_parent(lifeline_fd: int, last_act: Callable[[], object] = lambda: None) -> None:
    """Exits when the parent's end of the pipe closes, which happens even if it gets SIGKILL."""

    def watch() -> None:
        with contextlib.suppress(OSError):
            while os.read(lifeline_fd, 1):
                pass
        last_act()
        os._exit(1)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def exit_fatally(error: FatalError, termination_log: str) -> NoReturn:
    """Skips destructors, because destroying a NIXL agent in mid-read crashes the worker it reads."""
    recorded = False
    if termination_log:
        with contextlib.suppress(OSError):
            Path(termination_log).write_text(str(error))
            recorded = True
    # `pdcluster up` prints the termination log on this terminal, so do not print the error twice.
    if not (recorded and "PDCLUSTER_LIFELINE_FD" in os.environ):
        log.error("%s", error)
    os._exit(1)
