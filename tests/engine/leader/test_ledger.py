import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pd_engine.leader.ledger import Ledger
from pd_engine.protocol.messages import BlockCounts


def cached_chain(ledger, holder, *hashes):
    blocks = ledger.take(holder, len(hashes)).blocks
    for block, block_hash in zip(blocks, hashes, strict=True):
        ledger.publish(block, block_hash)
    ledger.release(holder)
    return blocks


def test_eviction_takes_the_coldest_prefix_from_its_end():
    ledger = Ledger(4)
    old = cached_chain(ledger, 1, b"a1", b"a2")
    new = cached_chain(ledger, 2, b"b1", b"b2")
    ledger.share(3, old)
    ledger.release(3)
    assert ledger.take(4, 1).evicted == [(new[1], b"b2")]
    assert ledger.find([b"b1", b"b2"]) == new[:1]
    assert ledger.find([b"a1", b"a2"]) == old


def test_a_block_stays_out_of_reach_until_its_last_holder_lets_go():
    ledger = Ledger(2)
    blocks = ledger.take(1, 2).blocks
    ledger.share(2, blocks[1:])
    ledger.release(1)
    ledger.quarantine(2)
    assert ledger.counts() == BlockCounts(total=2, free=1, quarantined=1)
    with pytest.raises(AssertionError):
        ledger.take(3, 2)
    ledger.release(2)
    assert ledger.counts() == BlockCounts(total=2, free=2)


def test_a_second_release_is_an_error():
    ledger = Ledger(1)
    ledger.take(1, 1)
    ledger.release(1)
    with pytest.raises(KeyError):
        ledger.release(1)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from(["take", "hit", "release", "withdraw"]), st.integers(0, 5)))
)
def test_no_block_is_ever_handed_out_while_someone_holds_it(moves):
    ledger, holdings = Ledger(6), {}
    for holder, (move, number) in enumerate(moves):
        name = bytes([number])
        if move == "take" and 0 < number <= ledger.available:
            blocks = ledger.take(holder, number).blocks
            assert not set(blocks) & set().union(*holdings.values())
            ledger.publish(blocks[0], name)
            holdings[holder] = blocks
        elif move == "hit":
            holdings[holder] = ledger.find([name])
            ledger.share(holder, holdings[holder])
        elif move == "release" and holdings:
            ledger.release(released := list(holdings)[number % len(holdings)])
            del holdings[released]
        elif move == "withdraw":
            ledger.withdraw([name])
            assert not ledger.has(name)
        assert ledger.counts().held == len(set().union(*holdings.values()))
