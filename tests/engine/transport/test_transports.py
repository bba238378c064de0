"""One suite for NIXL and for TCP, between real processes."""

import os
import signal
import socket
import time

import msgspec
import numpy as np
import psutil
import pytest

from pd_engine.protocol.errors import Code
from pd_engine.protocol.topology import Shape
from pd_engine.settings import WorkerSettings
from pd_engine.transport import ucx
from tests.engine.transport.ranks import BLOCKS, Worker, part_of, whole_cache
from tests.support.fleet_waiting import until
from tests.support.relay_endpoints import rerouted

pytestmark = pytest.mark.slow

CACHE = whole_cache(1)
ALL = range(BLOCKS)


@pytest.fixture(scope="module", params=["Nixl", "Tcp"])
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def workers(transport):
    with (
        Worker(transport, Shape(tensor=2), seed=1) as prefill,
        Worker(transport, seed=2) as other,
        Worker(transport) as decode,
    ):
        yield prefill, other, decode


@pytest.fixture
def prefill(workers):
    return workers[0]


@pytest.fixture
def reader(workers):
    """A rank with an empty cache, that knows no source."""
    [rank] = workers[2].ranks
    rank.call("clear")
    yield rank
    for worker in workers:
        rank.call("forget_source", worker.incarnation)
    assert rank.ended.empty()


@pytest.fixture
def relays(prefill, reader):
    """One before each rank of `prefill`, which `reader` knows."""
    reader.call("add_source", prefill.source())
    yield prefill.relays
    for relay in prefill.relays:
        relay.heal()


def digests_of(worker, blocks):
    by_rank = [rank.call("digests", list(blocks)) for rank in worker.ranks]
    return [list(each) for each in zip(*by_rank, strict=True)]


def assert_reads_everything(reader, prefill):
    reader.call("clear")
    assert reader.read(prefill.incarnation, ALL, ALL) is None
    assert np.array_equal(reader.call("cache"), CACHE)


def test_blocks_land_where_they_were_asked_for_and_nowhere_else(transport, prefill):
    theirs, ours = [7, 8, 9, 0, BLOCKS - 1, 40], [3, 4, 5, BLOCKS - 1, 0, 17]
    expected = np.zeros_like(CACHE)
    expected[ours] = CACHE[theirs]
    with Worker(transport, Shape(pipeline=2)) as decode:
        for index, rank in enumerate(decode.ranks):
            rank.call("add_source", prefill.source())
            assert rank.read(prefill.incarnation, theirs, ours, digests_of(prefill, theirs)) is None
            assert np.array_equal(rank.call("cache"), part_of(expected, decode.shape, index))


def test_many_reads_at_once_each_end_once(prefill, reader):
    reader.call("add_source", prefill.source())
    numbers = [reader.start_read(prefill.incarnation, [block], [block]) for block in ALL]
    ended = [reader.ended.get(timeout=120) for _ in numbers]
    assert sorted((each.number, each.failure) for each in ended) == [(n, None) for n in numbers]
    assert np.array_equal(reader.call("cache"), CACHE)


def test_a_transport_does_not_spin_when_idle(prefill, reader):
    reader.call("add_source", prefill.source())
    assert_reads_everything(reader, prefill)
    assert max(rank.call("idle_share") for rank in (reader, prefill.ranks[0])) < 0.2


@pytest.mark.parametrize(
    ("theirs", "ours", "digests", "words"),
    [
        ([0, 1], [0], [], "2 blocks were offered for 1"),
        ([], [], [], "0 blocks"),
        ([BLOCKS], [0], [], "outside the source's"),
        ([-1], [0], [], "outside the source's"),
        ([0], [BLOCKS], [], "outside this worker's"),
        ([0], [0], [[b""]], "checksums do not cover"),
    ],
)
def test_a_read_that_makes_no_sense_fails_and_writes_nothing(
    prefill, reader, theirs, ours, digests, words
):
    reader.call("add_source", prefill.source())
    failure = reader.read(prefill.incarnation, theirs, ours, digests)
    assert failure.code is Code.KV_HANDOFF_MISMATCH
    assert words in failure.message
    assert not reader.call("cache").any()


def test_a_forgotten_source_is_unknown_until_it_is_added_again(prefill, reader):
    reader.call("add_source", prefill.source())
    assert_reads_everything(reader, prefill)
    reader.call("forget_source", prefill.incarnation)
    assert "not a known source" in reader.read(prefill.incarnation, [0], [0]).message
    reader.call("add_source", prefill.source())
    assert_reads_everything(reader, prefill)


def test_a_source_that_is_forgotten_again_and_again_leaves_no_connections(transport, reader):
    """As happens whenever a session of either worker ends, while both live on."""
    with Worker(transport, seed=1) as living:
        source = living.direct_source()
        ends = [psutil.Process(rank.pid) for rank in (reader, *living.ranks)]
        before = [end.num_fds() for end in ends]
        for _ in range(20):
            reader.call("add_source", source)
            assert reader.read(living.incarnation, [0], [0]) is None
            reader.call("forget_source", living.incarnation)
            time.sleep(0.02)  # Or the next read may catch the connection before it is dropped.
        assert max(end.num_fds() - fds for end, fds in zip(ends, before, strict=True)) < 10


def test_a_flipped_byte_fails_its_checksum(prefill, reader, relays):
    relays[1].down.flip(after=100_000)
    failure = reader.read(prefill.incarnation, ALL, ALL, digests_of(prefill, ALL))
    assert np.count_nonzero(reader.call("cache") != CACHE) == 1
    assert failure.code is Code.KV_HANDOFF_MISMATCH
    assert f"rank 1 of worker {prefill.incarnation} failed its checksum" in failure.message


def test_a_read_ends_only_when_every_source_rank_has(prefill, reader, relays, workers):
    """One rank's part fails while the other's is held, and so can still land."""
    for relay in relays:
        relay.down.hold(after=100_000)
    number = reader.start_read(prefill.incarnation, ALL, ALL)
    until(lambda: all(relay.down.waiting for relay in relays))
    relays[0].reset()
    reader.call("add_source", workers[1].source())
    assert reader.read(workers[1].incarnation, [0], [0]) is None
    assert not reader.call("cache")[-1].any()

    relays[1].heal()
    assert reader.wait(number).code is Code.KV_TRANSFER_FAILED
    assert np.array_equal(reader.call("cache")[-1, 2], CACHE[-1, 2])


def test_nothing_lands_after_a_failure_and_the_next_read_reconnects(prefill, reader, relays):
    relays[0].down.hold(after=100_000)
    number = reader.start_read(prefill.incarnation, ALL, ALL)
    until(lambda: relays[0].down.waiting)
    relays[0].reset()
    assert reader.wait(number).code is Code.KV_TRANSFER_FAILED
    reader.call("clear")
    relays[0].heal()
    assert reader.read(prefill.incarnation, [0], [0]) is None
    assert not reader.call("cache")[1:].any()


@pytest.mark.parametrize("forgotten", [False, True])
def test_a_connection_that_died_while_idle_costs_no_read(prefill, reader, relays, forgotten):
    assert_reads_everything(reader, prefill)
    accepted = relays[0].accepted
    if forgotten:
        reader.call("forget_source", prefill.incarnation)
    relays[0].reset()
    reader.call("idle_share")  # It stays idle for a while.
    reader.call("add_source", prefill.source())
    assert_reads_everything(reader, prefill)
    assert relays[0].accepted == accepted + 1


def test_an_unreachable_source_holds_up_no_other(prefill, reader, workers):
    """A listener whose backlog is full drops connection attempts, as a dead host does."""
    other = workers[1]
    source = other.source()
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as hole,
        socket.create_connection(hole.getsockname()),
    ):
        port = other.relays[0].port
        endpoints = [rerouted(source.endpoints[0], port, hole.getsockname()[1])]
        reader.call("add_source", msgspec.structs.replace(source, endpoints=endpoints))
        reader.call("add_source", prefill.source())
        number = reader.start_read(other.incarnation, [0], [0])
        assert reader.read(prefill.incarnation, [1], [1]) is None
    assert reader.wait(number).code is Code.KV_TRANSFER_FAILED


def test_a_read_from_a_frozen_source_ends_when_it_thaws_or_dies(transport, prefill, reader):
    reader.call("add_source", prefill.source())
    with Worker(transport, seed=1) as frozen:
        reader.call("add_source", frozen.direct_source())
        for ending, code in [(signal.SIGCONT, None), (signal.SIGKILL, Code.KV_TRANSFER_FAILED)]:
            os.kill(frozen.ranks[0].pid, signal.SIGSTOP)
            os.waitpid(frozen.ranks[0].pid, os.WUNTRACED)
            number = reader.start_read(frozen.incarnation, ALL, ALL)
            assert reader.read(prefill.incarnation, [0], [0]) is None
            os.kill(frozen.ranks[0].pid, ending)
            failure = reader.wait(number)
            assert (failure and failure.code) is code
        assert reader.read(frozen.incarnation, [0], [0]).code is Code.KV_TRANSFER_FAILED
    assert_reads_everything(reader, prefill)


def test_nixl_over_shared_memory_survives_its_sources_death():
    with Worker("Nixl", tls="all") as decode, Worker("Nixl", seed=1, tls="all") as prefill:
        [reader] = decode.ranks
        reader.call("add_source", prefill.direct_source())
        assert_reads_everything(reader, prefill)
        prefill.ranks[0].kill()
        for _ in range(3):
            assert reader.read(prefill.incarnation, ALL, ALL).code is Code.KV_TRANSFER_FAILED


def test_under_require_rdma_ucx_refuses_a_read_that_it_would_have_to_emulate():
    """TCP stands in for a path that has no direct reads, as RDMA without GPUDirect has none."""
    settings = WorkerSettings(
        role="decode", name="w", incarnation="i", model="m", require_rdma=True
    )
    variables = ucx.defaults(settings, on_gpu=False) | {"UCX_TLS": "tcp"}
    with Worker("Nixl", ucx=variables) as decode, Worker("Nixl", seed=1) as prefill:
        [reader] = decode.ranks
        reader.call("add_source", prefill.direct_source())
        assert reader.read(prefill.incarnation, ALL, ALL).code is Code.KV_TRANSFER_FAILED
        assert not reader.call("cache").any()


def test_nixl_keeps_only_the_sources_that_it_forgot_last():
    with Worker("Nixl") as decode, Worker("Nixl", seed=1) as old, Worker("Nixl", seed=1) as new:
        [reader] = decode.ranks
        reader.call("keep_peers", 1)
        for worker in (old, new, new, old):
            reader.call("add_source", worker.source())
            assert_reads_everything(reader, worker)
            reader.call("forget_source", worker.incarnation)
        assert (old.relays[0].accepted, new.relays[0].accepted) == (2, 1)
