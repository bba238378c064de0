"""vLLM's processes. On a local fleet they are this one's children, and in a pod its neighbours."""

import asyncio
import contextlib
import json
import sys
from collections import deque

import psutil

from pd_admin.last_words import last_words
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.settings import WorkerSettings

_KEPT_LINES, _LONGEST_LINE = 200, 2**20


class Processes:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._watched: list[psutil.Process] = []
        self._root: psutil.Process | None = None

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._watched]

    async def run(self) -> FatalError:
        """Runs vLLM as a child until it exits, and passes its output on."""
        try:
            child = await asyncio.create_subprocess_exec(
                *json.loads(self._settings.vllm_command),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                limit=_LONGEST_LINE,
            )
        except OSError as error:
            message = f"spec.engine.name is Vllm, but `vllm` cannot be run: {error.strerror}"
            return FatalError(Cause.ENGINE_FAILED, f"{message}; put it on PATH")
        self._root, lines = psutil.Process(child.pid), deque[str](maxlen=_KEPT_LINES)

        async def read(output: asyncio.StreamReader) -> None:
            while not output.at_eof():
                with contextlib.suppress(ValueError):  # An overlong line is dropped.
                    lines.append((await output.readline()).decode(errors="replace"))
                    sys.stderr.write(lines[-1])

        assert child.stdout
        reading, code = asyncio.create_task(read(child.stdout)), await child.wait()
        await asyncio.wait([reading], timeout=0.2)
        words = last_words("".join(lines))
        return FatalError(Cause.ENGINE_FAILED, f"vLLM exited with {code}: {words}")

    def find(self) -> bool:
        """Looks for the server and its engine's processes, but not for helpers that come and go."""
        self._root = self._root or next(filter(self._is_server, psutil.process_iter()), None)
        if self._root:
            with contextlib.suppress(psutil.Error):
                engines = [p for p in self._root.children(True) if p.name().startswith("VLLM::")]
                self._watched = [self._root, *engines]
        return bool(self._watched)

    def stopped(self) -> int | None:
        """The pid of one that is frozen. Raises `FatalError` if one has ended."""
        for process in self._watched:
            try:
                status = process.status()
            except psutil.NoSuchProcess:
                status = psutil.STATUS_DEAD
            if status in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE):
                raise FatalError(Cause.RANK_LOST, f"vLLM's process {process.pid} has ended")
            if status == psutil.STATUS_STOPPED:
                return process.pid
        return None

    def kill(self) -> None:
        """Also where they are a neighbour's, so that a frozen vLLM does not keep its GPUs."""
        doomed = [*self._watched]
        with contextlib.suppress(psutil.Error):
            doomed += [self._root, *self._root.children(True)] if self._root else []
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _is_server(self, process: psutil.Process) -> bool:
        """The operator marks vLLM's container with the incarnation, as it does this one."""
        with contextlib.suppress(psutil.Error):
            incarnation = process.environ().get("PDCLUSTER_INCARNATION")
            return "serve" in process.cmdline() and incarnation == self._settings.incarnation
        return False
