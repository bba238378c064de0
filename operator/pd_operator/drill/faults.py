"""Injects a fault by running `send_signals` where the victim runs: on this machine, or in its pod."""

import asyncio
import inspect
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Protocol, Self

from pd_admin.fleet import FleetView, WorkerView
from pd_operator.api.names import ENGINE_CONTAINER
from pd_operator.drill import send_signals
from pd_operator.loadgen.errors import RunError

_EXEC_SECONDS = 30


class Fault(StrEnum):
    NONE = "none"
    """Sends no signal, but still checks that the victim's processes can be reached."""
    KILL = "kill"
    FREEZE = "freeze"


@dataclass(frozen=True)
class Victim:
    name: str
    marker: str
    """A `NAME=value` that is in the environment of the victim's processes and of no others."""
    pids: list[int]
    pod: str = ""

    @classmethod
    def worker(cls, worker: WorkerView, *, in_pod: bool = False) -> Self:
        """If the worker has several pods, the victim is the first one, which runs the leader."""
        ranks, pod = worker.rank_pids, ""
        if in_pod:
            ranks, pod = ranks[: len(ranks) // len(worker.pods)], worker.pods[0].name
        marker = f"PDCLUSTER_INCARNATION={worker.incarnation}"
        return cls(worker.name, marker, [worker.pid, *ranks], pod)

    @classmethod
    def coordinator(cls, fleet: FleetView) -> Self:
        return cls("coordinator", f"PDCLUSTER_CLUSTER={fleet.cluster}", [fleet.pid])


class FaultInjector(Protocol):
    def __call__(
        self, victim: Victim, fault: Fault, at_most_seconds: float, /
    ) -> AbstractAsyncContextManager[None]:
        """The fault has happened once the `with` block is entered. A freeze ends with the block."""


@asynccontextmanager
async def inject_locally(
    victim: Victim, fault: Fault, at_most_seconds: float
) -> AsyncIterator[None]:
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        *_arguments(victim, fault, at_most_seconds),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,  # This keeps the terminal's Ctrl-C and Ctrl-Z from reaching it.
    )
    assert process.stdin and process.stdout
    try:
        _expect_ok(victim, (await process.stdout.readline()).decode())
        yield
    finally:
        process.stdin.close()
        await process.wait()


def pod_injector(configuration: Any, namespace: str) -> FaultInjector:
    """`configuration` must belong to a `kubernetes` client that is allowed to create `pods/exec`."""
    from kubernetes.client import ApiClient, CoreV1Api
    from kubernetes.client.exceptions import ApiException
    from kubernetes.stream import stream
    from websocket import WebSocketException

    @asynccontextmanager
    async def inject(victim: Victim, fault: Fault, at_most_seconds: float) -> AsyncIterator[None]:
        try:
            # `stream` alters the client that it is given, so it gets one of its own.
            channel = await asyncio.to_thread(
                stream,
                CoreV1Api(ApiClient(configuration)).connect_get_namespaced_pod_exec,
                victim.pod,
                namespace,
                container=ENGINE_CONTAINER,
                command=["python", *_arguments(victim, fault, at_most_seconds)],
                stdin=True,
                stdout=True,
                stderr=True,
                _preload_content=False,
            )
        except ApiException as error:
            raise RunError(f"cannot exec in pod {victim.pod}: {error.reason}") from None
        try:
            said = await asyncio.to_thread(channel.readline_stdout, _EXEC_SECONDS)
            refusal = channel.read_stderr(0)
            # A kill ends the container, which may end `send_signals` before it prints anything.
            if refusal or fault is not Fault.KILL:
                _expect_ok(victim, said or refusal)
            yield
        finally:
            with suppress(OSError, WebSocketException):
                if channel.is_open():
                    channel.write_stdin("\n")
                    await asyncio.to_thread(channel.run_forever, _EXEC_SECONDS)
                channel.close()

    return inject


def _arguments(victim: Victim, fault: Fault, seconds: float) -> list[str]:
    source = inspect.getsource(send_signals)
    return ["-I", "-S", "-c", source, fault, victim.marker, str(seconds), *map(str, victim.pids)]


def _expect_ok(victim: Victim, said: str) -> None:
    if said.strip() != "ok":
        raise RunError(f"cannot reach {victim.name}: {said.strip() or 'no answer'}")
