"""The thread that computes: it loads the model, then runs steps and copies in the order sent."""

import gc
import os
import socket
from collections.abc import Callable
from queue import SimpleQueue

from pd_engine.checkpoint.files import locate
from pd_engine.models.config import parse_config, partition_of
from pd_engine.protocol.commands import Allocate, Copy, Load, Report, Step
from pd_engine.settings import WorkerSettings
from pd_engine.transport.interface import Transport

Job = Load | Allocate | Step | Copy


def work(
    settings: WorkerSettings,
    rank: int,
    store: socket.socket | None,
    jobs: SimpleQueue[Job],
    report: Callable[[Report], None],
    allocated: Callable[[Transport, str], None],
) -> None:
    """Ends only by raising."""
    load = jobs.get()
    assert isinstance(load, Load)
    # A model or a shape that cannot work is refused before the seconds that torch takes to import.
    files = locate(settings.model, settings.model_revision)
    config = parse_config(files.config(), settings.dtype, settings.max_context_tokens)
    partition_of(config, settings.shape, rank)

    # OpenMP reads this as torch loads. By default its idle threads spin on other workers' cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    from pd_engine.rank.budget import STEP_HINT, explaining_exhaustion
    from pd_engine.rank.device import claim_device
    from pd_engine.rank.group import meet
    from pd_engine.rank.startup import Startup
    from pd_engine.transport.factory import check_transport, open_transport

    device = claim_device(settings, rank)
    check_transport(settings, device.index)
    group = meet(settings, rank, device, load.store, store)
    startup = Startup(settings, files, config, group, device)
    report(startup.report())

    allocate = jobs.get()
    assert isinstance(allocate, Allocate)
    cache = startup.allocate(allocate)
    transport = open_transport(settings, config.geometry(settings.block_size), rank, cache.blocks)
    runner = startup.runner(cache, transport.digests)
    # Otherwise each full collection walks all of torch's objects, in the middle of a stream.
    gc.collect()
    gc.freeze()
    allocated(transport, startup.model.kernels.name)

    with explaining_exhaustion("a step", STEP_HINT):
        while True:
            match job := jobs.get():
                case Step():
                    report(runner.step(job))
                case Copy():
                    report(cache.copy(job))
                case _:
                    raise AssertionError(f"{job} came after start-up")
