from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pd_engine.protocol.topology import Geometry, Shape, shard_of
from pd_engine.transport.resharding import read_plans

BLOCKS = 5


def geometry_of(layers, heads):
    return Geometry(layers, heads, head_size=1, block_size=1, item_bytes=2)


def cache_of(geometry, shape, rank):
    """Four bytes a cell, which say whose they are: its block, head and layer, and a mark."""
    layers, heads = shard_of(geometry, shape, rank)
    return np.stack(np.meshgrid(range(BLOCKS), heads, layers, [1], indexing="ij"), -1).astype(
        np.uint8
    )


@st.composite
def handoffs(draw):
    layers, heads = draw(st.integers(1, 40)), draw(st.integers(1, 33))
    shapes = st.builds(Shape, st.integers(1, 16), st.integers(1, min(8, layers)))
    count = draw(st.integers(1, BLOCKS))
    blocks = st.permutations(range(BLOCKS)).map(lambda order: order[:count])
    return geometry_of(layers, heads), draw(shapes), draw(shapes), draw(blocks), draw(blocks)


@given(handoffs())
@example((geometry_of(80, 8), Shape(16, 8), Shape(16, 8), [0, 1], [3, 4]))
@example((geometry_of(30, 3), Shape(16, 8), Shape(5, 7), [4, 0], [1, 2]))
@settings(derandomize=True, deadline=None, max_examples=120)
def test_every_destination_byte_is_written_exactly_once_from_the_right_source(handoff):
    geometry, source, destination, theirs, ours = handoff
    sources = [cache_of(geometry, source, rank).reshape(-1) for rank in range(source.ranks)]
    for rank in range(destination.ranks):
        own = cache_of(geometry, destination, rank)
        expected = np.zeros_like(own)
        expected[ours] = own[theirs]
        landed, writes = np.zeros(own.size, np.uint8), np.zeros(own.size, int)
        for share in read_plans(geometry, source, destination, rank):
            for start, to, length in share.extents(theirs, ours).tolist():
                landed[to : to + length] = sources[share.source_rank][start : start + length]
                writes[to : to + length] += 1
        assert np.array_equal(landed, expected.reshape(-1))
        writes = writes.reshape(BLOCKS, -1)
        assert (writes[ours] == 1).all()
        assert writes.sum() == writes[ours].size


@pytest.mark.parametrize("shape", [Shape(1, 1), Shape(2, 3), Shape(8, 1), Shape(16, 8)])
def test_between_equal_shapes_a_run_of_blocks_is_one_descriptor_from_one_rank(shape):
    for rank in range(shape.ranks):
        [share] = read_plans(geometry_of(80, 8), shape, shape, rank)
        assert share.source_rank == rank
        assert len(share.extents(range(10, 60), range(50))) == 1
        assert len(share.extents([1, 2, 9, 10], [5, 6, 7, 20])) == 3


def test_a_change_of_tensor_parallelism_alone_takes_one_descriptor_a_block():
    for rank in range(8):
        [share] = read_plans(geometry_of(80, 8), Shape(2), Shape(8), rank)
        assert len(share.extents([3, 9], [0, 5])) == 2


def test_the_readers_of_a_replicated_head_are_spread_over_its_holders():
    geometry, source, destination = geometry_of(4, 2), Shape(4), Shape(8, 2)
    holders = Counter(
        share.source_rank
        for rank in range(destination.ranks)
        for share in read_plans(geometry, source, destination, rank)
    )
    assert holders == {0: 4, 1: 4, 2: 4, 3: 4}


@given(handoffs())
@settings(deadline=None, max_examples=50)
def test_a_drafts_cells_end_the_blocks_of_the_two_sampling_ranks(handoff):
    whole, source, destination, _, _ = handoff
    both = whole.with_draft(Geometry(5, 1, head_size=1, block_size=1, item_bytes=1))
    assert both.block_bytes == whole.block_bytes + 12
    for rank in range(destination.ranks):
        plans, samples = (
            read_plans(both, source, destination, rank),
            rank == destination.sampling_rank,
        )
        size = cache_of(whole, destination, rank)[0].nbytes + 12 * samples
        assert sum(plan.runs[:, 2].sum() for plan in plans) == plans[0].block_bytes == size
        if samples:
            [plan] = [plan for plan in plans if plan.source_rank == source.sampling_rank]
            theirs, ours, length = plan.runs[-1]
            last = cache_of(whole, source, source.sampling_rank)[0].nbytes + 12
            assert (theirs + length, ours + length) == (last, size)
