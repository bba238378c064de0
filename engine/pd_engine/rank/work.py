"""The thread that computes: it loads the model, and then runs the leader's steps and copies."""

import gc
import os
import socket
from collections.abc import Callable
from queue import SimpleQueue

from pd_engine.models.config import partition_of
from pd_engine.models.overrides import read_model
from pd_engine.protocol.commands import Allocate, Command, Load, Report, Warned
from pd_engine.protocol.errors import WarningReason
from pd_engine.rank.progress import Progress
from pd_engine.settings import WorkerSettings
from pd_engine.transport.interface import Transport


def work(
    settings: WorkerSettings,
    rank: int,
    store: socket.socket | None,
    commands: SimpleQueue[Command],
    report: Callable[[Report], None],
    allocated: Callable[[Transport, str], None],
) -> None:
    """Ends only by raising."""
    load = commands.get()
    assert isinstance(load, Load)
    # A model or a shape that cannot work is refused before the seconds that torch takes to import.
    files, config = read_model(settings)
    partition_of(config, settings.shape, rank)

    # OpenMP reads this as torch loads. By default its idle threads spin on other workers' cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # Importing torch makes many objects and little garbage, so collecting meanwhile only costs time.
    gc.disable()
    from pd_engine.rank.budget import STEP_HINT, explaining_exhaustion
    from pd_engine.rank.device import claim_device
    from pd_engine.rank.group import join_group
    from pd_engine.rank.startup import Startup
    from pd_engine.rank.step_loop import run_steps
    from pd_engine.transport.factory import check_transport, open_transport

    gc.freeze()
    gc.enable()
    device = claim_device(settings, rank)
    check_transport(settings, device.index)
    group = join_group(settings, rank, device, load.store, store)
    startup = Startup(settings, files, config, group, device, Progress(report))
    report(startup.report())

    allocate = commands.get()
    assert isinstance(allocate, Allocate)
    cache = startup.allocate(allocate)
    transport = open_transport(settings, startup.geometry, rank, cache.memory)
    runner = startup.runner(cache, transport.digests)
    if startup.fallback:
        remedy = "Run `pd-engine doctor` on that node"
        message = f"torch's slower kernels serve, because {startup.fallback}. {remedy}"
        report(Warned(WarningReason.KERNEL_FALLBACK, message))
    # Otherwise each full collection walks all of the model's objects, in the middle of a stream.
    gc.collect()
    gc.freeze()
    allocated(transport, startup.model.kernels.name)

    with explaining_exhaustion("a step", STEP_HINT):
        run_steps(commands, runner, cache, report)
