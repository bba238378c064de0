"""What only the TCP transport has: its guards, its timeout, and its staging of device memory."""

import contextlib
import os
import queue
import random
import socket
import threading
import uuid

import msgspec
import numpy as np
import pytest

from pd_engine.protocol.commands import Read
from pd_engine.protocol.errors import Code
from pd_engine.protocol.topology import Shape, Source
from pd_engine.settings import WorkerSettings
from pd_engine.transport import tcp_server, tcp_stream
from pd_engine.transport.buffer import HostBuffer
from pd_engine.transport.connector import NixlEndpoint, RankId, TcpEndpoint
from pd_engine.transport.factory import open_transport, transport_over
from pd_engine.transport.tcp_stream import COUNT, GREETING, RANGE, Stream
from tests.engine.transport.ranks import BLOCKS, GEOMETRY, whole_cache

CACHE = whole_cache(3)


def settings_of(**given):
    incarnation = uuid.uuid4().hex
    fields = {
        "role": "decode",
        "name": "w",
        "incarnation": incarnation,
        "model": "none",
        "secret": "s",
    }
    return WorkerSettings(**fields | {"transport": "Tcp", "transfer_seconds": 120} | given)


def serving(memory):
    settings = settings_of()
    endpoint = transport_over(settings, GEOMETRY, 0, memory).endpoint
    return Source(settings.incarnation, "", Shape(), BLOCKS, [endpoint])


@pytest.fixture(scope="module")
def source():
    return serving(HostBuffer(CACHE.reshape(-1)))


def read_with(transport, source, blocks=(0,), digests=(), times=1):
    """Returns each read's failure."""
    ended = queue.Queue()
    transport.add_source(source)
    for number in range(times):
        transport.read(Read(number, source.incarnation, blocks, blocks, list(digests)), ended.put)
    failures = [ended.get(timeout=120).failure for _ in range(times)]
    transport.forget_source(source.incarnation)
    return failures


def read(source, **settings):
    cache = np.zeros_like(CACHE)
    transport = transport_over(settings_of(**settings), GEOMETRY, 0, HostBuffer(cache.reshape(-1)))
    [failure] = read_with(transport, source)
    assert np.array_equal(cache[0], CACHE[0]) if failure is None else not cache.any()
    return failure


def connect(source):
    endpoint = msgspec.msgpack.decode(source.endpoints[0], type=TcpEndpoint)
    return socket.create_connection((endpoint.host, endpoint.port), timeout=120)


def rest_of(connection):
    received = b""
    with contextlib.suppress(ConnectionError):
        while data := connection.recv(1 << 16):
            received += data
    return received


def pointing_at(source, endpoint):
    return msgspec.structs.replace(source, endpoints=[msgspec.msgpack.encode(endpoint)])


@pytest.mark.parametrize("secret", ["", "a guess"])
def test_a_reader_without_the_secret_gets_no_kv(source, secret):
    assert read(source) is None
    assert "the secrets differ" in read(source, secret=secret).message


def test_a_reader_that_means_an_earlier_owner_of_the_port_gets_no_kv(source):
    failure = read(msgspec.structs.replace(source, incarnation="earlier"))
    assert failure.code is Code.KV_TRANSFER_FAILED
    assert "another worker" in failure.message


def test_a_strangers_bytes_get_only_the_greeting(source):
    """They are random, or a well-formed request after a guessed proof."""
    chance = random.Random(8)
    for _ in range(100):
        with connect(source) as connection:
            request = chance.choice([b"", COUNT.pack(1) + RANGE.pack(0, 4096)])
            with contextlib.suppress(OSError):
                connection.sendall(
                    chance.randbytes(chance.choice([0, 1, 63, 64, 64, 5000])) + request
                )
                connection.shutdown(socket.SHUT_WR)
            assert len(rest_of(connection)) <= len(GREETING) + 32
    assert read(source) is None


def test_strangers_that_say_nothing_do_not_keep_a_reader_out(source, monkeypatch):
    monkeypatch.setattr(tcp_server, "_MAX_UNAUTHENTICATED", 4)
    monkeypatch.setattr(tcp_server, "_HANDSHAKE_SECONDS", 600)
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(connect(source)) for _ in range(10)]
        assert read(source) is None
        assert len(rest_of(strangers[0])) <= len(GREETING) + 32


def test_a_moment_without_threads_costs_only_the_reader_that_came_in_it(monkeypatch):
    """As at a pod's limit of process ids."""

    def refuse(_):
        raise RuntimeError("can't start new thread")

    source = serving(HostBuffer(CACHE.reshape(-1)))
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with connect(source) as connection:
            connection.settimeout(10)
            assert rest_of(connection) == b""
    assert read(source) is None


def test_even_with_the_secret_nothing_outside_the_cache_can_be_read(source):
    chance = random.Random(8)
    ranges = [(CACHE.nbytes, 1), (CACHE.nbytes - 1, 2), (0, CACHE.nbytes + 1), (2**64 - 1, 2)]
    requests = [COUNT.pack(2) + RANGE.pack(0, 1) + RANGE.pack(*span) for span in ranges]
    requests += [COUNT.pack(0), COUNT.pack(2**32 - 1), *(chance.randbytes(40) for _ in range(50))]
    requests += [COUNT.pack(2) + chance.randbytes(2 * RANGE.size) for _ in range(50)]
    for request in requests:
        with connect(source) as connection:
            stream = Stream(connection)
            stream.prove_as_reader("s", RankId(source.incarnation, 0))
            stream.send(request)
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
            assert rest_of(connection) == b""
    assert read(source) is None


@pytest.mark.parametrize("greeting", [b"", GREETING])
def test_an_impostor_can_write_nothing_into_the_cache(source, greeting):
    def pretend():
        connection, _ = listener.accept()
        with connection, contextlib.suppress(OSError):
            connection.sendall(greeting + os.urandom(200_000))
            rest_of(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=pretend, daemon=True).start()
        failure = read(pointing_at(source, TcpEndpoint(*listener.getsockname())))
    assert failure.code is Code.KV_TRANSFER_FAILED


def test_a_silent_source_times_out_every_read_that_waits_for_it(source):
    memory = HostBuffer(np.zeros(CACHE.nbytes, np.uint8))
    transport = transport_over(settings_of(transfer_seconds=0.5), GEOMETRY, 0, memory)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        failures = read_with(
            transport, pointing_at(source, TcpEndpoint(*silent.getsockname())), times=9
        )
    assert [failure.code for failure in failures] == [Code.KV_TRANSFER_TIMEOUT] * 9


def test_a_source_with_another_transport_is_named(source):
    failure = read(pointing_at(source, NixlEndpoint(b"", 0, None)))
    assert "prefill uses the Nixl transport and decode Tcp" in failure.message
    assert "no usable endpoint" in read(pointing_at(source, "nonsense")).message


def test_staged_memory_reads_and_serves_the_same_bytes(monkeypatch):
    """The path that a GPU's cache takes, here over tensors on the CPU, in many batches."""
    import torch

    from pd_engine.transport.device_buffer import DeviceBuffer

    monkeypatch.setattr(tcp_stream, "_BATCH_BYTES", 100_001)
    source = serving(DeviceBuffer(torch.from_numpy(CACHE.copy()).view(-1)))
    with torch.inference_mode():
        cache = torch.zeros(CACHE.shape, dtype=torch.uint8)
    transport = transport_over(settings_of(), GEOMETRY, 0, DeviceBuffer(cache.view(-1)))
    blocks = [4, 5, 6, 90, 2]
    plain = open_transport(
        settings_of(), GEOMETRY, 0, torch.from_numpy(CACHE.copy()).view(torch.bfloat16)
    )
    assert read_with(transport, source, blocks, [[each] for each in plain.digests(blocks)]) == [
        None
    ]
    expected = np.zeros_like(CACHE)
    expected[blocks] = CACHE[blocks]
    assert np.array_equal(cache.numpy(), expected)
