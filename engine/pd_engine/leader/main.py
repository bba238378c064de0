"""`pd-engine worker`: a pod's ranks and, in the worker's first pod, its leader."""

import asyncio
import logging
import signal

from pd_engine.leader.core import Leader
from pd_engine.leader.pod import Pod
from pd_engine.leader.shell import LeaderShell, Links
from pd_engine.lifetime import on_termination, spawn
from pd_engine.link.address import Address
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.settings import WorkerSettings

log = logging.getLogger(__name__)

EXIT_REPORT_SECONDS = 0.2
"""A rank's link and process end a moment apart. Wait this long for both, to give the best reason."""


async def run(settings: WorkerSettings) -> None:
    ranks, pods = settings.shape.ranks, settings.pod_count
    if min(ranks, pods) < 1 or ranks % pods or not 0 <= settings.pod_index < pods:
        message = f"pod {settings.pod_index} of {pods} cannot run an equal share of {ranks} ranks"
        raise FatalError(Cause.INVALID_TOPOLOGY, message)
    await (_run_leader_pod(settings) if settings.pod_index == 0 else _run_other_pod(settings))


async def _run_leader_pod(settings: WorkerSettings) -> None:
    shell = LeaderShell(settings, Leader)
    on_termination(shell.drain)

    async def link_lost(rank: int, reason: str) -> None:
        if process := pod.ranks.get(rank):
            await asyncio.wait([process.exited], timeout=EXIT_REPORT_SECONDS)
            if process.exited.done():
                shell.end(process.exit_error())
        shell.end(FatalError(Cause.RANK_LOST, f"rank {rank} was lost: {reason}"))

    async def watch_processes() -> None:
        process = await pod.first_exit()
        await asyncio.sleep(EXIT_REPORT_SECONDS)
        shell.end(process.exit_error())

    async def announce() -> None:
        await shell.loaded.wait()
        await pod.show_ready()
        assert shell.core.serving
        offer = shell.core.serving.offer
        tokens = offer.source.blocks * offer.block_size
        log.info("ready, with KV for %d tokens, handed over by %s", tokens, offer.transport)

    links = Links(shell, lambda rank, reason: spawn(link_lost(rank, reason)))
    pod = Pod(settings, str(Address(settings.host, links.port)))
    for job in (shell.tick_forever(), watch_processes(), announce()):
        spawn(job)

    error = await shell.outcome
    await asyncio.gather(links.close(), pod.end(grace_seconds=0 if error else 0.5))
    if error:
        raise error


async def _run_other_pod(settings: WorkerSettings) -> None:
    """Runs a pod with no leader: passes SIGTERM on to its ranks, and exits when one of them does."""
    pod = Pod(settings, str(Address(settings.leader_host, settings.rank_port)))

    def drain() -> None:
        for process in pod.ranks.values():
            process.send_signal(signal.SIGTERM)

    async def announce() -> None:
        for process in pod.ranks.values():
            await process.loaded.wait()
        await pod.show_ready()

    on_termination(drain)
    spawn(announce())
    first = await pod.first_exit()
    await pod.end(grace_seconds=EXIT_REPORT_SECONDS)
    if first.exited.result() not in (0, -signal.SIGTERM):
        raise first.exit_error()
