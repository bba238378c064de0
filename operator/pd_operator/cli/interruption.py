"""Runs a command's coroutine so that a signal ends it in order, and with no traceback."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any

import typer


def run_interruptibly(work: Coroutine[Any, Any, None], report: Callable[[], None]) -> None:
    """Calls `report` once, however the work ends.

    The first signal cancels the work and lets it clean up. The second ends the process at once.
    """
    received: list[int] = []

    async def main() -> None:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task

        def interrupt(number: int, _: object) -> None:
            received.append(number)
            if len(received) == 1:
                if not loop.is_closed():
                    loop.call_soon_threadsafe(task.cancel)
            elif len(received) == 2 and not reporting:
                report()
                sys.stdout.flush()
                os._exit(128 + number)

        for number in handlers:
            signal.signal(number, interrupt)
        await work

    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    # A signal that was ignored at the start, as SIGHUP is under nohup, stays so.
    handlers = {n: signal.getsignal(n) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    reporting = False
    try:
        asyncio.run(main())
    except asyncio.CancelledError:
        if not received:
            raise
    finally:
        reporting = True
        report()
        sys.stdout.flush()
        for number, handler in handlers.items():
            # The process is on its way out, and a further Ctrl-C would only add a traceback.
            signal.signal(number, signal.SIG_DFL if received else handler)
    if received:
        raise typer.Exit(128 + received[0])
