"""A server under test: its processes, what they cost, and how to keep them out of each other's way."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_TOKENS = 4096
KV_TOKENS = 16384
"""The size of every worker's KV cache, ours and the peer's."""
OUTPUT = Path("build/bench")
LIFETIME_SECONDS = 3600
POLL_SECONDS = 0.02
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class BenchmarkError(Exception):
    """A comparison cannot give a sound figure."""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def halves_of_the_cores() -> tuple[list[int], list[int]]:
    cores = sorted(os.sched_getaffinity(0))
    half = len(cores) // 2
    if not half:
        raise BenchmarkError("this comparison needs two cores")
    return cores[:half], cores[half : 2 * half]


def bind(processes: Iterable[psutil.Process], cores: Iterable[int]) -> None:
    """Confines every thread of these processes to `cores`. Threads that start later inherit that."""
    allowed = set(cores)
    for process in processes:
        for thread in process.threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, allowed)


class Server:
    """Some programs that together answer at `url`. Leaving the `with` block ends them all."""

    def __init__(self, name: str, model: str = MODEL) -> None:
        self.name, self.model = name, model
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = OUTPUT / f"{name}.log"
        self.api_key = ""
        self.startup_seconds = 0.0
        self._programs: list[subprocess.Popen[bytes]] = []
        self._started_at = time.monotonic()
        OUTPUT.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        processes = self.processes()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for program in self._programs:
            program.wait()

    def launch(self, command: Sequence[object], environment: Mapping[str, str] = {}) -> int:
        """Returns the program's process id."""
        with self.log.open("a") as log:
            program = subprocess.Popen(
                [str(word) for word in command],
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # The kernel sends SIGHUP to an orphaned process group that has a stopped member.
                # With a session of its own, a paused server cannot bring that upon this program.
                start_new_session=True,
            )
        self._programs.append(program)
        return program.pid

    def check_progress(self) -> None:
        if any(program.poll() is not None for program in self._programs):
            raise BenchmarkError(f"{self.name} has exited; see {self.log}")
        if time.monotonic() - self._started_at > LIFETIME_SECONDS:
            raise BenchmarkError(f"{self.name} does not answer; see {self.log}")

    def wait_for(self, url: str, body: Mapping[str, object] | None = None) -> bytes:
        """Repeats the request until `url` answers with 200, and returns the answer."""
        data = json.dumps(body).encode() if body else None
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        request = urllib.request.Request(url, data, {"Content-Type": "application/json", **key})
        while True:
            with suppress(OSError), _DIRECT.open(request, timeout=300) as reply:
                return bytes(reply.read())
            self.check_progress()
            time.sleep(POLL_SECONDS)

    def wait_for_first_answer(self) -> None:
        self.wait_for(f"{self.url}/health")
        question = {"model": self.model, "prompt": "The capital of France is", "max_tokens": 2}
        self.wait_for(f"{self.url}/v1/completions", question)
        self.startup_seconds = time.monotonic() - self._started_at

    def processes(self) -> list[psutil.Process]:
        found: list[psutil.Process] = []
        for program in self._programs:
            if program.poll() is None:
                root = psutil.Process(program.pid)
                found += [root, *root.children(recursive=True)]
        return found

    def memory_bytes(self) -> int:
        """Proportional set size, which divides a shared page among the processes that map it."""
        return sum(process.memory_full_info().pss for process in self.processes())

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes())

    def pause(self) -> None:
        """Some servers spin when idle, which would slow the one that is being measured."""
        for process in self.processes():
            process.suspend()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        for process in reversed(self.processes()):
            process.resume()
        self.wait_for(f"{self.url}/health")
        yield
        self.pause()
