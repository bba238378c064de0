"""Ranks that are only a cache and a transport, each in a process, driven through pipes.

Processes, because the tests freeze and kill them, and because a NIXL agent can never be destroyed.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import msgspec
import numpy as np

from pd_engine.protocol.commands import Read, ReadEnded
from pd_engine.protocol.topology import Geometry, Shape, Source, shard_of
from pd_engine.settings import WorkerSettings
from pd_engine.transport import nixl_connector
from pd_engine.transport.buffer import HostBuffer
from pd_engine.transport.factory import transport_over
from tests.support.relay import Relay
from tests.support.relay_endpoints import data_port, rerouted

GEOMETRY = Geometry(layers=5, kv_heads=3, head_size=32, block_size=16, item_bytes=4)
BLOCKS = 256


def whole_cache(seed):
    """`[blocks, heads, layers, cell]`, as one rank that held everything would have it."""
    shape = BLOCKS, GEOMETRY.kv_heads, GEOMETRY.layers, GEOMETRY.cell_bytes
    return np.frombuffer(np.random.default_rng(seed).bytes(np.prod(shape)), np.uint8).reshape(shape)


def part_of(cache, shape, rank):
    layers, heads = shard_of(GEOMETRY, shape, rank)
    return cache[:, heads.start : heads.stop, layers.start : layers.stop].copy()


class Rank:
    def __init__(self, settings, rank, seed, environment):
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=Path(__file__).parents[3],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | environment,
        )
        self.pid = self._process.pid
        self.ended, self._answers = queue.Queue(), queue.Queue()
        self._numbers = iter(range(10**9))
        self._send((settings, rank, seed))
        threading.Thread(target=self._listen, daemon=True).start()

    def call(self, name, *arguments):
        self._send((name, arguments))
        return self._answers.get(timeout=120)

    def start_read(self, source, source_blocks, blocks, digests=()):
        number = next(self._numbers)
        self.call("read", Read(number, source, list(source_blocks), list(blocks), list(digests)))
        return number

    def wait(self, number):
        ended = self.ended.get(timeout=120)
        assert ended.number == number
        return ended.failure

    def read(self, *arguments):
        return self.wait(self.start_read(*arguments))

    def kill(self):
        with self._process:
            self._process.kill()

    def _send(self, message):
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()

    def _listen(self):
        with os.fdopen(os.dup(self._process.stdout.fileno()), "rb") as pipe:
            while pipe.peek(1):
                message = pickle.load(pipe)
                (self.ended if isinstance(message, ReadEnded) else self._answers).put(message)


class Worker:
    def __init__(self, transport, shape=Shape(), seed=None, tls="tcp", ucx=(), **settings):  # noqa: B008
        """Its cache is `whole_cache(seed)`, or zeros."""
        self.shape, self.incarnation = shape, uuid.uuid4().hex[:8]
        settings = WorkerSettings(
            role="decode",
            name="worker",
            incarnation=self.incarnation,
            model="none",
            transport=transport,
            tensor_parallel=shape.tensor,
            pipeline_parallel=shape.pipeline,
            **{"secret": "s", "transfer_seconds": 600} | settings,
        )
        self.relays = []
        environment = {"UCX_TLS": tls, "OPENBLAS_NUM_THREADS": "1"} | dict(ucx)
        self.ranks = [Rank(settings, rank, seed, environment) for rank in range(shape.ranks)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for rank in self.ranks:
            rank.kill()
        for relay in self.relays:
            relay.close()

    def source(self):
        """Through a relay for each rank, always the same: see `relay_endpoints`."""
        source, endpoints = self.direct_source(), []
        for index, endpoint in enumerate(source.endpoints):
            port = data_port(endpoint, self.ranks[index].pid)
            if index == len(self.relays):
                self.relays.append(Relay(port, spare_target=True))
            endpoints.append(rerouted(endpoint, port, self.relays[index].port))
        return msgspec.structs.replace(source, endpoints=endpoints)

    def direct_source(self):
        endpoints = [rank.call("endpoint") for rank in self.ranks]
        return Source(self.incarnation, "", self.shape, BLOCKS, endpoints)


def _serve():
    sys.modules["torch"] = None  # Or NIXL spends seconds importing it, to ask for CUDA's version.
    # UCX logs to the standard output.
    pipe, lock = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)

    def say(message):
        with lock:
            pickle.dump(message, pipe)
            pipe.flush()

    def idle_share():
        started = time.process_time()
        time.sleep(0.5)
        return (time.process_time() - started) / 0.5

    settings, rank, seed = pickle.load(sys.stdin.buffer)
    cache = part_of(whole_cache(seed or 0), settings.shape, rank)
    if seed is None:
        cache.fill(0)
    transport = transport_over(settings, GEOMETRY, rank, HostBuffer(cache.reshape(-1)))
    calls = {
        "endpoint": lambda: transport.endpoint,
        "read": lambda read: transport.read(read, say),
        "cache": lambda: cache,
        "clear": lambda: cache.fill(0),
        "idle_share": idle_share,
        "keep_peers": lambda count: setattr(nixl_connector, "_KEPT_PEERS", count),
    }
    while sys.stdin.buffer.peek(1):
        name, arguments = pickle.load(sys.stdin.buffer)
        say((calls.get(name) or getattr(transport, name))(*arguments))
    os._exit(0)


if __name__ == "__main__":
    _serve()
