"""The choice among all-reduces, seen from one rank of two that hold the same numbers."""

import pytest
import torch

from pd_engine.rank import all_reduce


@pytest.fixture
def timed(monkeypatch):
    """Makes an all-reduce that takes the given time for a number of rows."""
    spent = []
    monkeypatch.setattr(all_reduce.timing, "seconds", lambda work, _: (work(), spent[-1])[1])
    return lambda seconds, ranks=2: lambda x: (spent.append(seconds(len(x))), x.mul_(ranks))


def choose(default, others, exchange=lambda value: [value, value]):
    return all_reduce.fastest(default, others, torch.randn(256, 8), exchange)


def test_each_size_gets_the_fastest_that_sums_right(timed):
    def refuses(x):
        raise RuntimeError("only 2, 4 or 8 ranks")

    default, quick = timed(lambda rows: 20), timed(lambda rows: rows)
    others = {"wrong": timed(lambda rows: 0, ranks=1), "refuses": refuses, "quick": quick}
    assert choose(default, others) == {1: quick, 4: quick, 16: quick, 64: default, 256: default}


@pytest.mark.parametrize(
    "other_rank",
    [
        lambda value: 30 if value == 1 and value is not True else value,
        lambda value: value is not True and value,
    ],
    ids=["slow", "wrong"],
)
def test_a_candidate_that_another_rank_finds_slow_or_wrong_is_not_chosen(timed, other_rank):
    default = timed(lambda rows: 20)
    chosen = choose(default, {"quick": timed(lambda rows: 1)}, lambda own: [own, other_rank(own)])
    assert set(chosen.values()) == {default}
