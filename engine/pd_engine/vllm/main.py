"""`pd-engine worker`, where the engine is vLLM."""

import logging
from contextlib import AsyncExitStack

from msgspec.structs import replace

from pd_engine import lifetime
from pd_engine.leader.shell import Links
from pd_engine.lifetime import on_termination, spawn
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.settings import WorkerSettings
from pd_engine.vllm.follower import Follower
from pd_engine.vllm.processes import Processes
from pd_engine.vllm.ready_port import ready_port
from pd_engine.vllm.shell import AdapterShell

log = logging.getLogger(__name__)


def start(settings: WorkerSettings) -> None:
    processes = Processes(settings)
    if settings.lifeline_fd is not None:
        lifetime.exit_with_parent(settings.lifeline_fd, processes.kill)
    lifetime.run(_run(settings, processes), replace(settings, lifeline_fd=None))


async def _run(settings: WorkerSettings, processes: Processes) -> None:
    worker: AdapterShell | Follower

    def pod_lost(index: int, reason: str) -> None:
        worker.end(FatalError(Cause.RANK_LOST, f"pod {index} was lost: {reason}"))

    async def run_vllm() -> None:
        worker.end(await processes.run())

    async def become_ready() -> None:
        try:
            await worker.start()
            await stack.enter_async_context(ready_port(settings))
        except FatalError as error:
            worker.end(error)
        else:
            log.info("ready")

    async with AsyncExitStack() as stack:
        if settings.pod_index:
            worker = Follower(settings, processes)
            spawn(worker.watch())
        else:
            worker = AdapterShell(settings, processes)
            stack.push_async_callback(Links(worker, pod_lost).close)
            spawn(worker.tick_forever())
        on_termination(worker.drain)
        spawn(become_ready())
        if settings.vllm_command:
            spawn(run_vllm())
        error = await worker.outcome
    if error or settings.vllm_command:
        processes.kill()
    if error:
        raise error
