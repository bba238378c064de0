"""How much of a source's queue is read at once, and what a GPU worker calls a slow link."""

import pytest

from pd_engine.leader.core import Leader
from pd_engine.leader.read_window import ReadWindow
from pd_engine.protocol import commands, messages
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.sampling import Sampling, SequenceData
from pd_engine.protocol.topology import Geometry
from pd_engine.settings import WorkerSettings

MIB = 1 << 20


def measured(bytes_per_second):
    window = ReadWindow(MIB, transfer_seconds=8, now=0)
    window.posted(1, 1, 0)
    window.ended(1, True, MIB / bytes_per_second)
    return window


def fill(window, allowance=1 << 30, now=1):
    reads = []
    while blocks := window.next_read_blocks(10**6, allowance, now):
        reads.append(blocks)
        window.posted(len(reads) + 1, blocks, now)
    return reads


def test_reads_are_sized_to_the_links_rate_and_fit_the_allowance():
    assert fill(ReadWindow(MIB, 8, 0)) == [1, 1]
    assert fill(measured(4 * MIB)) == [4, 4]
    assert fill(measured(1e11)) == [64] * 16
    assert fill(measured(1e11), allowance=200 * MIB) == [64] * 3
    assert fill(measured(1e11), allowance=1) == [64]


def test_only_a_read_ahead_restarts_a_reads_deadline():
    window = ReadWindow(MIB, 8, 0)
    for number in (1, 2, 3, 4):
        window.posted(number, 1, 0)
    window.ended(1, True, 5)
    window.ended(3, True, 10)
    assert not window.is_overdue(2, 12.9)
    assert window.is_overdue(2, 13)
    assert not window.is_overdue(4, 17.9)


@pytest.mark.parametrize(
    ("gpu", "bytes_per_second", "warned"),
    [("H100", 5e8, True), ("H100", 2e10, False), (None, 5e8, False)],
)
def test_a_gpu_worker_that_reads_at_the_speed_of_tcp_says_so(gpu, bytes_per_second, warned):
    """One prompt of 512 MiB, which arrives well within `transferSeconds`."""
    leader = Leader(WorkerSettings(role="decode", name="w", incarnation="i", model="m"), 1, 0)
    geometry = Geometry(layers=32, kv_heads=8, head_size=128, block_size=16, item_bytes=2)
    facts = commands.ModelFacts("weights", "", geometry, context_tokens=8192)
    leader.opened(1)
    leader.reported(0, commands.Joined("i", 0, 2, "pod", "node"), 0)
    leader.reported(0, commands.Loaded(facts, gpu, 512, Assets(50, {})), 0)
    leader.reported(0, commands.Allocated("Nixl", b""), 0)
    leader.received(1, messages.Introduce(leader.serving.offer.source), 0)
    data = SequenceData([1] * 4100, [], Sampling(max_tokens=2))
    leader.received(1, messages.Reserve(1, data, "i"), 0)
    leader.advance(0)
    leader.received(1, messages.Chunk(1, 0, 4096, list(range(256))), 0)

    now, reads, warnings = 0, leader.advance(0).commands, []
    for read in reads:
        now += len(read.blocks) * geometry.block_bytes / bytes_per_second
        leader.reported(0, commands.ReadEnded(read.number), now)
        effects = leader.advance(now)
        reads += effects.commands
        warnings += effects.warnings
    assert sum(len(read.blocks) for read in reads) == 256
    assert ["arrives at 500.0 MB/s" in warning.message for warning in warnings] == [True] * warned
