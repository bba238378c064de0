"""A process that is only a KV cache and a transport, for the `transports` stage to drive.

It is a process of its own because a read must cross between two, and because NIXL cannot be shut down.
"""

import ctypes
import multiprocessing
import os
import queue
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Self

from pd_engine.doctor.check import REPORT_A_BUG, CheckError
from pd_engine.protocol.commands import Read, ReadEnded
from pd_engine.protocol.errors import FatalError
from pd_engine.protocol.topology import Geometry, Shape, Source
from pd_engine.settings import WorkerSettings
from pd_engine.transport.buffer import HostBuffer
from pd_engine.transport.factory import open_transport, transport_over

GEOMETRY = Geometry(layers=32, kv_heads=8, head_size=128, block_size=16, item_bytes=2)
"""An 8B Llama's, whose blocks are 2 MiB."""
_BLOCKS_PER_READ = 32
_WORDS_PER_BLOCK = GEOMETRY.block_bytes // 4


class PeerConfig(NamedTuple):
    settings: WorkerSettings
    gpu: int | None
    blocks: int
    environment: dict[str, str]
    log: Path


class PeerProcess:
    """The stage's side. `call` runs a method of `_PeerCache` in the process, within a time limit."""

    def __init__(self, config: PeerConfig, seconds: float) -> None:
        self._name, self._log, self._seconds = config.settings.name, config.log, seconds
        self._log.touch()
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(config, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._pipe.close()

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def call(self, method: str, *arguments: object) -> Any:
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(self._seconds):
                found = f"the {self._name} did not finish `{method}` in {self._seconds:.0f} s"
                raise CheckError(found, "check the UCX_ variables, or use the other transport")
            error, result = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise CheckError(f"the {self._name} crashed in `{method}`", REPORT_A_BUG) from None
        if error:
            raise CheckError(*error)
        return result


class _PeerCache:
    """Uses numpy on a CPU, which spares each process the seconds that torch takes to import."""

    def __init__(self, config: PeerConfig) -> None:
        self._config = config
        shape = config.blocks, _WORDS_PER_BLOCK
        self._arrays: Any
        self._words: Any
        if config.gpu is None:
            import numpy as np

            self._arrays, self._words = np, np.zeros(shape, np.int32)
            buffer = HostBuffer(self._words.reshape(-1).view(np.uint8))
            self._transport = transport_over(config.settings, GEOMETRY, 0, buffer)
        else:
            import torch

            from pd_engine.transport.allocation import empty_shareable

            torch.cuda.set_device(config.gpu)
            device = torch.device("cuda", config.gpu)
            self._arrays, self._words = torch, empty_shareable(shape, torch.int32, device)
            self._transport = open_transport(config.settings, GEOMETRY, 0, self._words)

    def export(self) -> Source:
        """Gives every 32-bit word of the cache a value of its own."""
        for block in range(self._config.blocks):
            self._words[block] = self._pattern(block)
        self._wait_for_device()
        incarnation, endpoint = self._config.settings.incarnation, self._transport.endpoint
        return Source(incarnation, "", Shape(), self._config.blocks, [endpoint])

    def read_all(self, source: Source) -> tuple[float, int]:
        """Reads each block into the place of the next. Returns the seconds, and the wrong blocks."""
        blocks = list(range(self._config.blocks))
        theirs = blocks[-1:] + blocks[:-1]
        self._words[:] = 0
        self._wait_for_device()
        self._transport.add_source(source)
        ended: queue.SimpleQueue[ReadEnded] = queue.SimpleQueue()
        starts = range(0, len(blocks), _BLOCKS_PER_READ)
        started = time.perf_counter()
        for start in starts:
            part = slice(start, start + _BLOCKS_PER_READ)
            read = Read(start, source.incarnation, theirs[part], blocks[part])
            self._transport.read(read, ended.put)
        failures = [ended.get().failure for _ in starts]
        seconds = time.perf_counter() - started
        if failure := next(filter(None, failures), None):
            remedy = "see the transport's errors in the detail, and check the UCX_ variables"
            raise CheckError(failure.message, remedy)
        wrong = sum(bool((self._words[b] != self._pattern(theirs[b])).any()) for b in blocks)
        return seconds, wrong

    def forget(self, source: Source) -> None:
        self._transport.forget_source(source.incarnation)

    def free_gpu_bytes(self, gpu: int) -> int:
        return int(self._arrays.cuda.mem_get_info(gpu)[0])

    def _pattern(self, block: int) -> Any:
        first = 1 + block * _WORDS_PER_BLOCK
        place = {} if self._config.gpu is None else {"device": self._words.device}
        return self._arrays.arange(
            first, first + _WORDS_PER_BLOCK, dtype=self._words.dtype, **place
        )

    def _wait_for_device(self) -> None:
        if self._config.gpu is not None:
            self._arrays.cuda.synchronize()


def _serve(config: PeerConfig, pipe: Connection) -> None:
    os.environ.update(config.environment)
    log = os.open(config.log, os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):  # UCX prints to the standard output.
        os.dup2(log, descriptor)
    try:
        cache = _PeerCache(config)
        while True:
            method, arguments = pipe.recv()
            result = getattr(cache, method)(*arguments)
            ctypes.CDLL(None).fflush(
                None
            )  # C buffers what UCX prints, and the stage reads it next.
            pipe.send((None, result))
    except Exception as error:
        pipe.send((_found_and_remedy(error), None))
        pipe.recv()  # The stage may have yet to send the call that this answers.
    finally:
        os._exit(0)


def _found_and_remedy(error: Exception) -> tuple[str, str]:
    if isinstance(error, CheckError):
        return str(error), error.remedy
    if isinstance(error, FatalError):
        found, _, remedy = error.message.partition("; ")
        return found, remedy or "the way out is given in brackets"
    traceback.print_exc()
    return f"{type(error).__name__}: {error}".partition("\n")[0], REPORT_A_BUG
