"""`pd-engine coordinator`: serves until SIGTERM, or SIGINT if it has no successor. Then it drains."""

import asyncio
import resource
import signal
import sys
from contextlib import suppress

import msgspec
import psutil

from pd_engine.api.heap import share_one_heap
from pd_engine.api.server import serve
from pd_engine.coordinator.garbage import collect_between_bursts
from pd_engine.coordinator.shell import CoordinatorShell
from pd_engine.lifetime import spawn
from pd_engine.link.listener import Listener
from pd_engine.protocol.messages import ToCoordinator
from pd_engine.settings import CoordinatorSettings


async def run(settings: CoordinatorSettings) -> None:
    share_one_heap()
    if settings.listen_host == "0.0.0.0" and ":" in settings.host:
        # The operator means every address, and cannot know that the pod will get one of IPv6.
        settings = msgspec.structs.replace(settings, listen_host="::")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS calls its hard limit infinite, and refuses that.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # The loop takes the GIL anew for each socket that is ready, and by default a busy thread would
    # keep it waiting for 5 ms each time.
    sys.setswitchinterval(0.0002)
    stop, interrupted = asyncio.Event(), asyncio.Event()

    def interrupt() -> None:
        interrupted.set()
        stop.set()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, interrupt)
    shell = CoordinatorShell(settings, stop)
    listener = Listener(
        settings.host,
        settings.link_port,
        shell,
        ToCoordinator,
        secret=settings.secret,
        peer_seconds=settings.peer_seconds,
    )
    spawn(shell.tick_forever())
    spawn(shell.readiness.join_unless_another_serves(settings.siblings))
    spawn(collect_between_bursts())
    await serve(shell, settings, stop, interrupted.is_set)
    listener.close()
    await listener.wait_closed()
    shell.reports.close()
    _end_children()


def _end_children() -> None:
    """The tokenizers' processes would end by themselves, but only after the coordinator had."""
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            child.kill()
            child.wait()
