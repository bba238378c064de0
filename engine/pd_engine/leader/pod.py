"""The rank processes of this pod, and the port that says they are ready."""

import asyncio
import contextlib
import signal
import socket
import subprocess
import sys

from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.settings import WorkerSettings

_PROBE_SECONDS = 5
_READY = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class RankProcess:
    """A rank's process. It shares a socket pair with this one, so each notices when the other dies."""

    def __init__(self, rank: int, leader: str) -> None:
        self.rank = rank
        self.loaded = asyncio.Event()
        self._lifeline, theirs = socket.socketpair()
        with theirs:
            command = ["-m", "pd_engine.rank.main", str(rank), leader, str(theirs.fileno())]
            self._process = subprocess.Popen(
                [sys.executable, *command], pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL
            )
        self._lifeline.setblocking(False)
        self.exited = asyncio.create_task(self._watch())

    def send_signal(self, number: signal.Signals) -> None:
        self._process.send_signal(number)

    def exit_error(self) -> FatalError:
        code = self.exited.result()
        how = f"exited with code {code}" if code >= 0 else f"was killed by signal {-code}"
        hint = " (as happens when memory runs out)" if code == -signal.SIGKILL else ""
        return FatalError(Cause.RANK_LOST, f"rank {self.rank} {how}{hint}")

    async def _watch(self) -> int:
        with contextlib.suppress(OSError):
            while await asyncio.get_running_loop().sock_recv(self._lifeline, 1):
                self.loaded.set()
        return await asyncio.to_thread(self._process.wait)


async def _answer_probe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """A TCP probe just hangs up. An HTTP probe is for a mesh, whose proxy accepts any connection."""
    failures = (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError)
    with contextlib.closing(writer), contextlib.suppress(*failures):
        async with asyncio.timeout(_PROBE_SECONDS):
            await reader.readuntil(b"\r\n\r\n")
        writer.write(_READY)


class Pod:
    def __init__(self, settings: WorkerSettings, leader: str) -> None:
        self.ranks = {rank: RankProcess(rank, leader) for rank in settings.local_ranks}
        self._settings = settings
        self._ready_port: asyncio.Server | None = None

    async def first_exit(self) -> RankProcess:
        exits = [process.exited for process in self.ranks.values()]
        await asyncio.wait(exits, return_when=asyncio.FIRST_COMPLETED)
        return next(process for process in self.ranks.values() if process.exited.done())

    async def show_ready(self) -> None:
        host, port = self._settings.host, self._settings.ready_port
        if port is None:
            return
        try:
            self._ready_port = await asyncio.start_server(_answer_probe, host, port)
        except OSError as error:
            message = f"cannot listen on {host}:{port}: {error.strerror}"
            raise FatalError(Cause.PORT_TAKEN, message) from None

    async def end(self, grace_seconds: float) -> None:
        """Waits for the ranks and kills the rest, since a frozen or stuck one cannot exit by itself."""
        exits = [process.exited for process in self.ranks.values()]
        await asyncio.wait(exits, timeout=grace_seconds)
        for process in self.ranks.values():
            process.send_signal(signal.SIGKILL)
        await asyncio.wait(exits, timeout=1)
