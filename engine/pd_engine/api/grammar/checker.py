"""Compiles each new grammar in a process of its own (trial.py), and remembers the result."""

import asyncio
import hashlib
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from pd_engine.api.errors import excerpt, invalid
from pd_engine.api.http import limits
from pd_engine.protocol.errors import Code, RequestError

_MOST_RUNNING = 4
_MOST_WAITING = 256
_MOST_REMEMBERED = 4096
_WALL_SECONDS = 30
_POSITION_IN_GRAMMAR = re.compile(r"^at \d+\(\d+\): |\n\s+\d+ \|.*", re.DOTALL)


def _trial(grammar: bytes) -> str:
    """Returns why the grammar cannot be used, or an empty string if it can."""
    trial = subprocess.run(
        [sys.executable, "-m", "pd_engine.api.grammar.trial"],
        input=grammar,
        capture_output=True,
        timeout=_WALL_SECONDS,
        start_new_session=True,  # Otherwise a Ctrl-C would kill it, and look like a bad grammar.
    )
    if trial.returncode < 0:
        return f"it takes more than {limits.SCHEMA_CPU_SECONDS} s or too much memory to compile"
    if trial.returncode:
        raise RuntimeError(f"the grammar's trial failed: {trial.stderr.decode(errors='replace')}")
    return excerpt(" ".join(_POSITION_IN_GRAMMAR.sub("", trial.stdout.decode()).split()), 300)


class GrammarChecker:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MOST_RUNNING, "grammar")
        self._faults: dict[bytes, str] = {}
        self._trials: dict[bytes, asyncio.Future[str]] = {}

    async def check(self, grammar: str, param: str) -> None:
        """Raises `RequestError`, naming `param`, unless the grammar is safe to send to a worker."""
        source = grammar.encode()
        key = hashlib.sha256(source).digest()
        fault = self._faults.get(key)
        if fault is None:
            fault = await asyncio.shield(self._trials.get(key) or self._start(key, source))
        if fault:
            raise invalid(param, f"the schema cannot be used: {fault}")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _start(self, key: bytes, source: bytes) -> asyncio.Future[str]:
        if len(self._trials) >= _MOST_WAITING:
            raise RequestError(Code.OVERLOADED, "too many new schemas are waiting to be compiled")

        def remember(trial: asyncio.Future[str]) -> None:
            del self._trials[key]
            if not trial.cancelled() and trial.exception() is None:
                self._faults[key] = trial.result()
            if len(self._faults) > _MOST_REMEMBERED:
                del self._faults[next(iter(self._faults))]

        trial = self._trials[key] = asyncio.wrap_future(self._threads.submit(_trial, source))
        trial.add_done_callback(remember)
        return trial
