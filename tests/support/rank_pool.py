"""Processes that each run one rank's runner, and regroup for any shape without importing torch anew."""

import multiprocessing
import os
import socket

import torch
import torch.distributed as dist

from pd_engine.rank.group import join_group
from tests.support.ranks import poisoned_cache, settings_for, start

_DEADLINE_SECONDS = 120


class RankPool:
    def __init__(self, size, device="cpu"):
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, device, theirs), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def load(self, model, shape, **fields):
        """Returns each rank's `Loaded`."""
        self.shape = shape
        fields |= {"tensor_parallel": shape.tensor, "pipeline_parallel": shape.pipeline}
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = f"127.0.0.1:{listener.getsockname()[1]}"
            for rank in range(shape.ranks):
                self.send(rank, (model, fields, address, None if rank else listener))
        return [self.receive(rank) for rank in range(shape.ranks)]

    def step(self, step):
        """Returns the sampling rank's report."""
        for rank in range(self.shape.ranks):
            self.send(rank, step)
        reports = [self.receive(rank) for rank in range(self.shape.ranks)]
        sampled = reports.pop(self.shape.sampling_rank)
        assert not any(report.samples or report.failures for report in reports)
        return sampled

    def send(self, rank, command):
        self._pipes[rank].send(command)

    def receive(self, rank):
        assert self._pipes[rank].poll(_DEADLINE_SECONDS), f"rank {rank} does not answer"
        return self._pipes[rank].recv()

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def _serve(rank, device, pipe):
    device = torch.device("cuda", rank) if device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    runner = None
    while True:
        try:
            command = pipe.recv()
        except EOFError:
            os._exit(0)
        if not isinstance(command, tuple):
            pipe.send(runner.step(command))
            continue
        runner = None
        if dist.is_initialized():
            dist.destroy_process_group()
        model, fields, address, listener = command
        group = join_group(settings_for(model, **fields), rank, device, address, listener)
        startup = start(model, group, device, **fields)
        loaded = startup.report()
        runner = startup.runner(poisoned_cache(startup), None)
        pipe.send(loaded)
